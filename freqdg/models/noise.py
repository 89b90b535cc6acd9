"""Putting ALOFT's noise inside each block of a backbone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from freqdg.models.blocks import find_blocks, takes_channels_first
from freqdg.models.gfnet import GlobalFilterNet
from freqdg.nn import AmplitudeNoise

_FIRST_NORMS = ("norm1", "bn1", "ln_1", "norm")


@dataclass(frozen=True)
class _NoisyOutput:
    """A norm's hook. Tokens are a square grid after the first `prefix`."""

    noise: AmplitudeNoise
    prefix: int

    def __call__(self, norm: nn.Module, _: Any, x: Tensor) -> Tensor | None:
        if not self.noise.training:
            return None
        if x.ndim == 4:
            return self.noise(x)
        side = math.isqrt(x.shape[1] - self.prefix)
        noisy = self.noise(x[:, self.prefix :].unflatten(1, (side, side))).flatten(1, 2)
        return torch.cat([x[:, : self.prefix], noisy], 1) if self.prefix else noisy


def add_amplitude_noise(model: nn.Module, strength: float) -> None:
    """After each block's first norm: inside the branch, and in GFNet just before the filter, as in ALOFT."""
    blocks = model.named_blocks() if isinstance(model, GlobalFilterNet) else find_blocks(model, None)
    for block in blocks.values():
        norm = next(getattr(block, name) for name in _FIRST_NORMS if hasattr(block, name))
        noise = AmplitudeNoise(strength, dim=(2, 3) if takes_channels_first([norm]) else (1, 2))
        block.add_module("amplitude_noise", noise.train(block.training))
        norm.register_forward_hook(_NoisyOutput(noise, getattr(model, "num_prefix_tokens", 0)))
