"""FAMLP's layer from one back end's filter, projection and thin products. This needs no Triton.

x is [batch, prefix + tokens, channels]. The filter writes the result past the prefix, and the enhancement is added to
it in place, so no second tensor of that size exists. Without a mask, the enhancement stands alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor


def as_matrices(thin: Tensor) -> Tensor:
    """A thin tensor is [batch, tokens, width, parts]: two parts in the spectral form, and one in the real."""
    return torch.view_as_complex(thin) if thin.shape[3] == 2 else thin.squeeze(3)


def as_thin(matrices: Tensor) -> Tensor:
    return torch.view_as_real(matrices) if matrices.is_complex() else matrices.unsqueeze(3)


def as_planes(tokens: Tensor, mask: Tensor) -> Tensor:
    """As the filter takes them: tokens by channels for a mask of three axes, and a grid for one of four."""
    batch, count, channels = tokens.shape
    plane = (count, channels, 1) if mask.ndim == 3 else (mask.shape[0], count // mask.shape[0], channels)
    return tokens.view(batch, 1, *plane)


def as_gains(mask: Tensor) -> Tensor:
    return mask.view(1, mask.shape[0], mask.shape[1], -1, 2)


def truncates(thin: Tensor, rank: int) -> bool:
    return 0 < rank < min(thin.shape[1:3])


def project(projection: ModuleType, thin: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    matrices = as_matrices(thin)
    if truncates(thin, rank):
        projected, vectors, values = projection.forward(matrices, rank)
        return as_thin(projected), vectors, values
    batch, _, width = matrices.shape
    vectors = matrices.new_zeros(batch, width, width, dtype=torch.promote_types(matrices.dtype, torch.float64))
    return thin * (rank > 0), vectors, thin.new_zeros(batch, width, dtype=torch.float64)


def project_backward(
    projection: ModuleType, grad: Tensor, thin: Tensor, vectors: Tensor, values: Tensor, rank: int
) -> Tensor:
    if not truncates(thin, rank):
        return grad * (rank > 0)
    return as_thin(projection.backward(as_matrices(grad), as_matrices(thin), vectors, values, rank, [True])[0])


def _like(source: Tensor, prefix: int, passes: bool) -> Tensor:
    """A new tensor whose prefix is the source's, or zero."""
    out = torch.empty_like(source)
    if prefix:
        out[:, :prefix] = source[:, :prefix] if passes else 0
    return out


@dataclass(frozen=True)
class Layer:
    filter: ModuleType
    projection: ModuleType
    products: ModuleType

    def declines(
        self, x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, rank: int, spectral: bool, prefix: int
    ) -> str | None:
        dtype = torch.complex64 if spectral else torch.float32
        tokens, matrices = x[:, prefix:], x.new_empty(0, x.shape[1] - prefix, down.shape[1], dtype=dtype)
        reason = self.products.declines(tokens, down) or self.projection.declines(matrices, rank)
        return reason or (None if mask is None else self.filter.declines(as_planes(tokens, mask), mask))

    def forward(
        self, x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, rank: int, spectral: bool, prefix: int
    ) -> tuple[Tensor, ...]:
        out = _like(x, prefix, mask is not None)
        tokens, result = (x[:, prefix:], out[:, prefix:]) if prefix else (x, out)
        thin, _ = self.products.narrow(tokens, down, spectral, is_up=False)
        projected, vectors, values = project(self.projection, thin, rank)
        if mask is not None:
            self.filter.forward(as_planes(tokens, mask), as_gains(mask), as_planes(result, mask))
        self.products.widen(projected, up, spectral, is_up=True, out=result, accumulate=mask is not None)
        return out, thin, projected, vectors, values

    def backward(
        self, grad: Tensor, x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, thin: Tensor, projected: Tensor,
        vectors: Tensor, values: Tensor, rank: int, spectral: bool, prefix: int, needs: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        x_grad = _like(grad, prefix, mask is not None) if needs[0] else None
        result = down_grad = up_grad = mask_grad = None
        if x_grad is not None:
            result = x_grad[:, prefix:] if prefix else x_grad
        if prefix:
            grad, x = grad[:, prefix:], x[:, prefix:]
        if mask is not None and (needs[0] or needs[3]):
            planes = None if result is None else as_planes(result, mask)
            _, mask_grad = self.filter.backward(
                as_planes(grad, mask), as_planes(x, mask), as_gains(mask), (needs[0], needs[3]), planes
            )
            mask_grad = None if mask_grad is None else mask_grad.view(mask.shape)
        if any(needs[:3]):
            thin_grad, up_grad = self.products.narrow(
                grad, up, spectral, is_up=True, thin=projected if needs[2] else None
            )
        if any(needs[:2]):
            thin_grad = project_backward(self.projection, thin_grad, thin, vectors, values, rank)
            down_grad = self.products.widen(
                thin_grad, down, spectral, False, result, accumulate=mask is not None, wide=x if needs[1] else None
            )
        return x_grad, down_grad, up_grad, mask_grad
