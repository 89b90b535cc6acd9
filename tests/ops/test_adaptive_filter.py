"""FAMLP's layer and its enhancement, against the paper's formula."""

import pytest
import torch

from freqdg.ops import adaptive_filter, low_rank_enhance
from tests import oracles
from tests.ops.samples import enhancement
from tests.oracles import DTYPES, PROJECTION_TOLERANCES, assert_matches, error


def layer(batch, tokens, channels, width, rank, prefix=0, spectral=True, height=None):
    mask = (height, tokens // height // 2 + 1, channels) if height else (tokens, channels // 2 + 1)
    weights = enhancement(channels // 2 + 1 if spectral else channels, width, rank)
    inputs = [torch.randn(batch, prefix + tokens, channels), *weights, torch.randn(*mask, 2)]
    return inputs, {"rank": rank, "spectral": spectral, "prefix": prefix}


def check(target, inputs, options):
    op, oracle = (adaptive_filter, oracles.adaptive_filter)
    if len(inputs) == 3:
        op, oracle = low_rank_enhance, oracles.low_rank_enhance
    assert_matches(op, oracle, inputs, target.device, PROJECTION_TOLERANCES, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_layer_with_a_class_token(target, dtype):
    (x, *weights), options = layer(1, 9, 20, 5, 2, prefix=1) if target.interpreted else layer(3, 196, 192, 32, 8, 1)
    check(target, [x.to(dtype), *weights], options)


@pytest.mark.parametrize("prefix", [0, 2])
def test_a_grid_filter_beside_the_real_branch(target, prefix):
    check(target, *layer(2, 12, 19, 4, 2, prefix, spectral=False, height=3))


def test_the_enhancement_alone_leaves_zeros_in_the_prefix(target):
    inputs, options = layer(2, 70, 67, 3, 1, prefix=2)
    check(target, inputs[:3], options)
    assert not low_rank_enhance(*(x.to(target.device) for x in inputs[:3]), **options)[:, :2].any()


@pytest.mark.parametrize("spectral", [True, False])
def test_channels_and_widths_around_whole_vectors_on_any_thread_count(target, threads, spectral):
    if target.interpreted:
        pytest.skip("Triton's tiles are met above")
    for index, channels in enumerate((4, 5, 8, 15, 16, 17, 31, 32, 33, 34, 66, 128, 131)):
        if target.backend == "triton" and channels == 131:  # a prime past its limit
            continue
        threads(1 + index % 3)
        width = min((3, 16, 17, 40)[index % 4], channels // 2 + 1)  # the oracle's gradient needs full rank
        check(target, *layer(5, 61, channels, width, 2, index % 2, spectral))


def test_a_weights_gradient_adds_up_several_runs_of_samples(target, monkeypatch):
    if target.backend == "triton":
        monkeypatch.setattr("freqdg.kernels.thin_products._MOST_SUMS", 2)
    inputs, options = layer(3, 5, 6, 2, 1)
    check(target, inputs[:3], options)


def test_fewer_tokens_than_the_width(target):
    check(target, *layer(1, 6, 24, 9, 2))


@pytest.mark.parametrize(("tokens", "width", "rank"), [(6, 3, 3), (2, 5, 2), (3, 4, 9), (6, 3, 0)])
def test_ranks_that_keep_everything_or_nothing(target, tokens, width, rank):
    if target.is_cuda_module:
        pytest.skip("it leaves these to Triton")
    check(target, *layer(2, tokens, 12, width, rank))


def test_each_gradient_alone(target):
    inputs, options = layer(1, 6, 10, 3, 1, prefix=1)
    inputs, grad = [x.requires_grad_() for x in inputs], torch.randn(1, 7, 10)
    for index, expected in enumerate(torch.autograd.grad(oracles.adaptive_filter(*inputs, **options), inputs, grad)):
        some = [x.detach().to(target.device).requires_grad_(i == index) for i, x in enumerate(inputs)]
        out = adaptive_filter(*some, **options)
        assert error(torch.autograd.grad(out, some[index], grad.to(target.device))[0], expected) < 1e-4


def test_the_prefix_passes_exactly_and_nan_stays_in_its_sample(target):
    inputs, options = layer(3, 6, 10, 3, 1, prefix=1)
    x, *weights = (x.to(target.device) for x in inputs)
    clean = adaptive_filter(x, *weights, **options)
    x[1, 3, 4] = x[2, 0, 0] = torch.nan
    out = adaptive_filter(x, *weights, **options)
    assert torch.equal(out[::2, 1:], clean[::2, 1:]) and out[1, 1:].isnan().all()
    torch.testing.assert_close(out[:, 0], x[:, 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 0)])
def test_any_leading_axes(batch):
    (_, *weights), options = layer(1, 6, 10, 3, 1, prefix=1)
    x = torch.randn(*batch, 7, 10)
    out = adaptive_filter(x, *weights, **options)
    assert out.shape == x.shape
    assert not x.numel() or error(out, oracles.adaptive_filter(x, *weights, **options)) < 1e-5


def test_the_forward_makes_one_tensor_of_the_inputs_size_and_so_does_the_backward():
    inputs, options = layer(8, 64, 512, 8, 2, prefix=1)
    inputs, grad = [x.requires_grad_() for x in inputs], torch.randn_like(inputs[0])
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(adaptive_filter(*inputs, **options), inputs, grad)
    sizes = [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"]
    assert [size for size in sizes if size > grad.nbytes / 2] == [grad.nbytes] * 2


X, DOWN, UP, MASK = torch.ones(2, 6, 8), torch.ones(5, 3), torch.ones(3, 5), torch.ones(6, 5, 2)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((X, DOWN[1:], UP, MASK, 1), ValueError, r"down is \[4, 3\].*\[5, 3\]"),
        ((X, DOWN, UP.T, MASK, 1), ValueError, r"up is \[5, 3\].*\[3, 5\]"),
        ((X, DOWN, UP, MASK, 1, False), ValueError, r"down is \[5, 3\].*\[8, 3\]"),
        ((X, DOWN, UP, MASK, 1, True, 1), ValueError, r"mask is \[6, 5, 2\].*\[5, 5, 2\]"),
        ((X, DOWN, UP, torch.ones(4, 1, 8, 2), 1), ValueError, "height must divide the 6 tokens"),
        ((X, DOWN, UP, MASK, 1, True, 6), ValueError, "tokens past the prefix"),
        ((X, DOWN, UP, MASK, -1), ValueError, "rank -1"),
        ((X, DOWN, UP, MASK, 1.0), TypeError, "rank must be an integer"),
        ((X, DOWN, UP, MASK.cfloat(), 1), TypeError, "mask has dtype torch.complex64"),
        ((X, DOWN, UP.to("meta"), MASK, 1), ValueError, "up is on device meta"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        adaptive_filter(*arguments)
