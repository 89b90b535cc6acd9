"""Loading a weights file: every tensor of the backbone, or an error that says which do not fit."""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import timm.models
import torch
from torch import Tensor, nn

from freqdg.errors import UserError
from freqdg.models.ffdi import FFDI
from freqdg.models.gfnet import GlobalFilterNet
from freqdg.nn.resample import resample_tokens
from freqdg.tensor_files import read_checked

State = dict[str, Tensor]
_HEADS = ("fc", "head", "head_dist", "classifier")


def _read(path: Path, averaged: bool) -> State:
    if path.suffix == ".safetensors":
        return read_checked(path)[0]
    with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts save their flags
        state = timm.models.load_state_dict(str(path), use_ema=averaged, weights_only=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _prefix(path: Path, names: Collection[str], wanted: Collection[str]) -> str:
    """What the file puts before the backbone's own names, such as `backbone.` or `module.encoder.`."""
    starts = ((name, i) for name in names for i in range(len(name)) if i == 0 or name[i - 1] == ".")
    counts = Counter(name[:i] for name, i in starts if name[i:] in wanted)
    most = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == most]
    if 2 * most < len(wanted) and counts[""]:  # another size of the network, whose blocks have layers of such names
        return ""
    if len(best) > 1 and 2 * most >= len(wanted):
        raise UserError(f"{path} holds several such networks, under {_some(best)}; save the one that you want")
    return best[0] if len(best) == 1 else ""


def _is_added(name: str) -> bool:
    """FAMLP's parts, which start as the identity if a file has none."""
    return ".fourier_filter." in name or ".enhancement." in name


def _adapted(state: State, backbone: Any, own: State) -> State:
    """Under the backbone's names, and resampled to its image size."""
    if isinstance(backbone, GlobalFilterNet):
        return backbone.adapted(state)
    if convert := getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None):  # timm's convention
        state = convert(state, backbone)
    masks = [name for name in state if name.endswith(".fourier_filter.weight") and name in own]
    return state | {name: resample_tokens(state[name], len(own[name])) for name in masks}


def _fitting(state: State, module: nn.Module, prefix: str) -> State:
    """The module's tensors if the file has them all in its shapes, and otherwise none: it is another task's."""
    own = module.state_dict(prefix=prefix)
    fits = all(name in state and state[name].shape == value.shape for name, value in own.items())
    return {name: state[name] for name in own} if fits else {}


def named_heads(model: Any) -> dict[str, nn.Module]:
    """By the prefix of their tensors' names. A distilled ViT has two."""
    heads = model.get_classifier() if hasattr(model, "get_classifier") else ()
    heads = heads if isinstance(heads, tuple) else (heads,)
    return {f"{name}.": module for name, module in model.named_modules() if module in heads}


def _load_backbone(backbone: Any, state: State, path: Path, new_head: bool) -> None:
    own, heads = backbone.state_dict(), named_heads(backbone)
    state = _adapted(state, backbone, own)
    body = [name for name in own if not name.startswith(tuple(heads))]
    parts = {name.partition(".")[0] for name in body} - set(_HEADS)
    unused = [name for name in state if name not in own and not name.startswith(tuple(heads))]
    faults = {
        f"it lacks {{}}, of the backbone's {len(body)} tensors": [
            name for name in body if not (name in state or _is_added(name) or name.endswith("num_batches_tracked"))
        ],
        "it has other shapes for {}": [
            f"{name} ({list(state[name].shape)}, not {list(own[name].shape)})"
            for name in body
            if name in state and state[name].shape != own[name].shape
        ],
        "the backbone has no place for {}": [n for n in unused if n.partition(".")[0] in parts and not _is_added(n)],
    }
    if found := [text.format(_some(names)) for text, names in faults.items() if names]:
        raise UserError(f"{path} does not fit this backbone: {'; '.join(found)}")
    if left_out := [name for name in unused if name.partition(".")[0] not in _HEADS]:
        warnings.warn(f"this model has no place for {_some(left_out)} of {path}", stacklevel=2)
    loaded = {name: state[name] for name in body if name in state}
    for prefix, head in () if new_head else heads.items():
        loaded |= _fitting(state, head, prefix)
    backbone.load_state_dict(own | loaded)


def load_weights(model: nn.Module, path: Path, new_head: bool = False) -> None:
    """FFDI's own layers load too, and the head unless it is to be new, where the file has them in the same shapes."""
    backbone: Any = model.extractor if isinstance(model, FFDI) else model
    if path.suffix == ".npz":  # the original ViT checkpoints, which raise on a missing array
        backbone.load_pretrained(str(path))
        return
    state = _read(path, averaged=not isinstance(backbone, GlobalFilterNet))
    prefix = _prefix(path, state, {name for name in backbone.state_dict() if not _is_added(name)})
    inside = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
    _load_backbone(backbone, inside, path, new_head)
    if isinstance(model, FFDI) and prefix.endswith("extractor."):
        outer = prefix.removesuffix("extractor.")
        for name, part in model.named_modules():
            if (name == "classifier" and not new_head) or name in (
                f"disentanglers.{band}" for band in model.disentanglers
            ):
                start = f"{outer}{name}."
                part.load_state_dict({n.removeprefix(start): x for n, x in _fitting(state, part, start).items()}, False)
