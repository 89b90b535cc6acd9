"""Finding a model's blocks, and how each takes its input."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm.layers
import torch
from timm.models import MlpMixer, ResNet, VisionTransformer, convnext, resnet, swin_transformer, swin_transformer_v2
from torch import Tensor, nn
from torchvision import models as vision

from freqdg.errors import UserError, blamed_on

_BLOCKS = (
    *(resnet.BasicBlock, resnet.Bottleneck, convnext.ConvNeXtBlock),
    *(swin_transformer.SwinTransformerBlock, swin_transformer_v2.SwinTransformerV2Block),
    *(vision.resnet.BasicBlock, vision.resnet.Bottleneck, vision.convnext.CNBlock),
    *(vision.swin_transformer.SwinTransformerBlock, vision.vision_transformer.EncoderBlock),
)
_MOST_PREFIX = 8  # class and register tokens before the grid


@dataclass(frozen=True)
class Entry:
    """A block's input, which is its first tensor."""

    sizes: tuple[int, ...]  # without the batch and the channels
    channels: int
    channels_first: bool = False
    batch_second: bool = False
    prefix: int = 0

    @property
    def tokens(self) -> int:
        return math.prod(self.sizes) - self.prefix


def _known_blocks(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, ResNet):
        yield from (block for stage in range(1, 5) for block in module.get_submodule(f"layer{stage}").children())
    elif isinstance(module, (MlpMixer, VisionTransformer)):
        yield from module.blocks
    elif isinstance(module, _BLOCKS):
        yield module
    else:
        yield from (block for child in module.children() for block in _known_blocks(child))


def _examples(model: nn.Module) -> str:
    """The likeliest blocks: the numbered modules that have layers of their own."""
    names = [
        name for name, module in model.named_modules() if name.rpartition(".")[2].isdigit() and list(module.children())
    ]
    return f" Its modules include {', '.join(names[:3])}." if names else ""


def find_blocks(model: nn.Module, targets: str | Sequence[str] | None) -> dict[str, nn.Module]:
    """As in PEFT, a string is a regular expression for whole names, and a list holds names or their last parts."""
    modules = dict(model.named_modules())
    if targets is None:
        if not (known := set(_known_blocks(model))):
            raise UserError(
                "filters find their own places in a Mixer, gMLP, ResMLP, ViT, ResNet, ConvNeXt or Swin of timm or "
                f"torchvision, not a {type(model).__name__}; name its blocks with target_modules.{_examples(model)}"
            )
        return {name: module for name, module in modules.items() if module in known}
    patterns = {targets: targets} if isinstance(targets, str) else {t: rf"(.*\.)?{re.escape(t)}" for t in targets}
    with blamed_on(f"target_modules is {targets!r}"):
        matches = {given: [name for name in modules if re.fullmatch(rule, name)] for given, rule in patterns.items()}
    if not matches:
        raise UserError("target_modules is empty; leave it out, or name the blocks")
    if missed := [given for given, names in matches.items() if not names]:
        raise UserError(f"target_modules has {missed[0]!r}, which names no module.{_examples(model)}")
    found = {name: module for name, module in modules.items() if any(name in names for names in matches.values())}
    for name, module in found.items():
        if isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            raise UserError(f"target_modules names {name}, a {type(module).__name__}; name the modules inside it")
    return found


def first_tensor(arguments: Sequence[Any], options: Mapping[str, Any]) -> int | str:
    """Its position or keyword."""
    given: dict[Any, Any] = dict(enumerate(arguments)) | dict(options)
    return next(key for key, x in given.items() if isinstance(x, (Tensor, torch.fx.Proxy)))


def takes_channels_first(layers: Sequence[nn.Module]) -> bool:
    """By the first of a block's layers to run that has an opinion."""
    for layer in layers:
        if isinstance(
            layer, (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm, timm.layers.LayerNorm2d)
        ):
            return True
        if isinstance(layer, (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.MultiheadAttention)):
            return getattr(layer, "data_format", None) == "channels_first"
    return False


