"""Images as people have them, to a floating-point batch and back."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from freqdg.ops.checks import REAL, check_tensor

_COLOURS = {"L": 1, "RGB": 3, "LA": 1, "RGBA": 3}  # of PIL's modes. Any further channel is alpha


def _is_pil(x: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(x, sys.modules["PIL.Image"].Image)


def is_annotation(x: Any) -> bool:
    """One of torchvision's masks, boxes or key points, or a container with one."""
    if isinstance(x, (dict, tuple, list)):
        return any(map(is_annotation, x.values() if isinstance(x, dict) else x))
    return isinstance(x, Tensor) and type(x).__name__ in ("Mask", "BoundingBoxes", "KeyPoints")


def is_image(x: Any) -> bool:
    """Or a batch of them, as against a label."""
    if isinstance(x, (tuple, list)):
        return bool(x) and all(map(_is_pil, x))
    if isinstance(x, Tensor):
        return x.ndim >= 3 and (x.is_floating_point() or x.dtype == torch.uint8) and not is_annotation(x)
    return _is_pil(x)


def _to_bytes(batch: Tensor) -> Tensor:
    return batch.mul_(255).round_().to(torch.uint8)


def _from_pil(pictures: list[Any], name: str, moves: bool) -> tuple[Tensor, Callable[[Tensor], list[Any]]]:
    mode, modes = pictures[0].mode, [mode for mode in _COLOURS if not (moves and mode.endswith("A"))]
    if mode not in modes:
        raise ValueError(f"{name} has mode {mode}; it must be {', '.join(modes)}, so convert it first")
    if len(kinds := {(picture.mode, picture.size) for picture in pictures}) > 1:
        raise ValueError(f"{name} has {sorted(kinds)}; a batch must have one mode and size")
    pixels = torch.from_numpy(np.stack([np.atleast_3d(picture) for picture in pictures]))
    colours = pixels[..., : _COLOURS[mode]].permute(0, 3, 1, 2)

    def restore(batch: Tensor) -> list[Any]:
        colours.copy_(_to_bytes(batch))
        return [sys.modules["PIL.Image"].fromarray(x.squeeze(2).numpy()) for x in pixels]

    return colours.contiguous() / 255, restore


def as_batch(images: Any, name: str = "images", moves: bool = False) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """`[B, C, H, W]`, and what turns a result into the same kind as `images`, overwriting it."""
    if _is_pil(images):
        batch, restore = _from_pil([images], name, moves)
        return batch, lambda result: restore(result)[0]
    if isinstance(images, (tuple, list)) and is_image(images):
        batch, restore = _from_pil(list(images), name, moves)
        return batch, lambda result: type(images)(restore(result))
    if not isinstance(images, Tensor):
        raise TypeError(f"{name} must be a tensor, a PIL image or a list of those images, not {type(images).__name__}")
    check_tensor(name, images, (*REAL, torch.uint8))
    if images.ndim not in (3, 4) or images.numel() == 0:
        raise ValueError(f"{name} has shape {list(images.shape)}; it must be [B, C, H, W] or [C, H, W], and not empty")
    batch, in_bytes = images.reshape(-1, *images.shape[-3:]), images.dtype == torch.uint8

    def restored(result: Tensor) -> Tensor:
        result = (_to_bytes(result) if in_bytes else result).view(images.shape)
        return result.as_subclass(type(images)) if type(images).__name__ == "Image" else result  # torchvision's

    return batch.float().div_(255) if in_bytes else batch, restored


class Transform(nn.Module):
    """Takes images, `(images, labels)`, or the two as arguments, and returns the same kind."""

    moves = False  # whether pixels change places, so that a mask or a box would no longer fit

    def apply_to(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Any, *labels: Any) -> Any:
        if isinstance(images, (tuple, list)) and len(images) > 1 and not (labels or is_image(images)):
            parts = self._with_labels(*images)
            return type(images)(*parts) if hasattr(images, "_fields") else type(images)(parts)
        return self._with_labels(images, *labels) if labels else self._with_labels(images)[0]

    def _with_labels(self, images: Any, *labels: Any) -> tuple[Any, ...]:
        if self.moves and (is_annotation(labels) or any(is_image(x) or getattr(x, "ndim", 0) > 2 for x in labels)):
            raise TypeError(f"{type(self).__name__} crops and flips the images alone, so it takes no masks or boxes")
        batch, restore = as_batch(images, moves=self.moves)
        return restore(self.apply_to(batch)), *labels
