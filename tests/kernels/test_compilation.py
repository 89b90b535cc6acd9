"""Every launch configuration, compiled for each supported chip. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from bench.compiled import OTHERS, SHARED_MEMORY, USUAL

ROOT = Path(__file__).parents[2]
# float16 has float32's launch configurations and fewer products, so one chip shows that it compiles. sm_89 has
# sm_80's tensor-core instructions and less shared memory, so it stands for both in float32.
DTYPES = {80: ["bfloat16"], 89: ["bfloat16", "float32"], 90: ["bfloat16", "float32", "float16"]}


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    jobs = []
    for arch in SHARED_MEMORY:
        dtypes = DTYPES[arch]
        command = [sys.executable, "-m", "bench.compiled", "--all", "--arch", str(arch), "--dtypes", *dtypes]
        with (folder / str(arch)).open("w") as out:
            jobs.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=out))
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    return {
        arch: [json.loads(line) for line in (folder / str(arch)).read_text().splitlines()] for arch in SHARED_MEMORY
    }


def test_every_launch_fits_its_chip_uses_tensor_cores_and_does_not_spill_on_hopper(launches):
    """One test, so that parallel workers do not each compile everything."""
    for arch, compiled in launches.items():
        assert {x["call"] for x in compiled} == {call.name for call in USUAL + OTHERS}
        assert [x for x in compiled if x["shared_bytes"] > SHARED_MEMORY[arch]] == []
        assert [x for x in compiled if x["registers"] * x["warps"] * 32 > 65536] == []
        without = {x["kernel"] for x in compiled if not x["tensor_core"]}
        assert without - {"_gram"} == {"pack", "_normalise", "_height_tables", "_fold_mask_grad", "_solve"}
    usual = {call.name for call in USUAL}
    assert [x for x in launches[90] if x["call"] in usual and x["spill_bytes"]] == []
