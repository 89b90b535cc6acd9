"""`x` is [batch, prefix + tokens, channels], and the result is `filter(x) + project(x D) U^T`.

Truncation commutes with the transform along the tokens, and the one along the channels folds into the weights. So the
enhancement transforms no activation: D and U are `down` and `up` with that transform applied.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freqdg.kernels.layer import as_gains, as_matrices, as_planes, as_thin, project, project_backward, truncates
from freqdg.ops.reference import low_rank_project, spectral_filter
from freqdg.ops.reference.pieces import is_differentiated


def _doubled(up: Tensor, channels: int) -> Tensor:
    """A frequency stands for its mirror image too."""
    return torch.where(2 * torch.arange(up.shape[1], device=up.device) % channels == 0, up, 2 * up)


def _folded(down: Tensor, up: Tensor, channels: int, spectral: bool) -> Sequence[Tensor]:
    """D and U, [channels, width * parts]."""
    if not spectral:
        return down, up.T
    spectra = torch.fft.fft(torch.stack([down.T, _doubled(up, channels)]), n=channels, norm="ortho")
    return torch.view_as_real(spectra).transpose(1, 2).flatten(2).unbind()


def _weight_grad(wide: Tensor, thin: Tensor) -> Tensor:
    """[width, features]"""
    total = as_matrices((wide.flatten(0, 1).T @ thin.flatten(0, 1).flatten(1)).view(1, -1, *thin.shape[2:]))[0].T
    return torch.fft.ifft(total, norm="ortho").real[:, : wide.shape[2] // 2 + 1] if total.is_complex() else total


def _narrowed(wide: Tensor, folded: Tensor, spectral: bool) -> Tensor:
    return (wide @ folded).unflatten(2, (-1, 1 + spectral))


def _widened(thin: Tensor, folded: Tensor, filtered: Tensor | None, source: Tensor, prefix: int) -> Tensor:
    out = thin.flatten(2) @ folded.T
    out = (out if filtered is None else out + filtered.reshape(out.shape)).to(source.dtype)
    head = source[:, :prefix]
    return torch.cat([torch.zeros_like(head) if filtered is None else head, out], 1) if prefix else out


def forward(
    x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, rank: int, spectral: bool, prefix: int
) -> tuple[Tensor, ...]:
    tokens, folded = x[:, prefix:].to(down.dtype).contiguous(), _folded(down, up, x.shape[2], spectral)
    thin = _narrowed(tokens, folded[0], spectral)
    projected, vectors, values = project(low_rank_project, thin, rank)
    filtered = None if mask is None else spectral_filter.forward(as_planes(tokens, mask), as_gains(mask.contiguous()))
    return _widened(projected, folded[1], filtered, x, prefix), thin, projected, vectors, values


def backward(
    grad: Tensor, x: Tensor, down: Tensor, up: Tensor, mask: Tensor | None, thin: Tensor, projected: Tensor,
    vectors: Tensor, values: Tensor, rank: int, spectral: bool, prefix: int, needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    g, tokens = (y[:, prefix:].to(down.dtype).contiguous() for y in (grad, x))
    folded = _folded(down, up, x.shape[2], spectral)
    if is_differentiated(grad, x, down, up):  # these two depend on the inputs
        thin = _narrowed(tokens, folded[0], spectral)
        projected = thin * (rank > 0)
        if truncates(thin, rank):
            projected = as_thin(low_rank_project.differentiable(as_matrices(thin), vectors, values, rank))
    grads: list[Any] = [None] * 4
    if mask is not None and (needs[0] or needs[3]):
        planes = as_planes(g, mask), as_planes(tokens, mask), as_gains(mask.contiguous())
        grads[0], mask_grad = spectral_filter.backward(*planes, (needs[0], needs[3]))
        grads[3] = None if mask_grad is None else mask_grad.reshape(mask.shape)
    if needs[2]:
        grads[2] = _doubled(_weight_grad(g, projected), x.shape[2]) if spectral else _weight_grad(g, projected)
    if needs[0] or needs[1]:
        thin_grad = project_backward(low_rank_project, _narrowed(g, folded[1], spectral), thin, vectors, values, rank)
        grads[0] = _widened(thin_grad, folded[0], grads[0], grad, prefix) if needs[0] else None
        grads[1] = _weight_grad(tokens, thin_grad).T if needs[1] else None
    return tuple(grads)
