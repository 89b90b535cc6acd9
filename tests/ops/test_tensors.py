"""Tensors as they come, for every op and back end."""

from itertools import compress, product

import pytest
import torch

from tests.ops.samples import SAMPLES, each_op
from tests.oracles import error


def sliced(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def permuted(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def expanded(x):
    return x[:1].expand_as(x)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


def lazy(x):
    """A conjugate or a negation that is only a flag."""
    return x.conj() if x.is_complex() else torch._neg_view(x)


@each_op
@pytest.mark.parametrize("layout", [sliced, permuted, expanded, channels_last, misaligned, lazy])
def test_any_layout_of_inputs_and_gradients(target, sample, layout):
    inputs = sample.make(3)
    grad = layout(torch.randn_like(sample.oracle(*inputs)).contiguous().to(target.device))
    kept = 1 if layout is expanded and "rank" in sample.options else None  # the oracle needs `down` of full rank
    inputs = [x.to(target.device) if i == kept else layout(x.to(target.device)) for i, x in enumerate(inputs)]
    sample.check(inputs, target.device, grad)


@each_op
def test_an_empty_batch_gives_an_empty_result_and_zero_gradients(target, sample):
    inputs = sample.inputs(0, target.device)
    out = sample(*inputs)
    assert out.shape == (0, *sample.oracle(*sample.make(1)).shape[1:])
    for x, grad in zip(inputs, torch.autograd.grad(out, inputs, torch.ones_like(out)), strict=True):
        assert grad.shape == x.shape and not grad.any()


@each_op
def test_any_subset_of_inputs_may_need_a_gradient(target, sample):
    inputs = sample.inputs(2, target.device)
    grad = torch.randn_like(sample(*inputs))
    everything = torch.autograd.grad(sample(*inputs), inputs, grad)
    for needs in list(product([False, True], repeat=min(len(inputs), 3)))[1:]:
        some = [x.detach().requires_grad_(need) for x, need in zip(inputs, [*needs, False], strict=False)]
        grads = torch.autograd.grad(sample(*some), list(compress(some, needs)), grad)
        for result, expected in zip(grads, compress(everything, needs), strict=True):
            assert error(result, expected) < 1e-6


def test_a_gradient_that_is_not_needed_is_not_computed(target):
    x, mask = torch.randn(2, 1, 4, 4, 1, device=target.device), torch.randn(1, 4, 3, 1, 2, device=target.device)
    x_grad, mask_grad = torch.ops.freqdg.spectral_filter_backward(x, x, mask, 0b01, target.backend)
    assert x_grad.shape == x.shape and mask_grad.numel() == 0


@each_op
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_a_non_finite_value_stays_in_its_sample(target, sample, poison):
    inputs = sample.inputs(3, target.device)
    grad = torch.randn_like(sample(*inputs))

    def run():
        out = sample(*inputs)
        return [out, *torch.autograd.grad(out, inputs[: sample.batched], grad)]

    clean = run()
    inputs[0].data[1].view(-1)[2] = poison
    grad[1].view(-1)[0] = poison
    for result, expected in zip(run(), clean, strict=True):
        assert not result[1].isfinite().all()
        assert torch.equal(result[::2], expected[::2])


@each_op
def test_results_repeat_exactly(target, sample, threads):
    threads(2)
    inputs = sample.inputs(3 if target.interpreted else 3000, target.device)
    grad = torch.randn_like(sample(*inputs))
    first, second = ([out := sample(*inputs), *torch.autograd.grad(out, inputs, grad)] for _ in range(2))
    assert all(map(torch.equal, first, second))


@each_op
def test_a_batch_past_the_grid_limit(target, sample):
    if target.interpreted:
        pytest.skip("the interpreter has no grid limit, and would take hours")
    inputs = sample.make(7)
    sample.check(
        [x.repeat(10_000, *[1] * (x.ndim - 1)) if i < sample.batched else x for i, x in enumerate(inputs)],
        target.device,
    )


@pytest.mark.large
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("plane", [(128, 128), (128, 65, 2)]),
        ("grid", [(14, 14, 128), (14, 8, 128, 2)]),
        ("low_rank_real", [(2048, 8)]),
        ("pool", [(512, 2), (512, 2)]),
        ("classify", [(64, 4096), (1, 4096), (3, 64)]),
    ],
)
def test_more_than_two_to_the_31_elements(ran, kernels_win, device, name, shapes):
    sample = SAMPLES[name]
    small = [torch.rand(shape, device=device) for shape in shapes]
    small[: sample.batched] = [x[None].bfloat16() for x in small[: sample.batched]]
    one = sample(small[0].requires_grad_(), *small[1:])
    batch = 2**31 // max(small[0].numel(), one.numel()) + 3
    if name == "classify":  # its float32 gradient would need 9 GB more; the other input's crosses the same offsets
        small[1].requires_grad_(), small[0].requires_grad_(False)
        one = sample(*small)
    leaf = int(name == "classify")
    large = [
        x.detach().expand(batch, *x.shape[1:]).contiguous() if i < sample.batched else x for i, x in enumerate(small)
    ]
    out = sample(*large[:leaf], large[leaf].requires_grad_(), *large[leaf + 1 :])
    assert error(out[-1:], one) < 1e-2
    grad = torch.randn_like(one)
    expected = torch.autograd.grad(one, small[leaf], grad)[0]
    assert error(torch.autograd.grad(out, large[leaf], grad.expand_as(out))[0][-1:], expected) < 1e-2
    assert "reference" not in {backend for _, backend in ran}
