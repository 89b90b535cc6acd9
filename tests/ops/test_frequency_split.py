import pytest
import torch

from freqdg.ops import frequency_split
from tests.oracles import DTYPES, assert_matches


def low_pass(images, radius):
    u, v = (torch.fft.fftfreq(n, 1 / n).round().abs() <= radius for n in images.shape[-2:])
    return torch.fft.ifft2(torch.fft.fft2(images) * (u[:, None] & v)).real


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "radius"), [((32, 32), 3), ((15, 20), 2.5), ((8, 8), 0), ((5, 12), 3)])
def test_each_band_matches_float64(target, dtype, size, radius):
    images = [(0.5 + 0.1 * torch.randn(1 if target.interpreted else 3, 2, *size)).to(dtype)]
    assert_matches(lambda x: frequency_split(x, radius)[0], lambda x: low_pass(x, radius), images, target.device)
    assert_matches(lambda x: frequency_split(x, radius)[1], lambda x: x - low_pass(x, radius), images, target.device)


def test_a_negative_radius_is_refused():
    with pytest.raises(ValueError, match="radius is -1"):
        frequency_split(torch.ones(4, 4), -1)
