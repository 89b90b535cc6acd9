import torch
from torch import Tensor

from freqdg.ops.native import engine


def _call(images: Tensor, radius: int, *tensors: Tensor | None) -> Tensor:
    out, dtype = torch.empty_like(images), engine.DTYPE_CODES[images.dtype]
    addresses = engine.addresses(images, *tensors, out)
    engine.current().augment(torch.get_num_threads(), dtype, *images.shape, radius, *addresses)
    return out


def amplitude_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor, radius: int) -> Tensor:
    return _call(images, radius, others, partners, weight, None, None)


def frequency_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Tensor:
    return _call(images, radius, None, None, None, factor, shift)
