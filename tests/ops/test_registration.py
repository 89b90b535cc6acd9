"""The ops under PyTorch's own machinery."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import freqdg
from freqdg.ops.record import OPS as RECORDS
from tests.ops.samples import SAMPLES, each_op, loss
from tests.oracles import error, wide

OPS = torch.ops.freqdg


def assert_close(results, expected, limit=1e-3):
    for result, wanted in zip(results, expected, strict=True):
        assert error(result, wanted) < limit


def gradients(function, inputs):
    return torch.autograd.grad(loss(function(*inputs)), inputs)


@each_op
def test_backward_formulas_pass_gradcheck_to_second_order(sample):
    inputs = sample.inputs(2, double=True)
    assert torch.autograd.gradcheck(sample, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(sample, inputs, fast_mode=True)


@each_op
def test_a_gradient_penalty_is_right_in_every_back_end(target, sample):
    def penalty(function, inputs):
        (first,) = torch.autograd.grad(loss(function(*inputs)), inputs[0], create_graph=True)
        return torch.autograd.grad(first.abs().square().sum(), inputs)

    inputs = sample.inputs(2, target.device)
    assert_close(penalty(sample, inputs), penalty(sample.oracle, [wide(x).requires_grad_() for x in inputs]))


def test_every_op_has_a_sample_here():
    """The samples run on every back end. An op that has one kernel is tested in its own file."""
    general = {name for name, op in RECORDS.items() if op.has_backward and not op.cpu_float32_only}
    assert {sample.name for sample in SAMPLES.values()} == general


@each_op
def test_an_ops_plain_route_computes_the_same(sample):
    inputs = sample.inputs()[: len(RECORDS[sample.name].inputs)]
    plain = partial(RECORDS[sample.name].plain, **sample.options)
    assert_close([plain(*inputs), *gradients(plain, inputs)], [sample(*inputs), *gradients(sample, inputs)])


def flops(function, inputs):
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        forward = counter.get_total_flops()
        torch.autograd.grad(out, inputs, out)
    return forward, counter.get_total_flops() - forward


@each_op
def test_the_flop_counter_sees_both_directions_in_proportion_to_the_batch(sample):
    empty, one, three = (flops(sample, sample.inputs(batch)) for batch in (0, 1, 3))
    assert empty == (0, 0) and min(one) > 0 and three == pytest.approx([3 * count for count in one], abs=3)


def test_flops_are_torchs_for_products_and_the_usual_for_transforms():
    sample = SAMPLES["classify"]
    assert flops(sample, sample.inputs()) == flops(sample.oracle, sample.inputs())
    planes = [torch.ones(3, 4, 8, requires_grad=True), torch.ones(4, 5, 2, requires_grad=True)]
    assert flops(freqdg.ops.spectral_filter, planes) == (5 * 96 * 5,) * 2


@pytest.mark.parametrize("order", ["freqdg, torch.utils.flop_counter", "torch.utils.flop_counter, freqdg"])
def test_the_flop_counter_may_be_imported_before_or_after(order):
    code = f"import {order}, torch; assert torch.ops.freqdg.bilinear_pool in torch.utils.flop_counter.flop_registry"
    subprocess.run([sys.executable, "-c", code], check=True)


@each_op
@pytest.mark.parametrize(
    ("backend", "device"),
    [("reference", "cpu"), ("native", "cpu"), pytest.param("auto", "cuda", marks=pytest.mark.gpu)],
)
def test_opcheck(sample, backend, device, monkeypatch):
    calls, name, record = [], sample.name, RECORDS[sample.name]
    with monkeypatch.context() as patch:
        patch.setattr(freqdg.ops.dispatch, "resolve", lambda _, __, arguments: calls.append(arguments) or "reference")
        sample(*sample.make(2))
    inputs, option = calls[0][: len(record.inputs)], calls[0][len(record.inputs) :]
    inputs = [x.mT.contiguous().mT.to(device) for x in inputs]
    outputs = getattr(OPS, name)(*inputs, *option, backend)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    kept = [outputs[index] for index in record.kept_indices]
    backward = (torch.randn_like(outputs[0]), *inputs, *kept, *option, 2 ** len(inputs) - 1, backend)
    assert set(torch.library.opcheck(getattr(OPS, f"{name}_backward"), backward).values()) == {"SUCCESS"}
    forward = (*(x.requires_grad_() for x in inputs), *option, backend)
    assert set(torch.library.opcheck(getattr(OPS, name), forward).values()) == {"SUCCESS"}


def test_direct_calls_cannot_reach_a_kernel_with_a_bad_size():
    x, mask, matrices = torch.ones(2, 1, 4, 4, 1), torch.ones(1, 4, 3, 1, 2), torch.ones(2, 4, 3)
    with pytest.raises(ValueError, match="mask is"):
        OPS.spectral_filter(x, mask[:, :2], "native")
    with pytest.raises(ValueError, match="grad is"):
        OPS.spectral_filter_backward(x[:1], x, mask, 3, "native")
    with pytest.raises(ValueError, match="0 < rank < n <= m"):
        OPS.low_rank_project(matrices, 3, "native")
    with pytest.raises(ValueError, match="vectors is"):
        OPS.low_rank_project_backward(
            matrices, matrices, torch.ones(2, 3, 3), torch.ones(2, 3).double(), 1, 1, "native"
        )
    with pytest.raises(ValueError, match="weight is"):
        OPS.bilinear_classify(matrices, matrices, torch.ones(2, 15), 1e-6, False, "native")


@each_op
def test_compiles_into_one_graph_for_every_batch_size(sample, ran):
    torch._dynamo.reset()
    compiled = torch.compile(lambda *inputs: sample(*inputs), backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (7, 9):
            inputs = sample.inputs(batch)
            for x in inputs[: sample.batched]:
                torch._dynamo.mark_dynamic(x, 0)
            assert_close(gradients(compiled, inputs), gradients(sample.oracle, inputs))
    assert {backend for _, backend in ran} == {"native"}


@each_op
def test_compiles_with_every_size_symbolic(sample):
    torch._dynamo.reset()
    inputs = sample.inputs()
    compiled = torch.compile(lambda *inputs: sample(*inputs), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(gradients(compiled, inputs), gradients(sample.oracle, inputs))


def test_each_op_has_its_own_allowance_of_graphs():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for sample in (SAMPLES["plane"], SAMPLES["pool"]):
            compiled, inputs = (
                torch.compile(getattr(freqdg.ops, sample.name), backend="eager", fullgraph=True),
                sample.make(2),
            )
            assert torch.equal(compiled(*inputs), sample(*inputs))


def test_compiled_code_follows_the_back_end_in_force(ran):
    torch._dynamo.reset()
    compiled, inputs = (
        torch.compile(SAMPLES["plane"].__call__, backend="aot_eager", fullgraph=True),
        SAMPLES["plane"].make(2),
    )
    compiled(*inputs)
    with freqdg.backend("reference"):
        compiled(*inputs)
    compiled(*inputs)
    assert [backend for _, backend in ran] == ["native", "reference", "native"]


class Wrapped(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.sample = sample

    def forward(self, inputs):
        return self.sample(*inputs)


@each_op
def test_a_named_kernel_is_exported_as_it_is_with_a_dynamic_batch(sample):
    inputs, batch = sample.make(7), torch.export.Dim("batch")
    shapes = [{0: batch} if i < sample.batched else None for i in range(len(inputs))]
    with freqdg.backend("native"):
        program = torch.export.export(Wrapped(sample), (inputs,), dynamic_shapes=(shapes,))
    assert f"freqdg.{sample.name}" in str(program.graph)
    other = sample.make(9)
    assert_close([program.module()(other)], [sample.oracle(*other)])


@each_op
@pytest.mark.parametrize("mapped", ["data", "first", "all"])
def test_vmap_matches_a_loop(sample, mapped, ran):
    calls = [sample.make(2) for _ in range(3)]
    count = {"data": sample.batched, "first": 1, "all": len(calls[0])}[mapped]
    calls = [call[:count] + calls[0][count:] for call in calls]
    stacked = [torch.stack(column, 1) for column in list(zip(*calls, strict=True))[:count]] + calls[0][count:]
    dims = (1,) * count + (None,) * (len(stacked) - count)
    assert_close(torch.vmap(sample.__call__, dims)(*stacked), [sample.oracle(*call) for call in calls])
    assert len(ran) == (3 if count > sample.batched else 1)


@each_op
def test_per_sample_gradients_with_torch_func(sample, ran):
    inputs = sample.make(3)
    dims = tuple(0 if i < sample.batched else None for i in range(len(inputs)))

    def single(*xs):
        return loss(sample(*(x[None] if dim == 0 else x for x, dim in zip(xs, dims, strict=True))))

    results = torch.vmap(torch.func.grad(single, tuple(range(len(inputs)))), dims)(*inputs)
    for i in range(3):
        alone = [(x[i] if dim == 0 else x).detach().requires_grad_() for x, dim in zip(inputs, dims, strict=True)]
        expected = gradients(
            lambda *xs: sample.oracle(*(x[None] for x in xs[: sample.batched]), *xs[sample.batched :]), alone
        )
        assert_close([result[i] for result in results], expected)
    assert (f"{sample.name}_backward", "native") in ran


@pytest.mark.parametrize("name", ["plane", "low_rank_real", "low_rank_enhance", "pool", "classify"])
def test_hessians_with_torch_func(name):
    sample = SAMPLES[name]
    first, *rest = sample.make(1)
    ours, expected = (torch.func.hessian(lambda x, f=f: loss(f(x, *rest)))(first) for f in (sample, sample.oracle))
    assert_close([ours], [expected])


@each_op
def test_inference_mode_and_meta_tensors(sample):
    inputs = sample.make(3)
    with torch.inference_mode():
        out = sample(*(x.clone() for x in inputs))
    assert_close([out], [sample.oracle(*inputs)])
    ghosts = sample.inputs(3, "meta")
    ghost = sample(*ghosts)
    assert (ghost.shape, ghost.dtype, ghost.stride()) == (out.shape, out.dtype, out.stride())
    assert [g.shape for g in torch.autograd.grad(ghost, ghosts, ghost)] == [x.shape for x in inputs]


@each_op
@pytest.mark.parametrize(("first", "then"), [("native", "reference"), ("reference", "native")])
def test_checkpointing_even_if_another_back_end_recomputes(sample, first, then):
    inputs = sample.inputs()
    with freqdg.backend(first):
        total = loss(checkpoint(sample, *inputs, use_reentrant=False))
    with freqdg.backend(then):
        assert_close(torch.autograd.grad(total, inputs), gradients(sample.oracle, inputs))


@each_op
def test_autocast_changes_nothing_inside_an_op(target, sample):
    with torch.autocast(target.device, torch.bfloat16):
        sample.check(sample.make(2), target.device)


@each_op
@pytest.mark.parametrize("backend", ["reference", "native"])
def test_results_are_the_same_under_a_dispatch_mode(sample, backend):
    inputs = sample.inputs()
    with freqdg.backend(backend), FlopCounterMode(display=False):
        results = gradients(sample, inputs)
    assert_close(results, gradients(sample.oracle, inputs))


@each_op
def test_only_a_call_that_nothing_intercepts_skips_the_dispatcher(sample):
    class Seen(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(str(function))
            return function(*arguments, **options or {})

    seen, inputs = [], sample.inputs()
    direct = gradients(sample, inputs)
    with Seen():
        assert all(map(torch.equal, gradients(sample, inputs), direct))
    assert f"freqdg.{sample.name}.default" in seen
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients(sample, inputs)
    assert f"freqdg::{sample.name}_backward" not in {event.name for event in profile.events()}


@each_op
def test_a_lazy_zero_gradient_and_a_result_changed_in_place(sample):
    inputs = sample.inputs()
    out = sample(*inputs)
    zero = torch._efficientzerotensor(out.shape, dtype=out.dtype)
    assert not any(grad.any() for grad in torch.autograd.grad(out, inputs, zero))
    if sample.name != "bilinear_pool":  # whose backward reads its result
        for backend in ("native", "reference"):
            with freqdg.backend(backend):
                doubled = gradients(lambda *xs: sample(*xs).mul_(2), inputs)
            assert_close(doubled, gradients(lambda *xs: 2 * sample.oracle(*xs), inputs))


@each_op
def test_calls_from_several_threads(sample, threads):
    threads(2)
    calls = [sample.inputs(500 + 100 * i) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: gradients(sample, inputs), calls))
    for inputs, grads in zip(calls, results, strict=True):
        assert all(map(torch.equal, grads, gradients(sample, inputs)))


class Calls(torch.utils.data.Dataset):
    def __init__(self):
        self.calls = [(sample, sample.make(2000)) for sample in SAMPLES.values()]

    def __len__(self):
        return len(self.calls)

    def __getitem__(self, index):
        sample, inputs = self.calls[index]
        return sample(*inputs)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_in_forked_workers_after_the_parent_used_its_threads(threads):
    threads(2)
    calls = Calls()
    expected = [calls[i] for i in range(len(calls))]
    loader = torch.utils.data.DataLoader(calls, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert_close(list(loader), expected, 1e-6)
