"""PyTorch's own convolution, with the channels last."""

from collections.abc import Sequence

import torch
from torch import Tensor


def forward(x: Tensor, weight: Tensor) -> Tensor:
    return torch.conv2d(x.movedim(3, 1), weight.movedim(3, 1), padding=1).movedim(1, 3)


def backward(grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    ones, maps = [1, 1], (each.movedim(3, 1) for each in (grad, x, weight))
    grads = torch.ops.aten.convolution_backward(*maps, None, ones, ones, ones, False, [0, 0], 1, [*needs, False])
    return tuple(each.movedim(1, 3) if need else None for each, need in zip(grads, needs, strict=False))
