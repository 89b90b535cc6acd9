"""Whole training steps: augmentation, forward, backward, optimiser and teacher, on images already decoded."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

import freqdg
from bench.measure import percentiles
from bench.peers import OURS, svd_projection
from freqdg.data.store import Batch
from freqdg.models.ffdi import PooledClassifier
from freqdg.nn import AdaptiveFourierFilter
from freqdg.ops.clock import Call
from freqdg.training.assembly import build_method
from freqdg.training.device import fastest_precision
from freqdg.training.methods.base import Task
from freqdg.training.settings import load_config
from freqdg.training.stepper import Stepper
from freqdg.training.world import World

_CLASSES = 7


def step_cases(device: torch.device) -> dict[str, tuple[str, int, dict[str, Any]]]:
    """label -> (recipe, batch, settings)"""
    if device.type == "cuda":
        return {"FAMLP-B, 224 px": ("famlp-pacs", 16, {}), "FFDI, ResNet-50, 224 px": ("ffdi-pacs-resnet50", 96, {})}
    return {
        "FAMLP, DeiT-Tiny, 224 px": ("famlp-pacs-reduced", 16, {"image_size": 224}),
        "FFDI, ResNet-18, 112 px": ("ffdi-pacs-reduced", 48, {}),
    }


def _literal_filter(layer: Any, x: Tensor, prefix: int = 0) -> Tensor:
    if prefix:
        head, tokens = x.split([prefix, x.shape[1] - prefix], 1)
        return torch.cat([head, _literal_filter(layer, tokens)], 1)
    spectrum = torch.fft.rfft2(x.float(), norm="ortho")
    down, up = (weight.to(spectrum.dtype) for weight in (layer.enhancement.down, layer.enhancement.up))
    enhanced = svd_projection(spectrum @ down, layer.enhancement.rank) @ up
    return torch.fft.irfft2(spectrum * torch.view_as_complex(layer.weight) + enhanced, x.shape[-2:], norm="ortho").to(
        x.dtype
    )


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


def _step(stepper: Stepper, images: Tensor, labels: Tensor) -> None:
    with freqdg.backend(stepper.config.backend):
        stepper.step(1, Batch(images, labels, torch.zeros_like(labels)))


def measure_step(label: str, device: torch.device) -> dict[str, Any]:
    recipe, batch, settings = step_cases(device)[label]
    precision = fastest_precision(device)
    variants: dict[str, tuple[dict[str, Any], Callable[[Any], None] | None]] = {
        OURS: ({}, None),
        "reference": ({"backend": "reference"}, None),
    }
    if recipe.startswith("famlp"):
        variants["torch.fft and torch.linalg.svd"] = {"backend": "reference"}, with_literal_filters
        variants["plain backbone with teacher"] = {"lff": False, "lre": False}, None
    else:
        variants["average-pooled head"] = {}, with_average_pooled_head
    variants["plain backbone"] = {"method": "erm"}, None
    calls: dict[str, Call] = {}
    for name, (variant, change) in variants.items():
        config = load_config(recipe, {"precision": precision, **settings, **variant})
        method = build_method(config, Task(("",) * _CLASSES, ("",), 1000), with_weights=False)
        if change:
            for model in (method.model, *filter(None, [getattr(method, "teacher", None)])):
                change(model)
        stepper = Stepper(method, World(device))
        images = torch.rand(batch, 3, config.image_size, config.image_size, device=device)
        labels = torch.randint(_CLASSES, (batch,), device=device)
        calls[name] = partial(_step, stepper, images, labels)
    return {"case": label, "batch": batch, "dtype": precision, "both": {"ms": percentiles(calls, device, budget=40)}}
