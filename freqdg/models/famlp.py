"""Putting an adaptive Fourier filter before each block of a backbone."""

from typing import Any

import torch
from timm.models import MlpMixer, ResNet, VisionTransformer
from torch import Tensor, nn

from freqdg.errors import UserError
from freqdg.nn import AdaptiveFourierFilter


class _FilterInput:
    """A block's pre-hook. A hook, unlike a wrapper, leaves the names of the backbone's weights as they are."""

    def __init__(self, bypass: int) -> None:
        self.bypass = bypass  # class and register tokens

    def __call__(self, block: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = arguments[0]
        if x.ndim == 4:  # a feature map's positions are its tokens
            x = block.fourier_filter(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])
        else:
            x = block.fourier_filter(x, self.bypass)
        return (x, *arguments[1:])


def _stage_inputs(model: Any, blocks: list[nn.Module], image_size: int) -> list[tuple[int, int]]:
    """(tokens, channels) at each block, from a trial on the meta device."""
    sizes: list[tuple[int, int]] = []
    hooks = [
        b.register_forward_pre_hook(lambda _, x: sizes.append((x[0][0, 0].numel(), x[0].shape[1]))) for b in blocks
    ]
    state = {name: value.to("meta") for name, value in model.state_dict().items()}
    stem = next(model.parameters())
    try:
        trial = torch.empty(2, stem.shape[1], image_size, image_size, device="meta", dtype=stem.dtype)
        torch.func.functional_call(model, state, trial)
    finally:
        for hook in hooks:
            hook.remove()
    return sizes


def add_fourier_filters(
    model: nn.Module, image_size: int = 224, width: int = 32, rank: int = 8, lff: bool = True, lre: bool = True
) -> nn.Module:
    """Adds an `AdaptiveFourierFilter` before each block of a timm Mixer, gMLP, ResMLP, ViT or ResNet, in place.

    The model's output is unchanged until the filters train. Class tokens bypass them. `image_size` matters only
    for a ResNet; the others know their own. Returns `model`.
    """
    if isinstance(model, ResNet):
        blocks = [block for stage in range(1, 5) for block in model.get_submodule(f"layer{stage}").children()]
        sizes = _stage_inputs(model, blocks, image_size)
    elif isinstance(model, (MlpMixer, VisionTransformer)):
        blocks = list(model.blocks)
        patches = model.stem if isinstance(model, MlpMixer) else model.patch_embed
        sizes = [(patches.num_patches, model.embed_dim)] * len(blocks)
    else:
        raise UserError(f"filters go into a timm Mixer, gMLP, ResMLP, ViT or ResNet, not a {type(model).__name__}")
    if any(hasattr(block, "fourier_filter") for block in blocks):
        raise UserError("this model has Fourier filters already")
    for block, (tokens, channels) in zip(blocks, sizes, strict=True):
        like = next(block.parameters())
        layer = AdaptiveFourierFilter(tokens, channels, width, rank, lff, lre, like.device, like.dtype)
        block.add_module("fourier_filter", layer.train(block.training))
        block.register_forward_pre_hook(_FilterInput(getattr(model, "num_prefix_tokens", 0)))
    return model
