"""The CUDA module's filter, augmentations and layer, against float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from freqdg.ops import BackendError, adaptive_filter, low_rank_enhance, spectral_filter
from freqdg.ops.cuda import launch
from freqdg.ops.native import engine
from tests import oracles
from tests.ops import test_augment as augment
from tests.ops.test_adaptive_filter import layer
from tests.oracles import DTYPES, PROJECTION_TOLERANCES, assert_matches, error


def planes(batch, groups, height, width):
    return [torch.randn(batch, groups, height, width), torch.randn(groups, height, width // 2 + 1, 2)]


@pytest.mark.parametrize(
    "shape",
    [
        *((2, 1, 196, 768), (1, 2, 224, 224), (3, 2, 1, 1), (2, 1, 1, 9), (2, 1, 9, 1), (1, 3, 2, 2), (2, 1, 11, 13)),
        *((1, 1, 143, 45), (1, 1, 50, 242), (1, 1, 3, 2560), (1, 1, 5000, 3), (1, 1, 20, 30)),
        *((2, 1, 197, 34), (1, 1, 38, 227), (2, 1, 17 * 19, 2 * 11 * 13), (700, 1, 4, 6), (5, 3, 1, 336)),
    ],
    ids=str,
)
def test_the_filter(device, shape):
    assert_matches(spectral_filter, oracles.spectral_filter, planes(*shape), device)


def test_the_filter_on_pieces_of_several_samples_and_a_short_last_one(device):
    x, mask = planes(3, 177, 2, 3)
    assert_matches(spectral_filter, oracles.spectral_filter, [x.half(), mask], device)


@pytest.mark.parametrize(
    ("x_scale", "mask_scale", "grad_scale"),
    [(1e37, 0.1, 1e-3), (1e-30, 1, 1), (1e30, 1e-30, 1), (1e-30, 1e30, 1), (1e17, 1, 1e17), (1e-17, 1, 1e-17)],
)
def test_extreme_magnitudes_stay_in_range(device, x_scale, mask_scale, grad_scale):
    x, mask = planes(2, 1, 18, 64)
    inputs, grad = [(x.sigmoid() + 1) * x_scale, mask * mask_scale], torch.randn_like(x) * grad_scale
    assert_matches(spectral_filter, oracles.spectral_filter, inputs, device, grad=grad)


@pytest.mark.parametrize("op", augment.OPS)
@pytest.mark.parametrize(
    ("shape", "dtype", "radius"),
    [
        *(((3, 3, 32, 32), torch.float32, 3), ((1, 2, 39, 35), torch.float32, 17), ((3, 1, 6, 40), torch.float32, 0)),
        *(((2, 1, 1, 1), torch.float32, 0), ((2, 1, 10, 18), torch.bfloat16, 2), ((2, 1, 2, 7), torch.float16, 7)),
    ],
    ids=str,
)
def test_the_augmentations(device, op, shape, dtype, radius):
    given = augment.arguments(op, shape, dtype, radius)
    given[0][0] *= 3  # a range of its own
    assert error(augment.run(op, given, device), augment.exact(op, given)) <= oracles.TOLERANCES[dtype][0]


def test_noise_on_the_cut(device):
    augment.assert_keeps_amplitudes_on_the_cut(device)


def test_mixing_inside_a_window(device):
    augment.assert_mixes_inside_a_window(device, (21, 18), 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "mask", "dim"),
    [
        *(((2, 2, 3, 4, 6), (2, 3, 4, 4), (2, 3, 4)), ((2, 1, 11, 5), (1, 11, 3), (1, 2, 3))),
        *(((3, 4, 5, 3, 9), (4, 5, 2, 9), (1, 2, 3)), ((2, 14, 14, 40), (14, 8, 40), (1, 2))),
        *(((2, 3, 5, 9, 300), (3, 5, 5, 300), (2, 3)), ((2, 2, 3, 4, 6), (3, 4, 4), -1), ((301, 30), (16,), -1)),
        *(((7, 50, 64), (26, 64), 1), ((300, 20, 70), (11, 70), 1), ((3, 197, 9), (99, 9), 1)),
    ],
    ids=str,
)
def test_volumes_grids_and_sequences(device, shape, mask, dim, dtype):
    inputs = [torch.randn(shape).to(dtype), torch.randn(*mask, 2)]
    assert_matches(spectral_filter, oracles.spectral_filter, inputs, device, dim=dim)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spectral", [True, False])
def test_the_layer_and_the_enhancement_alone(device, dtype, spectral):
    (x, *weights), options = layer(3, 90, 70, 5, 2, prefix=2, spectral=spectral)
    for op, count in ((adaptive_filter, 3), (low_rank_enhance, 2)):
        oracle = getattr(oracles, op.__name__)
        assert_matches(op, oracle, [x.to(dtype), *weights[:count]], device, PROJECTION_TOLERANCES, **options)


@pytest.mark.parametrize("sizes", [(1, 196, 384, 32, 8), (1, 49, 75, 35, 33), (2, 6, 24, 9, 2)], ids=str)
def test_the_layer_at_its_usual_width_past_one_tile_and_on_few_tokens(device, sizes):
    inputs, options = layer(*sizes)
    assert_matches(adaptive_filter, oracles.adaptive_filter, inputs, device, PROJECTION_TOLERANCES, **options)


@pytest.mark.parametrize("height", [1, 3])
def test_the_layer_with_a_grids_mask(device, height):
    inputs, options = layer(2, 12, 19, 4, 2, 1, spectral=False, height=height)
    assert_matches(adaptive_filter, oracles.adaptive_filter, inputs, device, PROJECTION_TOLERANCES, **options)


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [((2, 1, 16, 1, 2, 1, 1, 4), "misaligns"), ((4096, 0, 1024, 1024, 2, 1, 1, 1), r"2\^31 columns")],
)
def test_the_layer_declines_a_grid_that_it_would_misread(device, sizes, reason):
    with pytest.raises(ValueError, match=reason):
        launch.plan("layer", 1, *sizes, launch.SOME, 0, *[launch.SOME] * 8, 0, 0, 0, 0.0, 0.0)


def test_each_gradient_alone(device):
    inputs, options = layer(2, 6, 10, 3, 1, prefix=1)
    inputs, grad = [x.requires_grad_() for x in inputs], torch.randn(2, 7, 10)
    for index, expected in enumerate(torch.autograd.grad(oracles.adaptive_filter(*inputs, **options), inputs, grad)):
        some = [x.detach().to(device).requires_grad_(i == index) for i, x in enumerate(inputs)]
        (found,) = torch.autograd.grad(adaptive_filter(*some, **options), some[index], grad.to(device))
        assert error(found, expected) < 1e-4


def test_nan_stays_in_its_sample_and_zero_has_a_gradient(device):
    inputs, options = layer(3, 6, 10, 3, 1)
    x, *weights = (x.to(device) for x in inputs)
    clean = adaptive_filter(x, *weights, **options)
    x[1, 3, 4], x[2] = torch.nan, 0
    out = adaptive_filter(x.requires_grad_(), *weights, **options)
    assert torch.equal(out[0], clean[0]) and out[1].isnan().all() and not out[2].any()
    assert torch.autograd.grad(out.sum(), x)[0][::2].isfinite().all()


def test_the_layer_is_nineteen_launches_and_nothing_of_torchs_but_allocation(device, monkeypatch):
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            with self:  # for what the op's own kernel calls
                if function.namespace == "freqdg":
                    return function.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)
            calls.append(function.name())
            return function(*arguments, **options or {})

    calls, launches, plan = [], [], launch.plan
    inputs, options = layer(2, 6, 10, 3, 1, prefix=1)
    inputs, grad = [x.to(device).requires_grad_() for x in inputs], torch.randn(2, 7, 10, device=device)
    adaptive_filter(*inputs, **options)  # which asks whether the sizes suit
    launch._prepared.cache_clear()
    monkeypatch.setattr(launch, "plan", lambda *fields: launches.extend((found := plan(*fields))[1]) or found)
    with Count():
        torch.autograd.grad(adaptive_filter(*inputs, **options), inputs, grad)
    assert len(launches) == 19
    assert "aten::empty_like" in calls and len([name for name in calls if "empty" not in name]) <= 6


@pytest.mark.parametrize(
    ("shape", "dim", "reason"),
    [
        ((2, 1031, 4), (1, 2), "prime factor 1031"),
        ((1, 2, 16384), (1, 2), "shared memory"),
        ((1, 1, 1 << 16), (1, 2), "over 65,535"),
    ],
)
def test_it_says_why_it_declines(device, shape, dim, reason):
    assert not isinstance(engine.load("_cuda"), str)
    with pytest.raises(BackendError, match=reason):
        spectral_filter(torch.ones(shape, device=device), torch.ones(2, device=device), dim)
