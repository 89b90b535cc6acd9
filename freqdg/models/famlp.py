"""Putting an adaptive Fourier filter before each block of a backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from freqdg.errors import UserError
from freqdg.models.blocks import Entry, find_blocks, find_entries, first_tensor
from freqdg.nn import AdaptiveFourierFilter


@dataclass(frozen=True)
class _FilterInput:
    """A block's pre-hook. A hook, unlike a wrapper, leaves the names of the backbone's weights as they are."""

    entry: Entry

    def filtered(self, layer: nn.Module, x: Tensor) -> Tensor:
        """A feature map's positions are its tokens."""
        entry, axes = self.entry, len(self.entry.sizes)
        if entry.batch_second:
            return layer(x.transpose(0, 1), entry.prefix).transpose(0, 1)
        if entry.channels_first:
            return layer(x.flatten(2).transpose(1, 2), entry.prefix).transpose(1, 2).view_as(x)
        return layer(x, entry.prefix) if axes == 1 else layer(x.flatten(1, axes), entry.prefix).view_as(x)

    def __call__(self, block: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        if isinstance(key := first_tensor(arguments, options), str):
            return arguments, options | {key: self.filtered(block.fourier_filter, options[key])}
        return (*arguments[:key], self.filtered(block.fourier_filter, arguments[key]), *arguments[key + 1 :]), options


def add_fourier_filters(
    model: nn.Module,
    image_size: int = 224,
    width: int = 32,
    rank: int = 8,
    lff: bool = True,
    lre: bool = True,
    *,
    target_modules: str | Sequence[str] | None = None,
    example_inputs: Any = None,
    channels_first: bool | None = None,
    prefix: int | None = None,
) -> nn.Module:
    """Adds an `AdaptiveFourierFilter` before each block, in place, and returns `model`.

    The output is unchanged until the filters train. Their masks join the model's `no_weight_decay()`.

    Args:
        image_size: for a model that does not know its own. A blank image goes through it once, to find the sizes.
        target_modules: the blocks of a model that is not a Mixer, gMLP, ResMLP, ViT, ResNet, ConvNeXt or Swin of timm
            or torchvision. A regular expression for their whole names, or a list of names or of their last parts.
        example_inputs: in place of that image: a tensor, a tuple of arguments, or a mapping of keywords.
        channels_first: whether the blocks take `[B, C, ...]`. By default, each one's first layer tells.
        prefix: how many leading tokens bypass the filter. By default, an image model's class and register tokens.
    """
    blocks = find_blocks(model, target_modules)
    if any(hasattr(block, "fourier_filter") for block in blocks.values()):
        raise UserError("this model has Fourier filters already")
    for name, block in blocks.items():
        if any(getattr(layer, "is_causal", False) is True for layer in block.modules()):
            raise UserError(f"{name} is causal, and a filter would let each token see those after it")
    entries = find_entries(model, blocks, image_size, example_inputs, channels_first, prefix)
    for name, block in blocks.items():
        like, entry = (
            next(p for p in (*block.parameters(), *model.parameters()) if p.is_floating_point()),
            entries[name],
        )
        layer = AdaptiveFourierFilter(entry.tokens, entry.channels, width, rank, lff, lre, like.device, like.dtype)
        block.add_module("fourier_filter", layer.train(block.training))
        block.register_forward_pre_hook(_FilterInput(entry), with_kwargs=True)
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder):  # in inference it would hand its layers nested tensors
            encoder.use_nested_tensor = False
    masks = [f"{name}.fourier_filter.weight".lstrip(".") for name in blocks if lff]
    vars(model)["no_weight_decay"] = partial(set, [*getattr(model, "no_weight_decay", tuple)(), *masks])
    return model
