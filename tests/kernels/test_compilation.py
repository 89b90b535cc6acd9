"""Every launch configuration, compiled for each supported chip. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from bench.compiled import SHARED_MEMORY, USUAL

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "bench.compiled", "--all", "--dtypes", "bfloat16", "float32", "float16", "--arch"]
    jobs = []
    for arch in SHARED_MEMORY:
        with (folder / str(arch)).open("w") as out:
            jobs.append(subprocess.Popen([*command, str(arch)], cwd=ROOT, env=environment, stdout=out))
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    return {
        arch: [json.loads(line) for line in (folder / str(arch)).read_text().splitlines()] for arch in SHARED_MEMORY
    }


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_launch_fits_the_chip(launches, arch):
    assert len(launches[arch]) > 300
    assert [x for x in launches[arch] if x["shared_bytes"] > SHARED_MEMORY[arch]] == []
    assert [x for x in launches[arch] if x["registers"] * x["warps"] * 32 > 65536] == []


def test_nothing_spills_at_the_usual_shapes_on_hopper(launches):
    usual = {call.name for call in USUAL}
    assert [x for x in launches[90] if x["call"] in usual and x["spill_bytes"]] == []


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_products_run_on_tensor_cores(launches, arch):
    without = {x["kernel"] for x in launches[arch] if not x["tensor_core"]}
    assert without - {"_gram"} == {"pack", "_normalise", "_height_tables", "_fold_mask_grad", "_solve"}
