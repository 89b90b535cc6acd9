"""Fused kernels for frequency-domain layers, and the domain-generalisation methods built on them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from freqdg import nn, ops, transforms
from freqdg.ops.dispatch import backend

if TYPE_CHECKING:
    from freqdg.models import add_fourier_filters, create_model
    from freqdg.training.api import train
    from freqdg.training.inference import load_model
    from freqdg.training.methods import Method

__all__ = ["Method", "add_fourier_filters", "backend", "create_model", "load_model", "nn", "ops", "train", "transforms"]

# These bring in timm, which users of the ops alone should not wait for.
_LAZY = {
    "add_fourier_filters": "freqdg.models",
    "create_model": "freqdg.models",
    "load_model": "freqdg.training.inference",
    "Method": "freqdg.training.methods",
    "train": "freqdg.training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'freqdg' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
