"""`x` is [batch, m, n] with rank < min(m, n). The result is X P, where P projects onto X^H X's leading eigenvectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freqdg.kernels.definitions import NOISE, TIE, wide_dtype
from freqdg.ops.reference import normaliser
from freqdg.ops.reference.pieces import is_differentiated, pieces, placed

# cuSOLVER's batched solver fails from about 32,000 matrices. Counting none as smaller than this keeps a piece to 4,096.
_LEAST_ELEMENTS = 1 << 12


def _runs(x: Tensor, whole: bool = False) -> list[slice]:
    return pieces(x, len(x), max(x.numel() // len(x), _LEAST_ELEMENTS), whole)


def _solve(x: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    wide, scale = x.to(wide_dtype(x)), None
    if wide is x:  # the squares of any narrower type are in range
        scale = normaliser(torch.view_as_real(x.resolve_conj()).flatten(2) if x.is_complex() else x)
        wide = x * scale
    gram = wide.mH @ wide
    finite = gram.diagonal(0, 1, 2).real.sum(1).isfinite()[:, None, None]  # eigh raises on NaN
    eigenvalues, vectors = torch.linalg.eigh(torch.where(finite, gram, 0))
    vectors, values = torch.where(finite, vectors.flip(-1), torch.nan), eigenvalues.flip(-1).clamp_min(0).sqrt()
    kept = vectors[..., :rank]
    out = (wide @ kept) @ kept.mH
    return (out, vectors, values) if scale is None else (out / scale, vectors, values / scale[:, 0])


def forward(x: Tensor, rank: int) -> tuple[Any, Any, Any]:
    """The projection, the right singular vectors (as columns) and the singular values (descending)."""
    out = vectors = values = None
    for at in _runs(x):
        results = _solve(x[at], rank)
        out = placed(out, at, results[0], x.shape, x.dtype)
        vectors = placed(vectors, at, results[1], (len(x), x.shape[2], x.shape[2]), wide_dtype(x))
        values = placed(values, at, results[2], (len(x), x.shape[2]), torch.float64)
    return out, vectors, values


def _inverse_gaps(values: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Those of `scale` times x, and that scale."""
    scale = normaliser(values)
    eigenvalues = (values * scale).square()
    gaps = eigenvalues[:, None, :rank] - eigenvalues[:, rank:, None]  # [batch, dropped, kept]
    floor = TIE * eigenvalues[:, None, :rank] + NOISE * eigenvalues[:, None, :1]
    return torch.where(gaps > 0, gaps / torch.maximum(gaps, floor).square(), 0), scale


def differentiable(x: Tensor, vectors: Tensor, values: Tensor, rank: int) -> Tensor:
    """The forward's projection again, for autograd to run through."""
    (inverse_gaps, scale), wide = _inverse_gaps(values, rank), x.to(vectors.dtype)
    scaled = wide * scale[:, None]
    return (wide @ _Projector.apply(scaled.mH @ scaled, vectors, inverse_gaps)).to(x.dtype)


def _gradient(grad: Tensor, x: Tensor, vectors: Tensor, values: Tensor, rank: int) -> Tensor:
    """dX = G P + X dP[X^H G + G^H X]"""
    inverse_gaps, scale = _inverse_gaps(values, rank)
    wide, grad = x.to(vectors.dtype) * scale[:, None], grad.to(vectors.dtype)
    if is_differentiated(grad, x):
        gram, cross = wide.mH @ wide, wide.mH @ grad
        projector = _Projector.apply(gram, vectors, inverse_gaps)
        return grad @ projector + wide @ _Tangent.apply(gram, vectors, inverse_gaps, cross + cross.mH)
    # The same in products that are only `rank` wide: dP = Z K^H + K Z^H.
    kept, dropped = vectors[..., :rank], vectors[..., rank:]
    xk, gk = wide @ kept, grad @ kept
    lifted = dropped @ (((gk.mH @ wide).baddbmm_(xk.mH, grad) @ dropped).mH * inverse_gaps)
    return torch.cat([gk.baddbmm_(wide, lifted), xk], 2) @ torch.cat([kept, lifted], 2).mH


def backward(
    grad: Tensor, x: Tensor, vectors: Tensor, values: Tensor, rank: int, needs: Sequence[bool]
) -> tuple[Tensor | None]:
    x_grad = None
    for at in _runs(x, is_differentiated(grad, x)):
        x_grad = placed(x_grad, at, _gradient(grad[at], x[at], vectors[at], values[at], rank), x.shape, x.dtype)
    return (x_grad,)


class _Projector(torch.autograd.Function):
    """P as a function of the Gram matrix. Its derivatives involve only the gaps across the cut."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gram: Tensor, vectors: Tensor, inverse_gaps: Tensor) -> Tensor:
        kept = vectors[..., : inverse_gaps.shape[-1]]
        return kept @ kept.mH

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Tangent.apply(*ctx.saved_tensors, (grad + grad.mH) / 2), None, None


class _Tangent(torch.autograd.Function):
    """dP[M] = S + S^H for Hermitian M, where S = D [(D^H M K) / gaps] K^H. It is its own adjoint."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gram: Tensor, vectors: Tensor, inverse_gaps: Tensor, direction: Tensor) -> Tensor:
        rank = inverse_gaps.shape[-1]
        kept, dropped = vectors[..., :rank], vectors[..., rank:]
        turn = dropped @ ((dropped.mH @ direction @ kept) * inverse_gaps) @ kept.mH
        return turn + turn.mH

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, Tensor]:
        # Differentiating [A, P] = 0 and P^2 = P twice gives the second derivative from P and dP alone.
        *point, first, first_tangent = ctx.saved_tensors
        second = (grad + grad.mH) / 2
        projector, second_tangent = _Projector.apply(*point), _Tangent.apply(*point, second)
        mixed = first @ second_tangent + second @ first_tangent
        commutator = (mixed - mixed.mH) @ projector
        square = first_tangent @ second_tangent + second_tangent @ first_tangent
        curvature = _Tangent.apply(*point, commutator + commutator.mH) + square - 2 * projector @ square
        return curvature, None, None, second_tangent
