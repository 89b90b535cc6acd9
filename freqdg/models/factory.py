"""Models by name."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg
from torch import nn

from freqdg.errors import UserError, blamed_on
from freqdg.models.famlp import add_fourier_filters
from freqdg.models.ffdi import FFDI
from freqdg.models.gfnet import GlobalFilterNet
from freqdg.models.registry import belongs_to
from freqdg.models.weights import load_weights
from freqdg.nn.convolution import tile_convolutions

_FFDI_NAMES = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k", "digits": "digits_cnn"}


@dataclass(frozen=True)
class ModelSpec:
    """All that decides a model's layers. Stored with its weights."""

    backbone: str
    num_classes: int
    image_size: int
    lff: bool = False
    lre: bool = False
    lre_width: int = 32
    lre_rank: int = 8
    bands: tuple[str, ...] = ()  # FFDI's, of "high" and "low"


def _timm_config(backbone: str) -> PretrainedCfg:
    if not timm.is_model(backbone):
        ours = ", ".join(timm.list_models(["famlp_*", "digits_cnn"]))
        raise UserError(
            f"there is no backbone {backbone!r}; use a timm model or one of {ours}. For one of your own, import the "
            "module that registers it (--import)"
        )
    try:
        return timm.get_pretrained_cfg(backbone) or PretrainedCfg()
    except RuntimeError as error:
        raise UserError(f"there is no backbone {backbone!r}: {error}") from error


def is_convolutional(backbone: str) -> bool:
    """Whether it ends in a feature map `[B, C, H, W]`, at any image size."""
    config = _timm_config(backbone)
    return bool(config.pool_size and not config.fixed_input_size)


def speed_up_convolutions(module: nn.Module, backbone: str) -> None:
    """In place, for a module that is on its device. The outputs change only by rounding."""
    if is_convolutional(backbone):
        module.to(memory_format=torch.channels_last)
        tile_convolutions(module)


def normalisation(backbone: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation that the backbone's inputs are normalised with."""
    config = _timm_config(backbone)
    return config.mean, config.std


def _backbone(spec: ModelSpec, pretrained: bool) -> nn.Module:
    name, config = spec.backbone, _timm_config(spec.backbone)
    if pretrained and belongs_to(name, "mlp_mixer") and spec.image_size != (size := config.input_size[-1]):
        raise UserError(
            f"the pretrained {name} mixes a fixed number of tokens, so it takes only {size}-pixel images, not "
            f"{spec.image_size}. Use image_size={size}, another backbone, or pretrained=false"
        )
    sized = config.fixed_input_size or "img_size" in inspect.signature(timm.model_entrypoint(name)).parameters
    options: dict[str, Any] = {"img_size": spec.image_size} if sized else {}
    return timm.create_model(name, pretrained, num_classes=0 if spec.bands else spec.num_classes, **options)


def _with_method(model: nn.Module, spec: ModelSpec) -> nn.Module:
    if isinstance(model, GlobalFilterNet):
        if spec.lre:
            model.add_enhancement(spec.lre_width, spec.lre_rank)
    elif spec.lff or spec.lre:
        add_fourier_filters(model, spec.image_size, spec.lre_width, spec.lre_rank, spec.lff, spec.lre)
    return FFDI(model, spec.num_classes, spec.bands) if spec.bands else model


def build_model(spec: ModelSpec, pretrained: bool, weights: Path | None = None, new_head: bool = False) -> nn.Module:
    if spec.bands and not is_convolutional(spec.backbone):
        raise UserError(f"FFDI needs a convolutional backbone, such as resnet18.tv_in1k; {spec.backbone} is not one")
    download, size = pretrained and not weights, f"for {spec.image_size}-pixel images"
    with blamed_on(f"could not {'load the pretrained weights of' if download else 'build'} {spec.backbone} {size}"):
        model = _with_method(_backbone(spec, download), spec)
    if weights:
        with blamed_on(f"could not load {weights} {size}"):
            load_weights(model, weights, new_head)
    return model


def create_model(
    name: str,
    num_classes: int,
    pretrained: bool = True,
    image_size: int | None = None,
    weights: str | Path | None = None,
) -> nn.Module:
    """A model from normalised images to logits.

    Args:
        name: `famlp_b`, `famlp_s`, a GFNet such as `famlp_gf_s`, `famlp_digits`, `ffdi_resnet18`, `ffdi_resnet50`,
            `ffdi_digits`, `digits_cnn`, or a timm name, plain or after `famlp_` or `ffdi_`.
        pretrained: start from ImageNet weights. The digits models have none.
        image_size: 32 for the digits models and 224 for the rest, unless given.
        weights: a file with the backbone's weights, or a run's `model.safetensors`, in place of the download.
    """
    famlp, ffdi = name.startswith("famlp_"), name.startswith("ffdi_")
    backbone = name.partition("_")[2] if (famlp or ffdi) and not timm.is_model(name) else name
    backbone = _FFDI_NAMES.get(backbone, backbone) if ffdi else backbone
    size = image_size or (32 if belongs_to(backbone, "digits") else 224)
    spec = ModelSpec(backbone, num_classes, size, lff=famlp, lre=famlp, bands=("high", "low") if ffdi else ())
    return build_model(spec, pretrained, Path(weights) if weights else None)
