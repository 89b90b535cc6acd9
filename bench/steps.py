"""Whole training steps: augmentation, forward, backward, optimiser and teacher, on images already decoded."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import freqdg
from bench.measure import Call, in_turn
from bench.peers import OURS
from freqdg.models import build_model
from freqdg.training.config import load_config
from freqdg.training.hardware import World, fastest_precision
from freqdg.training.methods import build_method
from freqdg.training.preflight import check_kernels
from freqdg.training.stepper import Stepper


def step_cases(device: torch.device) -> dict[str, tuple[str, int, dict[str, Any]]]:
    """label -> (recipe, batch, settings)"""
    if device.type == "cuda":
        return {"FAMLP-B, 224 px": ("famlp-pacs", 16, {}), "FFDI, ResNet-50, 224 px": ("ffdi-pacs-resnet50", 96, {})}
    return {
        "FAMLP, DeiT-Tiny, 224 px": ("famlp-pacs-reduced", 16, {"image_size": 224}),
        "FFDI, ResNet-18, 112 px": ("ffdi-pacs-reduced", 48, {}),
    }


def _step(stepper: Stepper, images: Tensor, labels: Tensor) -> None:
    with freqdg.backend(stepper.config.backend):
        stepper.step(1, images, labels)


def measure_step(label: str, device: torch.device) -> dict[str, Any]:
    recipe, batch, settings = step_cases(device)[label]
    precision = fastest_precision(device)
    variants: dict[str, dict[str, Any]] = {
        OURS: {},
        "reference": {"backend": "reference"},
        "plain backbone": {"method": "erm"},
    }
    if recipe.startswith("famlp"):
        variants["plain backbone with teacher"] = {"lff": False, "lre": False}
    calls: dict[str, Call] = {}
    for name, variant in variants.items():
        config = load_config(recipe, {"precision": precision, **settings, **variant})
        method = build_method(build_model(config.model_spec(7), pretrained=False), config, 7)
        stepper = Stepper(method, config, 1000, World(device))
        images = torch.rand(batch, 3, config.image_size, config.image_size, device=device)
        labels = torch.randint(7, (batch,), device=device)
        if name == OURS:
            check_kernels(method, images, labels, precision)
        calls[name] = partial(_step, stepper, images, labels)
    return {"case": label, "batch": batch, "dtype": precision, "ms": in_turn(calls, device, budget=20)}
