"""`auto` as it chooses on a GPU."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import freqdg
from bench import cases
from freqdg.ops import BackendError, choice, dispatch, probe, spectral_filter, verdicts
from freqdg.ops.record import OPS, Case
from tests import oracles
from tests.ops import test_augment as augment
from tests.ops.samples import SAMPLES, each_op, loss

pytestmark = [pytest.mark.usefixtures("probed"), pytest.mark.filterwarnings("error:freqdg")]
PLANE, PROJECTION = SAMPLES["plane"], SAMPLES["low_rank_real"]


def backends(ran):
    found = {backend for _, backend in ran}
    ran.clear()
    return found


def sabotage(monkeypatch, op, function, change, backend="native"):
    """`change` alters each floating-point result of a kernel."""
    module = dispatch.implementation(backend, OPS[op].module)
    real = getattr(module, function)

    def broken(*arguments):
        result = real(*arguments)
        if isinstance(result, torch.Tensor):
            return change(result)
        return tuple(None if x is None else change(x) for x in result)

    monkeypatch.setattr(module, function, broken)


def fail(error):
    def change(_):
        raise error

    return change


FAULTS = {
    "slightly wrong": (lambda x: x * 1.002, "is wrong, with errors of"),
    "NaN": (lambda x: x * torch.nan, "is wrong, with errors of"),
    "no launch": (fail(RuntimeError("out of resource: shared memory")), "fails .RuntimeError: out of resource"),
}


@each_op
def test_a_right_and_faster_kernel_serves_every_batch_after_one_probe(sample, probed, ran):
    for batch in (3, 1, 40):
        sample.check(sample.make(batch))
    assert ran == [(sample.name, "native"), (f"{sample.name}_backward", "native")] * 3
    assert probed.compared == [(sample.name, "native")] * (2 if "bilinear" in sample.name else 1)


@each_op
@pytest.mark.parametrize("function", ["forward", "backward"])
@pytest.mark.parametrize(("change", "message"), FAULTS.values(), ids=FAULTS)
def test_a_broken_kernel_gives_way_and_is_reported_once(sample, function, change, message, probed, monkeypatch, ran):
    sabotage(monkeypatch, sample.name, function, change)
    with pytest.warns(RuntimeWarning, match=f"{sample.name}.*the native kernel {message}") as reports:
        sample.check(sample.make(3))
        sample.check(sample.make(5))
    assert len(reports) == 1 and backends(ran) == {"reference"}
    probed.restart()
    sample.check(sample.make(2))
    assert backends(ran) == {"reference"} and not probed.compared


@pytest.mark.parametrize("op", augment.OPS)
def test_a_broken_augmentation_gives_way(op, probed, monkeypatch, ran):
    given = augment.arguments(op, (2, 2, 6, 8))
    augment.run(op, given)
    assert backends(ran) == {"native"}
    probed.restart(keep_disk=False)
    sabotage(monkeypatch, op, op, lambda x: x * 1.0001)
    with pytest.warns(RuntimeWarning, match="is wrong"):
        assert oracles.error(augment.run(op, given), augment.exact(op, given)) < 1e-5


def test_a_kernel_that_is_wrong_at_several_shapes_is_reported_once(probed, monkeypatch):
    sabotage(monkeypatch, "spectral_filter", "forward", torch.neg)
    with pytest.warns(RuntimeWarning) as reports:
        PLANE.check(PLANE.make(2)), SAMPLES["grid"].check(SAMPLES["grid"].make(2))
    assert len(reports) == 1 and len(probed.compared) == 2


def test_a_fault_in_one_gradient_alone_is_found(monkeypatch):
    kernel = dispatch.implementation("native", "spectral_filter")
    real = kernel.backward
    monkeypatch.setattr(kernel, "backward", lambda grad, *rest: real(grad if all(rest[-1]) else -grad, *rest))
    with pytest.warns(RuntimeWarning, match="is wrong"):
        PLANE(*PLANE.make(2))


def test_a_fault_on_signed_features_alone_is_found(monkeypatch):
    kernel = dispatch.implementation("native", "bilinear")
    real = kernel.backward
    monkeypatch.setattr(kernel, "backward", lambda grad, a, *rest: real(grad, a.abs(), *rest))
    with pytest.warns(RuntimeWarning, match="is wrong"):
        SAMPLES["pool"](*SAMPLES["pool"].make(2))


def test_the_next_kernel_takes_over_from_a_broken_one(probed, monkeypatch, ran):
    if dispatch.triton_declines(torch.device("cpu")):
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setitem(dispatch._FASTEST_FIRST, "cpu", ("native", "triton"))
    monkeypatch.setattr(probe, "ELEMENTS", 1)
    sabotage(monkeypatch, "spectral_filter", "forward", torch.neg)
    with pytest.warns(RuntimeWarning, match="the native kernel is wrong"):
        PLANE.check(PLANE.make(2))
    assert backends(ran) == {"triton"}


@pytest.mark.parametrize(("name", "winner"), [("plane", "native"), ("grid", "triton")])
def test_triton_is_tried_beside_a_right_native_kernel_only_where_it_may_win(name, winner, probed, monkeypatch, ran):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("it needs the interpreter")
    monkeypatch.setitem(dispatch._FASTEST_FIRST, "cpu", ("native", "triton"))
    monkeypatch.setattr(probe, "ELEMENTS", 1)
    probed.costs["triton"] = lambda batch: 0.5
    SAMPLES[name](*SAMPLES[name].make(2))
    assert backends(ran) == {winner} and {kernel for _, kernel in probed.compared} == {"native", winner}


def test_a_named_back_end_is_never_probed_and_never_falls_back(probed, monkeypatch):
    sabotage(monkeypatch, "spectral_filter", "forward", fail(ZeroDivisionError()))
    with freqdg.backend("native"), pytest.raises(ZeroDivisionError):
        PLANE(*PLANE.make(2))
    assert not probed.compared


def test_a_slower_kernel_gives_way_in_silence_at_the_batches_where_it_is_slower(probed, ran):
    probed.costs |= {"native": lambda batch: 1 + batch, "reference": lambda batch: 8.5}
    for batch in (1, 7, 8, 5000):
        PLANE(*PLANE.make(batch))
    assert [backend for _, backend in ran] == ["native", "native", "reference", "reference"]


def test_past_the_probes_batch_the_devices_own_time_decides(probed, monkeypatch, ran):
    busy = {"native": 0.9, "reference": 0.1}
    monkeypatch.setattr(probe, "device_seconds", lambda call, *_: busy[call.args[0].backend])
    for batch in (32, 64, 96):  # the probe's is 32
        PLANE(*PLANE.make(batch))
    assert [backend for _, backend in ran] == ["native", "native", "reference"]


def test_timing_plays_no_part_under_deterministic_algorithms(probed, ran, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    probed.costs["native"] = lambda batch: 9
    for deterministic in (True, False, True):
        torch.use_deterministic_algorithms(deterministic)
        PLANE(*PLANE.make(2))
        assert backends(ran) == {"native" if deterministic else "reference"}
        assert bool(probed.timed) != deterministic
        probed.timed.clear()


def test_each_dtype_shape_and_rank_has_its_own_verdict_but_not_each_eps(probed):
    x = oracles.with_gap(2, 6, 4, 2)
    for matrices, rank in ((x, 2), (x.bfloat16(), 2), (x[:, 1:], 2), (x, 1), (x[:1], 1)):
        freqdg.ops.low_rank_project(matrices, rank)
    freqdg.ops.bilinear_pool(x, x, 1e-3), freqdg.ops.bilinear_pool(x, x, 1e-4)
    assert [op for op, _ in probed.compared] == ["low_rank_project"] * 4 + ["bilinear_pool"] * 2


def test_a_second_process_pays_nothing(probed):
    code = """
