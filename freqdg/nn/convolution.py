"""Putting a backbone's 3 x 3 convolutions on the CPU's kernel."""

import torch
from torch import Tensor, nn

from freqdg.ops import dispatch
from freqdg.ops.convolution import convolution
from freqdg.ops.native import convolution as native

_USUAL = {"kernel_size": (3, 3), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}


class TiledConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        in_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if input.is_cpu and input.ndim == 4 and in_float32 and dispatch.requested() in ("auto", "native"):
            maps, weight = input.movedim(1, 3), self.weight.movedim(1, 3)
            if not native.is_slow(maps, weight):
                out = convolution(maps, weight)
                return (out if self.bias is None else out + self.bias).movedim(3, 1)
        return super().forward(input)


def tile_convolutions(model: nn.Module) -> None:
    """In place. Changing a layer's class, as `parametrize` does, keeps its weights' names and its hooks."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and all(getattr(layer, key) == value for key, value in _USUAL.items()):
            fits = layer.in_channels % native.CHANNEL_STEP == layer.out_channels % native.CHANNEL_STEP == 0
            if fits and layer.padding_mode == "zeros" and layer.weight.is_cpu:
                layer.__class__ = TiledConv2d
