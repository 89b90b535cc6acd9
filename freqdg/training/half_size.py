"""Steps on images of half the size, which cost a quarter, for a model that is scored and stored at the full size."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Format
from timm.models import VisionTransformer

from freqdg.data.store import Batch
from freqdg.errors import UserError, blamed_on
from freqdg.nn import AdaptiveFourierFilter, SpectralFilter
from freqdg.nn.resample import resample_tokens
from freqdg.training.config import Config
from freqdg.training.methods.base import Method


def small_steps(config: Config, steps: int) -> tuple[int, int]:
    """How many there are, and their images' size."""
    return round(config.small_first * steps), config.image_size // 2


class HalfSize:
    def __init__(self, method: Method, size: int) -> None:
        self.size, self.tokens = size, dict[Any, int]()
        refusal = f"small_first cannot act on {method.config.backbone}, which takes no {size}-pixel images"
        for module in method.modules():
            if isinstance(module, SpectralFilter):
                raise UserError(f"small_first cannot act on {method.config.backbone}, which has a SpectralFilter")
            if isinstance(module, VisionTransformer):  # as if built with `dynamic_img_size`
                module.dynamic_img_size, patches = True, module.patch_embed  # type: ignore[misc]
                patches.strict_img_size, patches.flatten, patches.output_fmt = False, False, Format.NHWC
        with ExitStack() as stack, torch.no_grad(), blamed_on(refusal):
            for layer in method.model.modules():
                if isinstance(layer, AdaptiveFourierFilter) and layer.weight is not None:
                    stack.enter_context(layer.register_forward_pre_hook(self._count, with_kwargs=True))
            method.model.eval()(method.mean.new_zeros(1, 3, size, size))

    def _count(self, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        given = dict(zip(("x", "prefix"), arguments, strict=False)) | options
        self.tokens[layer] = given["x"].shape[-2] - given.get("prefix", 0)

    def shrunk(self, batch: Batch) -> Batch:
        return batch._replace(images=F.interpolate(batch.images, self.size, mode="bilinear", antialias=True))

    def confine_masks(self) -> None:
        """After a step, which gave each tap of a filter and its aliases on the small grid the same gradient.

        Their sum goes to the nearest, so that the full grid gets the convolution that was trained.
        """
        for layer, tokens in self.tokens.items():
            if layer.weight.requires_grad:
                layer.weight.copy_(resample_tokens(resample_tokens(layer.weight, tokens), layer.tokens))