import torch, freqdg
from freqdg.ops import dispatch, probe
dispatch._TRUSTS_CPU = False
runs, apart = [], probe._apart
probe._apart = lambda *arguments: runs.append(1) or apart(*arguments)
with dispatch.observe(lambda op, backend: print(backend)):
    freqdg.ops.spectral_filter(torch.randn(2, 14, 14), torch.randn(14, 8, 2))
print(len(runs))
"""
    together = [subprocess.Popen([sys.executable, "-P", "-c", code], stdout=subprocess.PIPE, text=True) for _ in "ab"]
    (first, one), (second, other) = (process.communicate()[0].split() for process in together)
    assert first == second and int(one) + int(other) == 2  # one comparison and one timing between them
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split() == [first, "0"]


@pytest.mark.parametrize("change", ["torch", "triton", "code", "damage"])
def test_a_verdict_from_other_versions_or_a_damaged_file_is_reached_again(change, probed, monkeypatch):
    PLANE(*PLANE.make(2))
    if change == "code":
        monkeypatch.setattr(verdicts, "__file__", __file__)
    elif change == "damage":
        for path in probed.folder.glob("*.json"):
            os.truncate(path, 20)
    else:
        monkeypatch.setattr(pytest.importorskip(change), "__version__", "9.9")
    probed.restart()
    PLANE(*PLANE.make(2))
    assert probed.compared and probed.timed


def test_a_cache_that_cannot_be_written_costs_one_probe_a_process(probed, ran):
    probed.folder.write_text("a file, where the folder should be")
    PLANE(*PLANE.make(2)), PLANE(*PLANE.make(3))
    assert len(probed.compared) == 1 and backends(ran) == {"native"}


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), OSError("No space left"), subprocess.CalledProcessError(1, "gcc")],
    ids=repr,
)
def test_a_fault_of_the_machine_is_not_held_against_the_kernel(error, probed, monkeypatch, ran):
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="could not be tried"):
        sabotage(patch, "spectral_filter", "forward", fail(error))
        PLANE.check(PLANE.make(2)), PLANE.check(PLANE.make(3))
    assert backends(ran) == {"reference"} and len(probed.compared) == 1
    probed.restart()
    PLANE(*PLANE.make(2))
    assert backends(ran) == {"native"}


def test_remembered_choices_overrule_the_clock_but_not_a_fault(probed, monkeypatch, ran):
    with choice.remembered(choices := {}):
        PLANE(*PLANE.make(2))
    assert choices == {"spectral_filter [1, 1, 5, 6, 1] [1, 5, 4, 1, 2], torch.float32": "native"}
    probed.restart(keep_disk=False)
    with choice.remembered(choices):
        PLANE(*PLANE.make(2))
    assert backends(ran) == {"native"} and not probed.timed
    probed.restart(keep_disk=False)
    sabotage(monkeypatch, "spectral_filter", "forward", torch.neg)
    with choice.remembered(choices), pytest.warns(RuntimeWarning, match="is wrong"):
        PLANE.check(PLANE.make(2))
    assert list(choices.values()) == ["reference"]


@each_op
def test_a_probe_leaves_the_random_state_alone(sample, probed):
    inputs, state = sample.make(2), torch.get_rng_state()
    sample(*inputs)
    assert probed.compared and torch.equal(torch.get_rng_state(), state)


def under(mode):
    def run(sample, inputs):
        with mode():
            sample(*inputs)

    return run


MODES = {
    "inference": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu", torch.bfloat16)),
    "dispatch mode": under(lambda: FlopCounterMode(display=False)),
    "checkpoint": lambda sample, inputs: loss(checkpoint(sample, *inputs, use_reentrant=False)).backward(),
    "torch.func": lambda sample, inputs: torch.func.grad(lambda x: loss(sample(x, *inputs[1:])))(inputs[0]),
    "forward mode": lambda sample, inputs: torch.func.jvp(sample, tuple(inputs), tuple(inputs)),
    "compiled": lambda sample, inputs: torch.compile(sample.__call__, backend="aot_eager", fullgraph=True)(*inputs),
}


@each_op
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_first_call_may_come_under_any_mode(sample, mode, ran):
    torch._dynamo.reset()
    mode(sample, sample.inputs(2))
    assert backends(ran) == {"native"}


def test_a_first_call_may_come_with_another_default_dtype(request, ran):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    given = augment.arguments("frequency_noise", (2, 2, 6, 8))
    torch.set_default_dtype(torch.float64)
    augment.run("frequency_noise", given)
    assert backends(ran) == {"native"}


def test_threads_that_meet_a_call_together_probe_it_once(probed):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda inputs: PLANE(*inputs), [PLANE.make(2) for _ in range(4)]))
    assert len(probed.compared) == 1


@pytest.mark.parametrize("dtype", oracles.DTYPES, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        *(Case("bilinear_pool", ((1, a, p), (1, b, p))) for a, b, p in ((1, 1, 1), (1, 1, 9), (1, 5, 1), (2, 1, 1))),
        Case("bilinear_classify", ((1, 1, 1), (1, 7, 1), (1, 7))),
        *(Case("spectral_filter", ((1, h, w), (h, w // 2 + 1, 2))) for h, w in ((1, 1), (1, 2), (3, 1))),
        *(Case("low_rank_project", ((1, m, n),), {"rank": r}) for m, n, r in ((2, 2, 1), (40, 40, 39), (500, 2, 1))),
        *(cases.layer(1, channels, tokens) for channels, tokens in ((1, 1), (2, 9), (3, 40), (18, 9), (70, 8))),
        *(Case("amplitude_mix", ((1, 1, h, w), (1, 1, h, w), (1,), (1,))) for h, w in ((1, 1), (2, 3))),
        *(
            Case("frequency_noise", ((1, 1, h, w), *[(1, h, w // 2 + 1)] * 2), {"radius": 0})
            for h, w in ((1, 1), (3, 4))
        ),
    ],
    ids=lambda case: f"{case.op} {case.shapes[:2]}",
)
def test_a_degenerate_shape_raises_no_false_alarm(case, dtype, monkeypatch, ran):
    monkeypatch.setattr(probe, "ELEMENTS", 1 << 18)
    case = Case(case.op, case.shapes, case.options, dtype)
    case(*case.inputs("cpu"))
    assert backends(ran) == {"native"}


TRACERS = {
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    "jit": lambda function, inputs: torch.jit.trace(function, tuple(inputs), check_trace=False),
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_tracing_never_probes_and_the_traced_code_chooses_for_itself(trace, probed, ran):
    inputs = PLANE.make(2)
    with warnings.catch_warnings(action="ignore"):
        traced = trace(lambda x, mask: spectral_filter(x, mask), inputs)
    assert not probed.compared and backends(ran) == {"reference"}
    assert oracles.error(traced(*inputs), PLANE.oracle(*inputs)) < 1e-5 and backends(ran) == {"native"}


def test_a_capture_never_probes_and_uses_what_is_known(probed, monkeypatch, ran):
    for known in (False, True):
        with monkeypatch.context() as patch:
            patch.setattr(choice, "_is_capturing", lambda _: True)
            PLANE.check(PLANE.make(2))
        assert not probed.compared and backends(ran) == {"native" if known else "reference"}
        PLANE(*PLANE.make(2))
        assert backends(ran) == {"native"}
        probed.restart()


def test_a_captured_projection_takes_a_right_kernel_however_slow_or_says_why_not(probed, monkeypatch, ran):
    probed.costs["native"] = lambda batch: 9
    inputs = PROJECTION.make(2)
    with monkeypatch.context() as patch, pytest.raises(BackendError, match=r"cannot capture.*Run the call once"):
        patch.setattr(choice, "_is_capturing", lambda _: True)
        PROJECTION(*inputs)
    PROJECTION(*inputs)
    monkeypatch.setattr(choice, "_is_capturing", lambda _: True)
    PROJECTION(*inputs)
    assert [backend for _, backend in ran] == ["reference", "native"]


@pytest.mark.parametrize("sample", [PROJECTION, SAMPLES["adaptive"]], ids=["projection", "layer"])
@pytest.mark.parametrize("dynamic_batch", [False, True])
@pytest.mark.parametrize("before", ["nothing", "kernel", "reference"])
def test_compiled_code_keeps_the_projection_out_of_cuda_graphs_unless_a_kernel_has_it(
    before, dynamic_batch, sample, probed
):
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    inputs, nodes = sample.inputs(3), []
    probed.costs["native"] = lambda batch: 1 if before == "kernel" else 9
    if before != "nothing":
        sample(*inputs)

    def compiler(graph, _):
        assert bool(probed.compared) == (before != "nothing")
        nodes.extend(node for node in graph.graph.nodes if "freqdg" in str(node.target))
        return graph

    torch._dynamo.reset()
    if dynamic_batch:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    grad = torch.autograd.grad(loss(torch.compile(sample.__call__, backend=compiler, fullgraph=True)(*inputs)), inputs)
    assert oracles.error(grad[0], torch.autograd.grad(loss(sample.oracle(*inputs)), inputs)[0]) < 1e-3
    assert [is_cudagraph_unsafe_fx_node(node) for node in nodes] == [before != "kernel"]
