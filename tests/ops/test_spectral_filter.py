import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from freqdg.ops import BackendError, dispatch, spectral_filter
from tests import oracles
from tests.oracles import DTYPES, assert_matches, error


def check(target, shape, mask_shape, dim=(-2, -1), dtype=torch.float32):
    inputs = [torch.randn(shape).to(dtype), torch.randn(*mask_shape, 2)]
    assert_matches(spectral_filter, oracles.spectral_filter, inputs, target.device, dim=dim)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "mask_shape", "dim"),
    [
        ((2, 196, 768), (196, 385), (-2, -1)),
        ((2, 196, 512), (196, 257), (-2, -1)),
        ((2, 196, 384), (196, 193), (-2, -1)),
        ((2, 196, 256), (196, 129), (-2, -1)),
        ((2, 64, 128), (64, 65), (-2, -1)),
        ((3, 14, 14, 384), (14, 8, 384), (1, 2)),
        ((3, 7, 7, 40), (7, 4, 40), (1, 2)),
        ((2, 28, 28, 24), (28, 15, 24), (1, 2)),
        ((2, 56, 56, 9), (56, 29, 9), (1, 2)),
        ((1, 3, 224, 224), (224, 113), (-2, -1)),
        ((1, 3, 112, 112), (112, 57), (-2, -1)),
        ((2, 3, 32, 32), (32, 17), (-2, -1)),
    ],
    ids=str,
)
def test_usual_shapes_match_float64(target, dtype, shape, mask_shape, dim):
    if target.interpreted and shape[1] == 196:  # the width decides the code path; the height only the time
        shape, mask_shape = (2, 6, shape[2]), (6, mask_shape[1])
    elif target.interpreted and shape[-1] in (224, 112, 384):
        shape, mask_shape = ((1, *shape[2:]), mask_shape) if len(mask_shape) == 2 else ((3, 14, 14, 48), (14, 8, 48))
    check(target, shape, mask_shape, dim, dtype)


