from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops.native import engine

_TILES = (4, 7)
_LEAST_SAVING = 2  # in products, to pay for the transforms


def _products(x: Tensor, tile: int) -> int:
    """For one image and one pair of channels."""
    return -(-x.shape[1] // tile) * -(-x.shape[2] // tile) * (tile + 2) ** 2


def declines(x: Tensor, weight: Tensor) -> str | None:
    counts = x.shape[3], weight.shape[0]
    return f"it needs channels and filters in multiples of 16, not {counts}" if any(n % 16 for n in counts) else None


def is_slow(x: Tensor, weight: Tensor) -> bool:
    return _LEAST_SAVING * min(_products(x, tile) for tile in _TILES) > 9 * x.shape[1] * x.shape[2]


def _call(x: Tensor, grad: Tensor | None, weight: Tensor, *results: Tensor | None) -> None:
    sizes = (*x.shape, len(weight), min(_TILES, key=lambda tile: _products(x, tile)))
    engine.current().convolution(torch.get_num_threads(), *sizes, *engine.addresses(x, grad, weight, *results))


def forward(x: Tensor, weight: Tensor) -> Tensor:
    _call(x, None, weight, out := x.new_empty(*x.shape[:3], len(weight)), None)
    return out


def backward(grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    grads = [torch.empty_like(each) if need else None for each, need in zip((x, weight), needs, strict=True)]
    _call(x, grad, weight, *grads)
    return grads
