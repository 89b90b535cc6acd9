import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import freqdg
from freqdg.ops import BackendError, dispatch, low_rank_project, spectral_filter
from freqdg.ops.native import engine
from freqdg.ops.record import OPS
from tests.ops.samples import SAMPLES, each_op, loss


def python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)


@each_op
def test_auto_runs_the_kernels_and_no_torch_solver(sample, ran):
    inputs = sample.inputs()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss(sample(*inputs)).backward()
    assert ran == [(sample.name, "native"), (f"{sample.name}_backward", "native")]
    assert not [event.name for event in profile.events() if any(word in event.name for word in ("fft", "linalg", "mm"))]


@each_op
def test_no_kernel_hands_its_work_to_the_reference(target, sample, monkeypatch):
    def forbidden(*_):
        raise RuntimeError("the reference ran")

    for module in {op.module for op in OPS.values() if op.has_backward}:
        reference = dispatch.implementation("reference", module)
        for function in (reference.forward, reference.backward):  # the code, so that imported names are caught too
            monkeypatch.setattr(function, "__code__", forbidden.__code__)
    inputs = sample.make(2)
    if target.backend == "reference":
        with pytest.raises(RuntimeError, match="the reference ran"):
            sample.check(inputs, target.device)
    else:
        sample.check(inputs, target.device)


def test_a_backward_uses_the_back_end_of_its_forward(ran):
    with freqdg.backend("reference"):
        total = loss(SAMPLES["plane"](*SAMPLES["plane"].inputs()))
    with freqdg.backend("native"):
        total.backward()
    assert [backend for _, backend in ran] == ["reference", "reference"]


def test_a_block_overrides_the_environment_for_its_own_thread(ran, monkeypatch):
    monkeypatch.setenv("FREQDG_BACKEND", "reference")
    inputs = SAMPLES["plane"].make(1)
    with freqdg.backend("native"), ThreadPoolExecutor(1) as pool:
        SAMPLES["plane"](*inputs)
        pool.submit(SAMPLES["plane"], *inputs).result()
    SAMPLES["plane"](*inputs)
    assert [backend for _, backend in ran] == ["native", "reference", "reference"]


def test_auto_takes_the_reference_past_a_kernels_limits(ran):
    spectral_filter(torch.ones(2, 2).double(), torch.ones(2))
    low_rank_project(torch.randn(513, 513), 1)
    assert [backend for _, backend in ran] == ["reference"] * 2


def test_a_named_back_end_says_why_it_declines():
    with freqdg.backend("native"), pytest.raises(BackendError, match=r"native back end.*no torch.float64 kernel"):
        spectral_filter(torch.ones(2, 2).double(), torch.ones(2))


def test_unknown_names_are_errors(monkeypatch):
    with pytest.raises(ValueError, match=r"'cuda'.*auto, reference, native, triton"), freqdg.backend("cuda"):
        pass
    monkeypatch.setenv("FREQDG_CPU_ISA", "sse")
    with pytest.raises(ValueError, match="FREQDG_CPU_ISA is 'sse'"):
        engine.current()


def test_the_ops_load_nothing_heavier_than_torch():
    code = """
import sys, torch, freqdg.nn, freqdg.ops
freqdg.nn.AdaptiveFourierFilter(16, 8, 4, 2)(torch.randn(1, 16, 8)).sum().backward()
print([name for name in ("timm", "matplotlib", "triton", "torchvision") if name in sys.modules])
with freqdg.backend("triton"):
    try: freqdg.ops.spectral_filter(torch.ones(2, 2), torch.ones(2))
    except freqdg.ops.BackendError as error: print(error)
"""
    loaded, refusal = python(code).stdout.splitlines()
    assert loaded == "[]"
    assert "TRITON_INTERPRET=1" in refusal or "not installed" in refusal


def test_without_the_compiled_module_it_works_and_says_so_once():
    code = """
import sys; sys.modules["freqdg._cpu"] = None
import torch, freqdg
print([freqdg.ops.spectral_filter(torch.ones(2, 2), torch.tensor([3.0, 0])).sum().item() for _ in range(2)])
"""
    result = python(code, PYTHONWARNINGS="always")
    assert result.stdout.strip() == "[12.0, 12.0]"
    assert result.stderr.count("runs unaccelerated") == 1


@pytest.mark.skipif("libasan" not in os.environ.get("LD_PRELOAD", ""), reason="part of `make sanitize`")
def test_the_loaded_module_has_the_sanitizers():
    binary = Path(engine.load("_cpu").__file__).read_bytes()
    assert b"__asan_report" in binary and b"__ubsan_handle" in binary