@pytest.mark.parametrize(
    "size", [(1, 1), (1, 9), (9, 1), (2, 2), (7, 7), (11, 13), (17, 31), (33, 22), (15, 16), (16, 50)], ids=str
)
@pytest.mark.parametrize("channels", [(), (19,)], ids=["plane", "grid"])
def test_odd_prime_and_unit_lengths(target, size, channels):
    check(target, (2, *size, *channels), (size[0], size[1] // 2 + 1, *channels), (1, 2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("height", [7, 8, 12, 14, 16])
def test_grid_heights_that_the_cpu_keeps_in_registers(target, height, dtype):
    if not target.isa:
        pytest.skip("these are the CPU kernel's codelets")
    check(target, (2, height, 5, 83), (height, 3, 83), (1, 2), dtype)  # with a last column and channels left over


@pytest.mark.parametrize("size", [(197, 6), (3, 1009), (143, 74), (4, 2048)], ids=str)
def test_any_length_is_right_or_declined_with_its_reason(target, size):
    if target.backend == "triton" and size[1] != 6:
        with pytest.raises(BackendError, match=f"{size[1]}, is not a product"):
            check(target, (1, *size), (size[0], size[1] // 2 + 1))
    else:
        check(target, (1, *size), (size[0], size[1] // 2 + 1))


@pytest.mark.parametrize(
    ("shape", "mask_shape", "dim"),
    [
        ((6, 8), (6, 5), (0, 1)),
        ((2, 3, 6, 8), (3, 6, 5), (-2, -1)),
        ((2, 3, 6, 8), (2, 1, 6, 5), (-2, -1)),
        ((2, 3, 6, 8), (5,), (-2, -1)),
        ((2, 3, 6, 8), (6, 1), (-2, -1)),
        ((2, 6, 8), (), (-2, -1)),
        ((6, 8), (3, 6, 5), (-2, -1)),
        ((2, 6, 8, 3), (6, 5, 3), (1, 2)),
        ((2, 6, 8, 9), (6, 5, 1), (1, 2)),
        ((2, 2, 6, 8, 3, 7), (2, 6, 5, 1, 7), (2, 3)),
        ((2, 6, 8), (4, 8), (2, 1)),
        ((6, 3, 8), (6, 3, 5), (0, 2)),
    ],
    ids=str,
)
def test_masks_broadcast_along_any_pair_of_axes(target, shape, mask_shape, dim):
    check(target, shape, mask_shape, dim)


def test_complex_and_lazily_conjugated_masks(target):
    inputs = [torch.randn(2, 6, 8), torch.randn(6, 5, dtype=torch.complex64).conj()]
    assert_matches(spectral_filter, oracles.spectral_filter, inputs, target.device)


@settings(max_examples=12)
@given(st.integers(1, 4), st.integers(1, 34), st.integers(1, 32), st.sampled_from([1, 8, 17]), st.sampled_from(DTYPES))
def test_random_shapes(target, batch, height, width, channels, dtype):
    check(target, (batch, height, width, channels), (height, width // 2 + 1, channels), (1, 2), dtype)


def test_float16_survives_a_spectrum_beyond_its_range(target):
    x = (30000 + 1000 * torch.randn(1, 28, 30)).half()
    mask = torch.rand(28, 16, 2) * 0.5
    assert_matches(spectral_filter, oracles.spectral_filter, [x, mask], target.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("x_scale", "mask_scale"), [(1e37, 0.1), (1e-30, 1), (1e30, 1e-30), (1e-30, 1e30)])
def test_extreme_magnitudes_stay_in_range(target, dtype, x_scale, mask_scale):
    x, mask = ((torch.rand(2, 14, 14, 8) + 1) * x_scale).to(dtype), torch.randn(14, 8, 8, 2) * mask_scale
    grad = (torch.randn(x.shape) * min(1, 1e35 / x_scale)).to(dtype)
    assert_matches(spectral_filter, oracles.spectral_filter, [x, mask], target.device, grad=grad, dim=(1, 2))


@pytest.mark.parametrize("size", [(521, 4), (4, 521), (1, 1009), (196, 192)], ids=str)
@pytest.mark.parametrize(("x_scale", "mask_scale"), [(1e-35, 1e35), (1e35, 1e-35), (1e-37, 3e37), (1e-3, 3e37)])
def test_long_and_prime_lengths_stay_in_range_beside_an_extreme_mask(target, size, x_scale, mask_scale):
    if target.backend == "triton" or (target.is_cuda_module and x_scale < 1e-35):
        pytest.skip("a GPU kernel's floor is 1e-30")
    x, mask = (torch.rand(2, *size) + 1) * x_scale, torch.randn(size[0], size[1] // 2 + 1, 2) * mask_scale
    grad = torch.randn(x.shape) / 4
    assert_matches(spectral_filter, oracles.spectral_filter, [x, mask], target.device, grad=grad)


def test_mask_gradient_sums_a_batch_longer_than_the_grid(target, monkeypatch):
    if target.backend == "triton":
        monkeypatch.setattr("freqdg.kernels.common.ENOUGH_PROGRAMS", 2)
    check(target, (5, 6, 6, 8), (6, 4, 8), (1, 2))
    check(target, (5, 6, 40), (6, 21))


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("shape", [(1, 14, 14, 1200), (2, 14, 14, 1200), (11, 56, 56, 20)], ids=str)
def test_any_thread_count(threads, count, shape):
    threads(count)
    inputs = [torch.randn(shape), torch.randn(shape[1], shape[2] // 2 + 1, shape[3], 2)]
    assert_matches(spectral_filter, oracles.spectral_filter, inputs, dim=(1, 2))


def test_float64_keeps_its_precision():
    x, mask = torch.randn(2, 7, 10, dtype=torch.float64), torch.randn(7, 6, dtype=torch.complex128)
    assert error(spectral_filter(x, mask), oracles.spectral_filter(x, mask)) < 1e-14


@pytest.mark.parametrize(
    ("x", "mask", "dim", "kind", "message"),
    [
        (torch.ones(4, 6), torch.ones(4, 6, 2), (0, 1), ValueError, r"mask has complex shape \[4, 6\].*\[4, 4\]"),
        (torch.ones(4, 6), torch.ones(4, 4), (0, 1), ValueError, r"mask is real with shape \[4, 4\].*last axis of 2"),
        (torch.ones(4, 6).long(), torch.ones(2), (0, 1), TypeError, "x has dtype torch.int64.*torch.float32"),
        (torch.ones(4), torch.ones(2), (0, 1), ValueError, r"x has shape \[4\].*at least 2"),
        (torch.ones(4, 6), [1, 0], (0, 1), TypeError, "mask must be a tensor, not list"),
        (torch.ones(4, 6), torch.ones(2), (1, -1), ValueError, "different axes"),
        (torch.ones(4, 6), torch.ones(2), (0, 2), ValueError, r"dim is \(0, 2\)"),
        (torch.ones(4, 6), torch.ones(2), 1.5, TypeError, "dim must be an integer"),
        (torch.ones(4, 0), torch.ones(2), (0, 1), ValueError, "at least 1"),
        (torch.ones(4, 6), torch.ones(2, device="meta"), (0, 1), ValueError, "mask is on device meta.*cpu"),
    ],
)
def test_bad_arguments_are_named(x, mask, dim, kind, message):
    with pytest.raises(kind, match=message):
        spectral_filter(x, mask, dim)


@pytest.mark.parametrize("mask_shape", [(9, 5, 4, 2), (5, 4, 2), (2, 9, 5, 4, 2)])
def test_channels_last_maps_are_filtered_in_place_of_a_copy_and_keep_their_format(mask_shape, monkeypatch):
    x, mask, seen = torch.randn(2, 9, 5, 6).contiguous(memory_format=torch.channels_last), torch.randn(mask_shape), []
    kernel = dispatch.implementation("native", "spectral_filter")
    monkeypatch.setattr(kernel, "forward", lambda x, mask, real=kernel.forward: seen.append(x) or real(x, mask))
    assert spectral_filter(x, mask).is_contiguous(memory_format=torch.channels_last)
    assert seen[0].is_contiguous() and seen[0].data_ptr() == x.data_ptr()
    assert_matches(spectral_filter, oracles.spectral_filter, [x, mask])
