"""The filter on three axes, from a back end's filter on two. x is [batch, groups, depth, height, width, channels].

The Hartley transform along the depth turns a volume into real planes u. With M the mask, the result's planes are

    v[k] = filter(u[k], (M[k] + M[-k]) / 2) + filter(u[-k], i (M[k] - M[-k]) / 2)

so each volume is twice its depth in planes, between two matrix products.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def _matrices(depth: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """To the planes, [2 * depth, depth], and back."""
    steps = torch.arange(depth, device=device)
    angle = (steps[:, None] * steps % depth).float() * (2 * math.pi / depth)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([cos + sin, cos - sin]) / depth, (cos + sin).repeat(1, 2)


def _planes(matrix: Tensor, volumes: Tensor) -> Tensor:
    return (matrix @ volumes.float().flatten(3)).view(len(volumes), -1, *volumes.shape[3:])


def _volumes(matrix: Tensor, planes: Tensor, like: Tensor) -> Tensor:
    return (matrix @ planes.view(*like.shape[:2], matrix.shape[1], -1)).view(like.shape).to(like.dtype)


def _halves(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Its even and odd parts along the depth."""
    half = mask / 2
    mirrored = half.flip(1).roll(1, 1)
    return half + mirrored, half - mirrored


def _times_i(pairs: Tensor) -> Tensor:
    return torch.stack([-pairs[..., 1], pairs[..., 0]], -1)


def _plane_masks(mask: Tensor) -> Tensor:
    even, odd = _halves(mask)
    return torch.cat([even, _times_i(odd)], 1).flatten(0, 1)


@dataclass(frozen=True)
class Volumes:
    filter: Any

    def declines(self, x: Tensor, mask: Tensor) -> str | None:
        batch, groups, depth, *rest = x.shape
        return self.filter.declines(x.new_empty((), dtype=torch.float32).expand(batch, 2 * groups * depth, *rest), mask)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        with torch._C._DisableAutocast():
            there, back = _matrices(x.shape[2], x.device)
            return _volumes(back, self.filter.forward(_planes(there, x), _plane_masks(mask)), x)

    def backward(self, grad: Tensor, x: Tensor, mask: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
        with torch._C._DisableAutocast():
            there, back = _matrices(x.shape[2], x.device)
            x_grad, mask_grad = self.filter.backward(
                _planes(back.T, grad), _planes(there, x), _plane_masks(mask), needs
            )
            if needs[1]:
                even, odd = mask_grad.view(len(mask), 2, *mask.shape[1:]).unbind(1)
                mask_grad = _halves(even)[0] - _times_i(_halves(odd)[1])
            return _volumes(there.T, x_grad, x) if needs[0] else None, mask_grad
