"""FAMLP, FFDI and their backbones. Importing this registers the backbones with timm."""

from freqdg.models import digits, gfnet, mlp_mixer  # noqa: F401
from freqdg.models.factory import ModelSpec, build_model, create_model
from freqdg.models.famlp import add_fourier_filters
from freqdg.models.ffdi import FFDI

__all__ = ["FFDI", "ModelSpec", "add_fourier_filters", "build_model", "create_model"]