def _trial(model: nn.Module, blocks: Mapping[str, nn.Module], inputs: Any) -> dict[str, tuple[torch.Size, list[Any]]]:
    """Each block's input shape, and its layers in the order that they run. The model is left as it was."""
    seen: dict[str, tuple[torch.Size, list[Any]]] = {}

    def enter(name: str, layer: nn.Module, arguments: Any, options: Any) -> None:
        if layer is blocks[name]:
            key = first_tensor(arguments, options)
            seen.setdefault(name, ((arguments if isinstance(key, int) else options)[key].shape, []))
        if name in seen:
            seen[name][1].append(layer)

    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for name, block in blocks.items():
            for layer in block.modules():
                stack.enter_context(layer.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
        model.eval()
        model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)
    if idle := blocks.keys() - seen.keys():
        raise UserError(f"{min(idle)} does not run when the model does, so a filter there would do nothing")
    return seen


def _blank_image(model: nn.Module, size: int) -> Tensor:
    stem = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    if stem is None:
        raise UserError(f"this {type(model).__name__} does not start with a convolution; pass example_inputs for it")
    return stem.weight.new_zeros(1, stem.in_channels, size, size)


def _beyond_grid(tokens: int, example: Tensor) -> int:
    """The fewest leading tokens that leave a grid of an image's shape."""
    for prefix in range(min(_MOST_PREFIX + 1, tokens) if example.ndim == 4 else 0):
        rows = round(math.sqrt((tokens - prefix) * example.shape[2] / example.shape[3]))
        if rows * round(rows * example.shape[3] / example.shape[2]) == tokens - prefix:
            return prefix
    return 0


def find_entries(
    model: nn.Module,
    blocks: Mapping[str, nn.Module],
    image_size: int,
    inputs: Any = None,
    channels_first: bool | None = None,
    prefix: int | None = None,
) -> dict[str, Entry]:
    """The last two are worked out where they are None."""
    for whole in model.modules():  # these know their own size
        if (
            isinstance(whole, (MlpMixer, VisionTransformer))
            and inputs is None
            and {*blocks.values()} <= {*whole.blocks}
        ):
            patches, own = (
                whole.stem if isinstance(whole, MlpMixer) else whole.patch_embed,
                getattr(whole, "num_prefix_tokens", 0),
            )
            return dict.fromkeys(
                blocks, Entry((patches.num_patches + own,), whole.embed_dim, prefix=own if prefix is None else prefix)
            )
    inputs = _blank_image(model, getattr(model, "image_size", image_size)) if inputs is None else inputs
    inputs = (inputs,) if isinstance(inputs, Tensor) else inputs
    first = next(x for x in (inputs.values() if isinstance(inputs, Mapping) else inputs) if isinstance(x, Tensor))
    with blamed_on(f"the model does not run on {list(first.shape)}; give its image_size, or example_inputs"):
        seen = _trial(model, blocks, inputs)
    entries = {}
    for name, (shape, layers) in seen.items():
        if len(shape) < 3:
            raise UserError(f"{name} takes {list(shape)}; a filter needs a batch, positions and channels")
        leads = takes_channels_first(layers) if channels_first is None else channels_first
        attention = [m for m in blocks[name].modules() if isinstance(m, nn.MultiheadAttention)]
        second = len(shape) == 3 and any(not m.batch_first for m in attention)
        sizes = shape[:1] if second else shape[2:] if leads else shape[1:-1]
        own = getattr(model, "num_prefix_tokens", _beyond_grid(sizes[0], first)) if len(sizes) == 1 else 0
        entries[name] = Entry(tuple(sizes), shape[1 if leads else -1], leads, second, own if prefix is None else prefix)
        if not 0 <= entries[name].prefix < math.prod(sizes):
            raise UserError(f"prefix is {prefix}; it must be fewer than the {math.prod(sizes)} tokens at {name}")
    return entries
