"""The launches, compiled for each supported chip. This needs no GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import freqdg.kernels

from bench.compiled import CALLS, SHARED_MEMORY

ROOT = Path(__file__).parents[2]
OLDEST_TRITON = ROOT / "build" / "oldest-triton"
USUAL_CALLS, EVERY_CALL, LARGEST_CALLS, ONE_OF_EACH = ({case.label for case in group} for group in CALLS.values())


@pytest.fixture(params=["installed", "oldest"])
def paths(request):
    """What selects each Triton. They bundle different versions of LLVM and ptxas."""
    if request.param == "installed":
        return []
    if not OLDEST_TRITON.exists():
        pytest.skip("`make test` installs the oldest supported Triton")
    return [str(OLDEST_TRITON)]


def compile_for(arch, paths, *flags, before=""):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    code = f"""import sys; sys.path[:0] = {paths}; sys.path.append({str(ROOT)!r}); {before}
import triton, bench.compiled
assert triton.__file__.startswith({paths[0] if paths else ""!r})
bench.compiled.main()"""
    command = [sys.executable, "-P", "-c", code, "--arch", str(arch), *flags]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]


def assert_sound(launches, arch, calls):
    assert {x["call"] for x in launches} >= calls
    assert [x for x in launches if x["shared_bytes"] > SHARED_MEMORY[arch]] == []
    assert [x for x in launches if x["registers"] * x["warps"] * 32 > 65536] == []
    assert [x for x in launches if x["hazards"]] == []
    without = {x["kernel"] for x in launches if not x["tensor_core"]}
    assert without - {"_gram"} == {"pack", "normalise", "_height_tables", "_fold_mask_grad", "_solve"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_launch_fits_hopper_uses_tensor_cores_and_has_no_hazard(dtype):
    launches = compile_for(90, [], "--calls", "all", "--dtypes", dtype)
    assert_sound(launches, 90, EVERY_CALL)
    usual = [x for x in launches if x["call"] in USUAL_CALLS]
    assert [x for x in usual if x["spill_bytes"]] == []
    assert [x for x in usual if x["repeated_tiles"] and x["kernel"] not in ("_project", "_rotate", "_lift")] == []
    # In float32 the widest lines need eight warps of registers. `pack` is one program to an operand, so it is wide.
    alone = {x["kernel"] for x in usual if x["resident"] < 2} - {"pack"}
    assert alone <= ({"_width_pass"} if dtype == "float32" else set())
    assert [x for x in usual if x["resident"] < 2 and "224" in x["call"]] == []


# In bfloat16, sm_80 stands for sm_89 too, within the smaller shared memory: they use the same instructions and as
# much of it. Only `_gram` differs, which takes float32 whatever the dtype, and so is compiled for both.
@pytest.mark.parametrize(("arch", "dtype"), [(89, "float32"), (80, "bfloat16")])
def test_each_kernels_largest_launch_fits_ampere_and_ada(arch, dtype):
    assert_sound(compile_for(arch, [], "--calls", "largest", "--dtypes", dtype), 89, LARGEST_CALLS)


def test_so_does_one_call_of_each_kind_in_float16():
    """It has float32's launch configurations and fewer products."""
    launches = compile_for(90, [], "--calls", "kinds", "--dtypes", "float16")
    assert_sound(launches, 90, ONE_OF_EACH)
    assert [x for x in launches if x["spill_bytes"]] == []


@pytest.mark.parametrize("paths", ["oldest"], indirect=True)
@pytest.mark.parametrize(("calls", "dtype"), [("usual", "bfloat16"), ("kinds", "float32")])
def test_so_does_each_kernel_on_hopper_with_the_oldest_triton(paths, calls, dtype):
    assert_sound(compile_for(90, paths, "--calls", calls, "--dtypes", dtype), 90, {case.label for case in CALLS[calls]})


def test_the_remainder_that_ptxas_miscompiles_is_seen_as_a_hazard(paths, tmp_path):
    copy = shutil.copytree(Path(freqdg.kernels.__file__).parent, tmp_path / "kernels")
    source = (copy / "dft.py").read_text()
    for safe, unsafe in {
        "tl.where(frequency == 0, 0, N - frequency)": "(N - frequency) % N",
        "(frequency == 0) | (2 * frequency == N)": "2 * frequency % N == 0",
        "tl.abs(4 * divide(turns, N)[1] + quarters * N)": "(4 * (turns % N) + (quarters + 4) * N) % (4 * N)",
    }.items():
        assert safe in source
        source = source.replace(safe, unsafe)
    (copy / "dft.py").write_text(source)
    before = f"import freqdg.kernels; freqdg.kernels.__path__ = [{str(copy)!r}]"
    launches = compile_for(90, paths, "--only", "spectral_filter [64, 196, 768]", "--dtypes", "bfloat16", before=before)
    assert {"remsi", "add.s16x2"} <= {hazard for x in launches for hazard in x["hazards"]}
