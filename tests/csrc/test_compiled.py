"""What nvcc made of the CUDA module for sm_90."""

import os
import re
from collections import Counter

import pytest

pytest.importorskip("triton")

from bench import compiled_cuda
from freqdg.ops.native import engine

pytestmark = pytest.mark.skipif(
    isinstance(engine.load("_cuda"), str) and os.environ.get("FREQDG_CUDA") != "1", reason="built without nvcc"
)


def test_little_spills_blocks_share_a_multiprocessor_and_the_filter_is_three_passes():
    launches = list(compiled_cuda.launches())
    assert [x for x in launches if x["spill_bytes"] > 64] == []
    spilling = {x["kernel"] for x in launches if x["spill_bytes"]}
    assert spilling <= {"down", "across", "up", "input grads"}
    assert {x["kernel"] for x in launches if x["resident"] < 2} == {"sums", "slopes", "weight grad"}
    counts = Counter((x["call"].split()[0], x["direction"]) for x in launches if "224" not in x["call"])
    assert list(counts.values()) == [3, 9, 4, 3, 10, 6]


def test_a_jacobi_round_calls_nothing_and_branches_only_to_repeat():
    rounds = list(compiled_cuda.jacobi_rounds())
    assert len(rounds) == 6
    for code in rounds:  # BRA.DIV is the assembler's check that a warp is whole before a shuffle, and it always is
        assert [text for text in code[:-1] if re.search(r"CALL|BSSY|BRA(?!\.DIV)", text)] == []
