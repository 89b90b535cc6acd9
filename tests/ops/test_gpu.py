"""Devices, streams and graphs. Accuracy on the GPU is in the other files, through the `target` fixture."""

import pytest
import torch

import freqdg
from freqdg.ops import choice, dispatch, probe
from tests.ops.samples import SAMPLES, each_op
from tests.oracles import error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels_win")]
each_backend = pytest.mark.parametrize("backend", ["auto", "triton"])


def run(sample, inputs, backend):
    with freqdg.backend(backend):
        out = sample(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, out.detach().roll(1, -1))]


@each_op
@each_backend
def test_kernels_serve_the_call_without_waiting_for_the_gpu(sample, backend, ran):
    inputs = sample.inputs(device="cuda")
    run(sample, inputs, backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(sample, inputs, backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {name for _, name in ran} <= {"triton", "native"}


@each_op
@each_backend
def test_work_goes_on_the_current_stream(sample, backend):
    values = sample.inputs(device="cuda")
    expected = run(sample, values, backend)
    inputs = [torch.zeros_like(x) for x in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read zeros
        results = run(
            sample, [x.copy_(v.detach()).requires_grad_() for x, v in zip(inputs, values, strict=True)], backend
        )
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


@each_op
@each_backend
def test_a_captured_graph_replays_on_new_values(sample, backend):
    values = sample.inputs(device="cuda")
    expected = run(sample, values, backend)
    inputs, graph = sample.inputs(device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(sample, inputs, backend)
    for x, value in zip(inputs, values, strict=True):
        x.data.copy_(value.detach())
    graph.replay()
    assert all(map(torch.equal, results, expected))


@each_op
@each_backend
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_and_the_current_one_kept(sample, backend):
    inputs = sample.inputs(device="cuda:0")
    expected = run(sample, inputs, backend)
    results = run(sample, [x.detach().to("cuda:1").requires_grad_() for x in inputs], backend)
    assert torch.cuda.current_device() == 0
    for result, wanted in zip(results, expected, strict=True):
        assert result.device.index == 1 and error(result, wanted) < 1e-6


@pytest.fixture
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("FREQDG_CACHE", str(tmp_path))
    monkeypatch.setattr(probe, "_found", {})
    monkeypatch.setattr(probe, "_reported", set())


@each_op
def test_a_probe_of_the_real_kernels_finds_no_fault_and_leaves_the_random_state(sample, no_verdicts, recwarn, ran):
    inputs, state = sample.inputs(device="cuda"), torch.cuda.get_rng_state()
    run(sample, inputs, "auto")
    assert torch.equal(torch.cuda.get_rng_state(), state) and "reference" not in {name for _, name in ran}
    assert not [warning for warning in recwarn if "freqdg takes" in str(warning.message)]


def test_a_broken_triton_kernel_gives_way(no_verdicts, monkeypatch, ran):
    monkeypatch.setattr("freqdg.kernels.spectral_filter._forward", lambda _, x, mask: x.clone())
    monkeypatch.setitem(dispatch._FASTEST_FIRST, "cuda", ("triton",))
    with pytest.warns(RuntimeWarning, match="the triton kernel is wrong"):
        SAMPLES["grid"].check(SAMPLES["grid"].make(3), "cuda")
    assert {name for _, name in ran} == {"reference"}


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("called_before", [False, True])
def test_the_projection_compiles_into_cuda_graphs_on_either_route(backend, called_before):
    sample = SAMPLES["low_rank_complex"]
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: sample(torch.view_as_complex(2 * x)), mode="reduce-overhead", fullgraph=True)
    with freqdg.backend(backend), choice.remembered({}):
        if called_before:
            sample(*sample.inputs(device="cuda"))
        for _ in range(4):  # a warm-up, a capture and replays
            (x,) = sample.make(3)
            assert error(compiled(torch.view_as_real(x).cuda()), sample.oracle(2 * x)) < 1e-4
