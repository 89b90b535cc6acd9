from typing import Any

from torch import Tensor

from freqdg.kernels.layer import Layer
from freqdg.ops.native import low_rank_project, spectral_filter, thin_products

_ON_CPU = Layer(spectral_filter, low_rank_project, thin_products)


def _layer(x: Tensor) -> Layer:
    if x.is_cpu:
        return _ON_CPU
    from freqdg.kernels import spectral_filter, thin_products

    return Layer(spectral_filter, low_rank_project, thin_products)


def declines(x: Tensor, *rest: Any) -> str | None:
    return None if x.is_cpu else _layer(x).declines(x, *rest)


def is_slow(x: Tensor, down: Tensor, *_: Any) -> bool:
    return down.shape[1] > low_rank_project.LARGEST_QUICK_SIDE


def forward(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _layer(x).forward(x, *rest)


def backward(grad: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    return _layer(grad).backward(grad, *rest)
