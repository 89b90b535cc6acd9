from typing import Any

import torch
from torch import Tensor

from freqdg.kernels.definitions import clip_range
from freqdg.ops.cuda.launch import SOME, refusal, run
from freqdg.ops.native.engine import DTYPE_CODES


def declines(images: Tensor, *_: Any) -> str | None:
    return refusal("augment", images.device, 0, *images.shape, 0, *[SOME] * 8)


def _call(images: Tensor, radius: int, *tensors: Tensor | None) -> Tensor:
    ends, out = torch.cat(clip_range(images), 1).float(), torch.empty_like(images)
    run("augment", (DTYPE_CODES[images.dtype], *images.shape, radius), (images, *tensors, ends, out))
    return out


def amplitude_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor, radius: int) -> Tensor:
    return _call(images, radius, others, partners, weight, None, None)


def frequency_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Tensor:
    return _call(images, radius, None, None, None, factor, shift)
