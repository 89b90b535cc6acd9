"""The filter on one and three axes, and with masks that are a real gain or cover the lowest modes."""

import pytest
import torch

from freqdg.nn import SpectralFilter
from freqdg.ops import spectral_filter
from tests import oracles
from tests.oracles import DTYPES, assert_matches, error

CALLS = [
    ((3, 10, 9), (6, 9, 2), 1),
    ((2, 7, 20), (4, 1, 2), (1,)),
    ((3, 7, 24), (7, 13, 2), -1),
    ((17, 2, 22), (12, 2), -1),
    ((2, 3, 21), (3, 11, 2), 2),
    ((2, 18, 3), (10, 3, 2), 1),
    ((6,), (4, 2), 0),
    ((2, 2, 4, 6, 8), (2, 4, 6, 5, 2), (2, 3, 4)),
    ((2, 3, 5, 4, 9), (3, 5, 3, 9, 2), (1, 2, 3)),
    ((1, 5, 2, 3, 4), (3, 1, 3, 4, 2), (4, 3, 1)),
    ((2, 1, 4, 6), (1, 4, 4, 2), (1, 2, 3)),
]


@pytest.mark.parametrize(("shape", "mask", "dim"), CALLS, ids=str)
def test_sequences_and_volumes(target, shape, mask, dim):
    dtype = DTYPES[CALLS.index((shape, mask, dim)) % 3] if target.interpreted else None
    for each in [dtype] if dtype else DTYPES:
        inputs = [torch.randn(shape).to(each), torch.randn(mask)]
        assert_matches(spectral_filter, oracles.spectral_filter, inputs, target.device, dim=dim)


def on_cpu_kernels(target):
    if not target.isa:
        pytest.skip("these are the CPU kernel's ways through a call")


def test_sequences_of_every_kind_of_length(target, threads):
    on_cpu_kernels(target)
    for index, length in enumerate([1, 2, 3, 4, 8, 16, 18, 20, 34, 50, 97, 128, 394, 720, 5000]):
        threads(1 + index % 3)
        for shape, mask, dim in (
            ((33, 2, length), (2, -1), 2),
            ((2, 19, length), (19, -1), 2),
            ((3, length, 21), (-1, 21), 1),
        ):
            mask = [length // 2 + 1 if n < 0 else n for n in mask]
            assert_matches(
                spectral_filter, oracles.spectral_filter, [torch.randn(shape), torch.randn(*mask, 2)], dim=dim
            )


@pytest.mark.parametrize("size", [(2, 1, 1), (17, 3, 5), (16, 18, 20), (7, 40, 33), (30, 48, 64)])
def test_volumes_on_any_thread_count_and_in_either_memory_format(target, threads, layouts, size):
    on_cpu_kernels(target)
    for count, (batch, groups) in zip((5, 2, 3), ((1, 1), (3, 1), (2, 9)), strict=True):
        threads(count)
        x, mask = torch.randn(batch, groups, *size), torch.randn(groups, *size[:2], size[2] // 2 + 1, 2)
        assert_matches(spectral_filter, oracles.spectral_filter, [x, mask], dim=(2, 3, 4))
    x = x.contiguous(memory_format=torch.channels_last_3d)
    assert_matches(spectral_filter, oracles.spectral_filter, [x, mask], dim=(2, 3, 4))
    assert layouts == {"volumes"}


@pytest.mark.parametrize(("shape", "mask", "dim"), [CALLS[0], CALLS[2], CALLS[7]], ids=str)
def test_a_sample_keeps_its_own_range_and_its_own_nan(target, shape, mask, dim):
    x, mask = torch.randn(3, *shape[1:]), torch.randn(mask)
    x[0] *= 1e36
    x[1].view(-1)[0] = torch.nan
    out, expected = (
        spectral_filter(x.to(target.device), mask.to(target.device), dim),
        oracles.spectral_filter(x.double(), mask.double(), dim),
    )
    assert out[1].isnan().any() and max(error(out[i], expected[i]) for i in (0, 2)) < 1e-5


@pytest.mark.parametrize(
    ("shape", "mask", "options"),
    [
        ((2, 3, 6, 3), (6, 2), {"gain": True}),  # without the keyword, that is six complex numbers
        ((2, 10, 8), (6, 8), {"gain": True, "dim": 1}),
        ((2, 3, 12), (3, 4, 2), {"modes": 4, "dim": -1}),
        ((2, 3, 9, 8), (3, 4, 2, 2), {"modes": (4, 2)}),
        ((2, 6, 8, 8), (5, 5, 8), {"modes": (5, 5), "gain": True, "dim": (1, 2)}),
        ((2, 4, 5, 6), (2, 1, 3, 2), {"modes": (2, 1, 3), "dim": (1, 2, 3)}),
    ],
    ids=str,
)
def test_gains_and_lowest_modes(target, shape, mask, options):
    assert_matches(
        spectral_filter, oracles.spectral_filter, [torch.randn(shape), torch.randn(mask)], target.device, **options
    )


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (torch.ones(8, 5), {}, "pass gain=True"),
        (torch.ones(8, 5, 2), {"gain": True}, "must broadcast against"),
        (torch.ones(8, 5, dtype=torch.complex64), {"gain": True}, "with gain=True it must be real"),
        (torch.ones(4, 3, 2), {}, "pass modes"),
        (torch.ones(1, 3, 2), {"modes": (4, 3)}, r"it must have the modes, \[4, 3\]"),
        (torch.ones(4, 6, 2), {"modes": (4, 6)}, r"modes is \(4, 6\).*from 1 to \[8, 5\]"),
        (torch.ones(3, 2), {"modes": 3}, "one for each axis"),
        (torch.ones(5, 2), {"dim": ()}, "one, two or three axes"),
        (torch.ones(5, 2), {"dim": (0, 1, -2)}, "different axes"),
    ],
)
def test_one_form_is_never_taken_for_another(mask, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        spectral_filter(torch.ones(2, 8, 8), mask, **options)


@pytest.mark.parametrize(
    ("arguments", "options", "shape", "as_mask"),
    [
        ((10, 8), {}, (2, 10, 8), lambda w: w),
        ((10, 3, True), {"gain": True}, (2, 3, 10), lambda w: w),
        ((10,), {"dim": 1}, (2, 10, 3, 4), lambda w: w[:, None, None]),
        ((10, 4), {"dim": 1, "modes": 3}, (2, 10, 3, 4), lambda w: w[:, None]),
        (((4, 5, 6), 3, True), {}, (2, 3, 4, 5, 6), lambda w: w),
        (((6, 4), 3, True), {"dim": (4, 2)}, (2, 3, 4, 5, 6), lambda w: w.transpose(1, 2)[:, :, None]),
    ],
)
def test_the_module_lays_its_weight_along_dim(arguments, options, shape, as_mask):
    layer, x = SpectralFilter(*arguments, **options), torch.randn(shape)
    assert (error(layer(x), x) < 1e-5) == ("modes" not in options)
    torch.nn.init.normal_(layer.weight)
    expected = oracles.spectral_filter(x, as_mask(layer.weight), layer.dim, layer.gain, layer.modes)
    assert error(layer(x), expected) < 1e-5


@pytest.mark.parametrize("gain", [False, True])
@pytest.mark.parametrize("size", [(6,), (4, 3, 6)])
def test_a_resampled_mask_is_the_same_convolution(size, gain):
    layer, x = SpectralFilter(size, gain=gain), torch.randn(2, *size)
    torch.nn.init.normal_(layer.weight)
    assert error(layer(x.repeat(1, *[2] * len(size))), layer(x).repeat(1, *[2] * len(size))) < 1e-5
