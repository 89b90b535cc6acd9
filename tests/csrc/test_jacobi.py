"""The CUDA module's solver."""

import pytest
import torch

from freqdg.ops.cuda import low_rank_project
from tests import oracles
from tests.oracles import error, with_gap, with_spectrum


def solve(device, x):
    _, vectors, values = low_rank_project.forward(x.to(device), 1)
    return vectors.cpu(), values.cpu()


def assert_solves(device, x, rank):
    vectors, values = solve(device, x)
    x = oracles.wide(x)
    assert error(vectors.mH @ vectors, torch.eye(x.shape[2]).expand_as(vectors)) < 1e-5
    torch.testing.assert_close(values, torch.linalg.svdvals(x), rtol=1e-5, atol=1e-6 * values.max().item())
    assert error(x @ vectors[..., :rank] @ vectors[..., :rank].mH, oracles.low_rank_project(x, rank)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("n", [2, 7, 18])
def test_it_is_right(device, dtype, n):
    assert_solves(device, with_gap(1, 30, n, 1, dtype), 1)


@pytest.mark.parametrize(
    ("n", "dtype"), [(32, torch.complex64), (64, torch.complex64), (33, torch.float32), (66, torch.complex64)]
)
def test_each_variant_resolves_a_one_percent_gap_above_a_cluster_within_bounds(device, n, dtype):
    assert_solves(device, with_spectrum(1, 196, [1] + [0.99] * (n - 1), dtype), 1)


def test_a_dominant_direction_and_a_null_space(device):
    assert_solves(device, with_spectrum(1, 40, [1000, 1, 0.99, 0.5, 0, 0, 0], torch.complex64), 2)


def test_zero_gets_a_basis_and_nan_stays_in_its_matrix(device):
    vectors, values = solve(device, torch.stack([torch.full((5, 4), torch.nan), torch.zeros(5, 4)]))
    assert vectors[0].isnan().all() and values[0].isnan().all()
    assert error(vectors[1].T @ vectors[1], torch.eye(4)) < 1e-6 and not values[1].any()
