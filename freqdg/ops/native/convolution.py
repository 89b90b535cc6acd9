from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops.native import engine

CHANNEL_STEP = 16  # the widest vector
# What it takes to pay for the transforms: a saving in products, and pairs of channels. For those of the weights, tiles.
# For the call, products in the direct sum.
_LEAST_SAVING, _LEAST_PAIRS, _LEAST_TILES, _LEAST_WORK = 2, 512, 4, 10**7


def _tiling(x: Tensor) -> tuple[int, int]:
    """The side that needs fewer products, and its tiles in one image."""
    small, large = ((side, -(-x.shape[1] // side) * -(-x.shape[2] // side)) for side in (4, 7))
    return small if _products(*small) <= _products(*large) else large


def _products(side: int, tiles: int) -> int:
    return tiles * (side + 2) ** 2


def declines(x: Tensor, weight: Tensor) -> str | None:
    counts = x.shape[3], weight.shape[0]
    fits = all(count % CHANNEL_STEP == 0 for count in counts)
    return None if fits else f"it needs channels and filters in multiples of {CHANNEL_STEP}, not {counts}"


def is_slow(x: Tensor, weight: Tensor) -> bool:
    (batch, height, width, channels), (side, tiles) = x.shape, _tiling(x)
    direct, pairs = 9 * height * width, channels * weight.shape[0]
    is_small = pairs < _LEAST_PAIRS or batch * tiles < _LEAST_TILES or batch * pairs * direct < _LEAST_WORK
    return is_small or _LEAST_SAVING * _products(side, tiles) > direct


def _call(x: Tensor, grad: Tensor | None, weight: Tensor, *results: Tensor | None) -> None:
    sizes = (*x.shape, len(weight), _tiling(x)[0])
    engine.current().convolution(torch.get_num_threads(), *sizes, *engine.addresses(x, grad, weight, *results))


def forward(x: Tensor, weight: Tensor) -> Tensor:
    _call(x, None, weight, out := x.new_empty(*x.shape[:3], len(weight)), None)
    return out


def backward(grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
    grads = [torch.empty_like(each) if need else None for each, need in zip((x, weight), needs, strict=True)]
    _call(x, grad, weight, *grads)
    return grads
