"""The CPU filter's other ways through a call: small maps, one plane on several threads, and large primes."""

import pytest
import torch

from freqdg.ops import spectral_filter
from tests import oracles
from tests.oracles import DTYPES, assert_matches, error


@pytest.fixture(autouse=True)
def on_each_instruction_set(target):
    if not target.isa:
        pytest.skip("the layouts are the CPU kernel's")


def maps(batch, groups, height, width):
    return torch.randn(batch, groups, height, width), torch.randn(groups, height, width // 2 + 1, 2)


# Lanes are groups in the first three, and samples in the others.
@pytest.mark.parametrize(("batch", "groups"), [(1, 16), (3, 29), (2, 47), (16, 1), (45, 3)])
def test_small_maps_of_every_kind_of_size_on_any_thread_count(threads, batch, groups, layouts):
    for index, size in enumerate([(4, 4), (7, 7), (1, 17), (19, 1), (10, 13), (14, 14), (20, 31), (32, 32)]):
        threads(1 + index % 3)
        x, mask = maps(batch, groups, *size)
        assert_matches(spectral_filter, oracles.spectral_filter, [x.to(DTYPES[index % 3]), mask])
    assert layouts == {"maps"}


@pytest.mark.parametrize(("batch", "groups"), [(1, 16), (16, 1)])
def test_each_small_map_has_its_own_range_and_its_own_nan(batch, groups):
    x, mask = maps(batch, groups, 7, 7)
    planes = x.view(16, 7, 7)
    planes[1] *= 1e37
    planes[2] *= 1e-37
    planes[3] = 0
    planes[4, 2, 2] = torch.nan
    out, expected = spectral_filter(x, mask).view(16, 7, 7), oracles.spectral_filter(x.double(), mask.double())
    assert out[4].isnan().all() and not out[3].any()
    assert max(error(out[i], expected.view(16, 7, 7)[i]) for i in (0, 1, 2, 5)) < 1e-5


@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
@pytest.mark.parametrize("size", [(7, 4096), (210, 256), (197, 200), (301, 150)])
def test_threads_share_one_plane_and_compute_the_same(threads, size, scale):
    x, mask = maps(1, 1, *size)
    x[..., : size[0] // 2, : size[1] // 2] *= scale  # which only some of the threads see
    x[..., size[0] // 2 :, :] *= min(scale, 1)
    threads(1)
    alone = spectral_filter(x, mask)
    for count in (2, 5):
        threads(count)
        assert torch.equal(spectral_filter(x, mask), alone)
        assert_matches(spectral_filter, oracles.spectral_filter, [x, mask])


# Codelets, direct sums, convolutions that need no padding and ones that do, and each of those beside other factors.
@pytest.mark.parametrize("length", [11, 13, 17, 23, 47, 143, 197, 227, 289, 577, 1009, 1370, 4099, 47 * 59])
def test_large_prime_factors_on_either_axis(length):
    for size in ((length, 6), (3, length)):
        assert_matches(spectral_filter, oracles.spectral_filter, maps(2, 1, *size))
