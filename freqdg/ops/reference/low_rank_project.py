"""`x` is [batch, m, n] with rank < n <= m. The result is X P, where P projects onto X^H X's leading eigenvectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freqdg.ops.reference import normaliser

# Across the cut, 1 / gap becomes gap / floor^2 once the gap between two eigenvalues is below
# floor = TIE * (the larger of the two) + NOISE * (the largest of all). It is continuous, and zero at a tie.
TIE, NOISE = 1e-4, 1e-12


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.complex128 if x.is_complex() else torch.float64


def forward(x: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """The projection, the right singular vectors (as columns) and the singular values (descending)."""
    wide = x.to(wide_dtype(x))
    scale = normaliser(torch.view_as_real(wide).flatten(2) if x.is_complex() else wide)
    wide = wide * scale
    gram = wide.mH @ wide
    finite = gram.isfinite().flatten(1).all(1)[:, None, None]  # eigh raises on NaN
    eigenvalues, vectors = torch.linalg.eigh(torch.where(finite, gram, 0))
    vectors = torch.where(finite, vectors.flip(-1), torch.nan)
    kept = vectors[..., :rank]
    out = (wide @ kept) @ kept.mH / scale
    return out.to(x.dtype), vectors, eigenvalues.flip(-1).clamp_min(0).sqrt() / scale[:, 0]


def backward(
    grad: Tensor, x: Tensor, vectors: Tensor, values: Tensor, rank: int, needs: Sequence[bool]
) -> tuple[Tensor]:
    """dX = G P + X dP[X^H G + G^H X]"""
    scale = normaliser(values)
    eigenvalues = (values * scale).square()
    gaps = eigenvalues[:, None, :rank] - eigenvalues[:, rank:, None]  # [batch, dropped, kept]
    floor = TIE * eigenvalues[:, None, :rank] + NOISE * eigenvalues[:, None, :1]
    inverse_gaps = torch.where(gaps > 0, gaps / torch.maximum(gaps, floor).square(), 0)

    wide, grad = x.to(vectors.dtype) * scale[:, None], grad.to(vectors.dtype)
    gram, cross = wide.mH @ wide, wide.mH @ grad
    projector = _Projector.apply(gram, vectors, inverse_gaps)
    tangent = _Tangent.apply(gram, vectors, inverse_gaps, cross + cross.mH)
    return ((grad @ projector + wide @ tangent).to(x.dtype),)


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
