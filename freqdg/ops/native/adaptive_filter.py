from typing import Any

from torch import Tensor

from freqdg.kernels.layer import Layer
from freqdg.ops.native import low_rank_project, spectral_filter, thin_products

_layer = Layer(spectral_filter, low_rank_project, thin_products)
forward, backward = _layer.forward, _layer.backward


def is_slow(x: Tensor, down: Tensor, *_: Any) -> bool:
    return down.shape[1] > low_rank_project.LARGEST_QUICK_SIDE
