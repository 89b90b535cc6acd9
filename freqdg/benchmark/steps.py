"""Whole training steps: augmentation, forward, backward, optimiser and teacher, on images already decoded."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

import freqdg
from freqdg.benchmark.measure import percentiles
from freqdg.benchmark.peers import OURS, svd_projection
from freqdg.data.store import Batch
from freqdg.models.ffdi import PooledClassifier
from freqdg.models.registry import belongs_to
from freqdg.nn import AdaptiveFourierFilter
from freqdg.ops.clock import Call
from freqdg.ops.record import OPS
from freqdg.training.assembly import build_method
from freqdg.training.device import fastest_precision
from freqdg.training.methods.base import Task
from freqdg.training.settings import load_config
from freqdg.training.stepper import Stepper
from freqdg.training.world import World

_CLASSES = 7


def _literal_filter(layer: Any, x: Tensor, prefix: int = 0) -> Tensor:
    if prefix:
        head, tokens = x.split([prefix, x.shape[1] - prefix], 1)
        return torch.cat([head, _literal_filter(layer, tokens)], 1)
    total = spectrum = torch.fft.rfft2(x.float(), norm="ortho")
    if layer.weight is not None:
        total = spectrum * torch.view_as_complex(layer.weight)
    if layer.enhancement is not None:
        down, up = (weight.to(spectrum.dtype) for weight in (layer.enhancement.down, layer.enhancement.up))
        total = total + svd_projection(spectrum @ down, layer.enhancement.rank) @ up
    return torch.fft.irfft2(total, x.shape[-2:], norm="ortho").to(x.dtype)


def with_literal_filters(model: nn.Module) -> None:
    """FAMLP's layer as the paper writes it, on torch.fft and torch.linalg.svd."""
    for layer in model.modules():
        if isinstance(layer, AdaptiveFourierFilter):
            layer.forward = MethodType(_literal_filter, layer)  # type: ignore[method-assign]


class _AveragePooledHead(PooledClassifier):
    def forward(self, *features: Tensor) -> Tensor:
        return super().forward(torch.cat(features, 1))


def with_average_pooled_head(model: Any) -> None:
    model.classifier = _AveragePooledHead(2 * model.channels, _CLASSES)


def with_plain_head(model: Any) -> None:
    """The bilinear classifier as one would write it, with the whole feature stored."""
    head, plain = model.classifier, OPS["bilinear_classify"].plain
    head.forward = lambda a, b: head.scale * plain(a, b, head.weight) + head.bias


def _step(stepper: Stepper, images: Tensor, labels: Tensor) -> None:
    with freqdg.backend(stepper.config.backend):
        stepper.step(1, Batch(images, labels, labels % 3))


def _variants(config: Any) -> dict[str, tuple[dict[str, Any], Callable[[Any], None] | None]]:
    """Each contender's settings, and its change to the model."""
    layers, own_filters = config.architecture(), belongs_to(config.backbone, "gfnet")
    variants: dict[str, Any] = {OURS: ({}, None), "reference": ({"backend": "reference"}, None)}
    if (layers.get("lff") or layers.get("lre")) and not own_filters:
        variants["torch.fft and torch.linalg.svd"] = {"backend": "reference"}, with_literal_filters
        if config.teacher:
            variants["plain backbone with teacher"] = {"lff": False, "lre": False}, None
    if len(layers.get("bands", ())) == 2:
        variants["head in plain PyTorch"] = {}, with_plain_head
        variants["average-pooled head"] = {}, with_average_pooled_head
    return variants | {"plain backbone": ({"method": "erm"}, None)}


def measure_step(
    label: str, recipe: str, batch: int, settings: dict[str, Any], device: torch.device, budget: float | None = None
) -> dict[str, Any]:
    first = load_config(recipe, settings)
    precision = fastest_precision(device) if first.precision == "auto" else first.precision
    whole = {"precision": precision, "head_first": 0, "small_first": 0}
    calls: dict[str, Call] = {}
    for name, (variant, change) in _variants(first).items():
        config = load_config(recipe, settings | whole | variant, [first.method])
        method = build_method(config, Task(tuple("abcdefg"), tuple("xyz"), 10**6), with_weights=False)
        if change:
            for model in (method.model, *filter(None, [getattr(method, "teacher", None)])):
                change(model)
        stepper = Stepper(method, World(device))
        images = torch.rand(batch, 3, config.image_size, config.image_size, device=device)
        labels = torch.randint(_CLASSES, (batch,), device=device)
        calls[name] = partial(_step, stepper, images, labels)
    budget = budget or (6 if device.type == "cuda" else 40)
    return {"case": label, "batch": batch, "dtype": precision, "both": {"ms": percentiles(calls, device, budget)}}
