import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from freqdg.ops import low_rank_project
from tests import oracles
from tests.oracles import DTYPES, PROJECTION_TOLERANCES, assert_matches, error, with_gap, with_spectrum

KINDS = [torch.float32, torch.complex64]


def check(target, x, rank):
    assert_matches(low_rank_project, oracles.low_rank_project, [x], target.device, PROJECTION_TOLERANCES, rank=rank)


@pytest.mark.parametrize(("n", "rank"), [(32, 8), (64, 16)])
def test_usual_shapes_match_float64(target, n, rank):
    check(target, with_gap(1 if target.interpreted else 5, 196, n, rank, torch.complex64), rank)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64], ids=str)
@pytest.mark.parametrize(("m", "n", "rank"), [(2, 2, 1), (50, 13, 4), (9, 21, 8), (300, 5, 2)])
def test_tall_and_wide_matrices_that_fill_no_tile(target, dtype, m, n, rank):
    check(target, with_gap(2, m, n, rank, dtype), rank)


def test_the_largest_side_with_a_rank_of_several_tiles(target):
    check(target, with_gap(1, 130, 128, 70), 70)


@pytest.mark.parametrize("dtype", KINDS, ids=str)
@pytest.mark.parametrize(
    ("values", "rank"),
    [
        ([1] + [0.99] * 31, 1),
        ([1] * 8 + [0.99] * 24, 8),
        ([1000] + [0.99**i for i in range(31)], 8),
        ([3, 3, 2, 1, 0, 0, 0], 3),
    ],
    ids=["one above a cluster", "two clusters", "dominant mean", "ties and zeros elsewhere"],
)
def test_hard_spectra_with_a_one_percent_gap(target, dtype, values, rank):
    x = with_spectrum(1, 64, values, dtype).to(target.device).requires_grad_()
    grad = torch.randn_like(x)
    out = low_rank_project(x, rank)
    assert error(out, oracles.low_rank_project(oracles.wide(x), rank)) < 1e-4
    # The SVD's own gradient is NaN at ties. The op's Jacobian is symmetric, so a difference along `grad` gives it.
    ahead, behind = (oracles.low_rank_project(oracles.wide(x) + h * oracles.wide(grad), rank) for h in (1e-7, -1e-7))
    assert error(torch.autograd.grad(out, x, grad)[0], (ahead - behind) / 2e-7) < 1e-3


@pytest.mark.parametrize("dtype", KINDS, ids=str)
def test_degenerate_matrices_give_a_best_approximation_and_finite_gradients(target, dtype):
    x = torch.stack(
        [
            torch.zeros(8, 5),
            torch.ones(8, 5),
            torch.eye(8, 5),
            with_spectrum(1, 8, [2, 1, 1, 1, 0])[0],
            torch.eye(8, 5) * 1e-44,
        ]
    )
    x = x.to(target.device, dtype).requires_grad_()
    out = low_rank_project(x, 2)
    assert torch.autograd.grad(out, x, torch.randn_like(out))[0].isfinite().all()
    residual = oracles.wide(x - out).flatten(1).norm(dim=1)
    torch.testing.assert_close(residual, torch.tensor([0, 0, 3**0.5, 2**0.5, 0]).double(), atol=1e-5, rtol=0)


def test_an_exact_tie_at_the_cut_passes_the_gradient_of_a_fixed_projection(target):
    x = torch.eye(6, 4, device=target.device).requires_grad_()
    grad = torch.randn_like(x)
    out = low_rank_project(x, 2)
    assert error(torch.autograd.grad(out, x, grad)[0], grad @ out[:4]) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e37), (torch.float32, 1e-35), (torch.bfloat16, 1e30), (torch.float16, 2e4)]
)
def test_extreme_magnitudes_stay_in_range(target, dtype, scale):
    check(target, (with_gap(2, 20, 6, 3) * scale).to(dtype), 3)


@pytest.mark.parametrize("scale", [1, 1e200, 1e-200])
def test_float64_keeps_its_precision_and_range(scale):
    x = with_gap(2, 9, 6, 3, torch.complex128)
    assert error(low_rank_project(x * scale, 3), oracles.low_rank_project(x, 3) * scale) < 1e-13


@settings(max_examples=10)
@given(st.integers(2, 40), st.integers(2, 16), st.data(), st.sampled_from(KINDS))
def test_random_shapes(target, m, n, data, dtype):
    rank = data.draw(st.integers(1, min(m, n) - 1))
    check(target, with_gap(2, m, n, rank, dtype), rank)


def test_leading_axes_and_none(target):
    x = with_gap(4, 6, 4, 2)
    check(target, x.unflatten(0, (2, 2)), 2)
    check(target, x[0], 2)


def test_full_rank_returns_a_copy_and_rank_zero_returns_zeros():
    x = torch.randn(2, 5, 3)
    for rank in (3, 99):
        out = low_rank_project(x, rank)
        assert torch.equal(out, x) and out.data_ptr() != x.data_ptr()
    assert not low_rank_project(x, 0).any()


def test_third_derivatives_are_right_too():
    x, grad = (with_gap(1, 4, 3, 1, torch.complex128).requires_grad_() for _ in range(2))
    assert torch.autograd.gradgradcheck(
        lambda x: torch.autograd.grad(low_rank_project(x, 1), x, grad, create_graph=True)[0], [x]
    )


def test_second_derivatives_are_right_with_ties_away_from_the_cut():
    x = with_spectrum(1, 6, [2, 2, 1, 0, 0], torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: low_rank_project(x, 2), [x])


@pytest.mark.parametrize(
    ("x", "rank", "kind", "message"),
    [
        (torch.ones(4), 1, ValueError, r"x has shape \[4\].*at least 2"),
        (torch.ones(4, 4), -1, ValueError, "rank is -1.*0 or more"),
        (torch.ones(4, 4), 1.5, TypeError, "rank must be an integer, not 1.5"),
        (torch.ones(4, 4).int(), 1, TypeError, "x has dtype torch.int32.*complex64"),
        (torch.ones(4, 4).to_sparse(), 1, TypeError, "x has layout.*dense"),
    ],
)
def test_bad_arguments_are_named(x, rank, kind, message):
    with pytest.raises(kind, match=message):
        low_rank_project(x, rank)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3000, 9), torch.complex64), ((700, 150), torch.complex64), ((300, 270), torch.float32)]
)
@pytest.mark.parametrize("dominant", [1, 1000])
def test_threads_share_one_large_matrix(target, threads, shape, dtype, dominant):
    if not target.isa:
        pytest.skip("this is about the CPU kernel's threads")
    rank = shape[1] // 3
    values = torch.linspace(2, 1, shape[1])
    values[0] *= dominant
    values[rank:] *= 0.7
    x = oracles.with_spectrum(1, shape[0], values, dtype)
    for count in (1, 5):
        threads(count)
        assert_matches(low_rank_project, oracles.low_rank_project, [x], tolerances=PROJECTION_TOLERANCES, rank=rank)
