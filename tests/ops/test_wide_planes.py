"""The CPU filter's folded layout, which takes planes at least 128 wide and a whole, even number of vectors."""

import pytest
import torch

from freqdg.ops import spectral_filter
from tests import oracles
from tests.oracles import DTYPES, assert_matches


@pytest.fixture(autouse=True)
def on_each_instruction_set(target, ran):
    if not target.isa:
        pytest.skip("the layout is the CPU kernel's")
    yield
    assert {backend for _, backend in ran} == {"native"}


@pytest.mark.parametrize("size", [(196, 768), (196, 192), (49, 128), (224, 224)])
def test_the_usual_wide_planes_take_it(size, layouts):
    spectral_filter(*(x.requires_grad_() for x in planes(16, *size))).sum().backward()
    assert layouts == {"folded"}


def planes(*shape, groups=()):
    return torch.randn(shape), torch.randn(*groups, shape[-2], shape[-1] // 2 + 1, 2)


# The narrowest; some that leave 2 folds over a block, on each instruction set; and 352 has a prime with no codelet.
@pytest.mark.parametrize("width", [128, 160, 200, 208, 224, 352])
def test_heights_of_one_two_and_three_passes(width):
    for height in (1, 2, 3, 7, 12, 14, 15, 22, 49, 50, 64, 125, 224):
        assert_matches(spectral_filter, oracles.spectral_filter, planes(2, height, width))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [1, 3, 7])
def test_a_mask_for_each_group_on_any_thread_count(threads, count, dtype):
    threads(count)
    x, mask = planes(2, 3, 45, 224, groups=(3,))
    assert_matches(spectral_filter, oracles.spectral_filter, [x.to(dtype), mask])


def test_either_gradient_alone():
    inputs, grad = [x.requires_grad_() for x in planes(3, 18, 224)], torch.randn(3, 18, 224)
    for index, expected in enumerate(torch.autograd.grad(oracles.spectral_filter(*inputs), inputs, grad)):
        some = [x if i == index else x.detach() for i, x in enumerate(inputs)]
        assert oracles.error(torch.autograd.grad(spectral_filter(*some), some[index], grad)[0], expected) < 2e-6


@pytest.mark.parametrize("height", [7, 18])
@pytest.mark.parametrize(
    ("x_scale", "mask_scale", "grad_scale"),
    [(1e37, 0.1, 1e-3), (1e-30, 1, 1), (1e30, 1e-30, 1), (1e-30, 1e30, 1), (1e17, 1, 1e17), (1e-17, 1, 1e-17)],
)
def test_extreme_magnitudes_stay_in_range(height, x_scale, mask_scale, grad_scale):
    x, mask = planes(2, height, 192)
    inputs = [(x.sigmoid() + 1) * x_scale, mask * mask_scale]
    assert_matches(spectral_filter, oracles.spectral_filter, inputs, grad=torch.randn_like(x) * grad_scale)


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_blank_or_non_finite_plane_leaves_the_others_alone(threads, value):
    threads(1)
    x, mask = planes(3, 15, 224)
    clean = spectral_filter(x, mask)
    x[1] = 0
    x[1, 4, 9] = value
    out = spectral_filter(x, mask)
    assert torch.equal(out[::2], clean[::2])
    assert not (out[1].any() if value == 0 else out[1].isfinite().all())
