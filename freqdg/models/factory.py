"""Models by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from freqdg.errors import UserError, blamed_on
from freqdg.models.digits import DigitsCnn, digits_mixer
from freqdg.models.famlp import add_fourier_filters
from freqdg.models.ffdi import FFDI
from freqdg.models.gfnet import GFNet
from freqdg.models.weights import load_weights

_TIMM_NAMES = {"famlp_b": "mixer_b16_224", "famlp_s": "gmlp_s16_224"}
GFNET_WIDTHS = {"famlp_gf_s": 384, "famlp_gf_b": 512}
FROM_SCRATCH = {"famlp_digits": digits_mixer, "digits_cnn": DigitsCnn}
_FFDI_NAMES = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k", "digits": "digits_cnn"}
OWN_BACKBONES = (*_TIMM_NAMES, *GFNET_WIDTHS, *FROM_SCRATCH)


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


def _timm_config(backbone: str) -> Any:
    name = _TIMM_NAMES.get(backbone, backbone)
    if not timm.is_model(name):
        raise UserError(f"there is no backbone {backbone!r}; use a timm model or one of {', '.join(OWN_BACKBONES)}")
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"there is no backbone {backbone!r}: {error}") from error


def is_convolutional(backbone: str) -> bool:
    """Whether it ends in a feature map `[B, C, H, W]`, at any image size."""
    if backbone in OWN_BACKBONES:
        return backbone == "digits_cnn"
    config = _timm_config(backbone)
    return bool(config and config.pool_size and not config.fixed_input_size)


def normalisation(backbone: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation that the backbone's inputs are normalised with."""
    if backbone in FROM_SCRATCH:
        return (0.5,) * 3, (0.5,) * 3
    config = None if backbone in GFNET_WIDTHS else _timm_config(backbone)
    return (config.mean, config.std) if config else (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


def _backbone(spec: ModelSpec, pretrained: bool) -> nn.Module:
    name, classes = spec.backbone, 0 if spec.bands else spec.num_classes
    if name in FROM_SCRATCH:
        return FROM_SCRATCH[name](classes, spec.image_size)
    if name in GFNET_WIDTHS:
        if pretrained:
            raise UserError(f"{name} needs a GFNet checkpoint: name it with `weights`, or set `pretrained` to false")
        return GFNet(classes, spec.image_size, GFNET_WIDTHS[name])
    config, timm_name = _timm_config(name), _TIMM_NAMES.get(name, name)
    mixes_tokens = timm.models.is_model_in_modules(timm_name, ["mlp_mixer"])
    if pretrained and mixes_tokens and config and spec.image_size != (size := config.input_size[-1]):
        raise UserError(
            f"the pretrained {name} mixes a fixed number of tokens, so it takes only {size}-pixel images, not "
            f"{spec.image_size}. Use image_size={size}, another backbone, or pretrained=false"
        )
    options: dict[str, Any] = {"img_size": spec.image_size} if config and config.fixed_input_size else {}
    return timm.create_model(timm_name, pretrained, num_classes=classes, **options)


def _with_method(model: nn.Module, spec: ModelSpec) -> nn.Module:
    if isinstance(model, GFNet):
        if spec.lre:
            model.add_enhancement(spec.lre_width, spec.lre_rank)
    elif spec.lff or spec.lre:
        add_fourier_filters(model, spec.image_size, spec.lre_width, spec.lre_rank, spec.lff, spec.lre)
    return FFDI(model, spec.num_classes, spec.bands) if spec.bands else model


def build_model(spec: ModelSpec, pretrained: bool, weights: Path | None = None) -> nn.Module:
    if spec.bands and not is_convolutional(spec.backbone):
        raise UserError(f"FFDI needs a convolutional backbone, such as resnet18.tv_in1k; {spec.backbone} is not one")
    download, size = pretrained and not weights, f"for {spec.image_size}-pixel images"
    with blamed_on(f"could not {'load the pretrained weights of' if download else 'build'} {spec.backbone} {size}"):
        model = _with_method(_backbone(spec, download), spec)
    if weights:
        with blamed_on(f"could not load {weights} {size}"):
            load_weights(model, weights)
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
        name: `famlp_b`, `famlp_s`, `famlp_gf_s`, `famlp_gf_b`, `famlp_digits`, `ffdi_resnet18`, `ffdi_resnet50`,
            `ffdi_digits`, `digits_cnn`, or a timm name, plain or after `famlp_` or `ffdi_`.
        pretrained: start from ImageNet weights. The digits models have none.
        image_size: 32 for the digits models and 224 for the rest, unless given.
        weights: a file with the backbone's weights, or a run's `model.safetensors`, in place of the download.
    """
    famlp, ffdi = name.startswith("famlp_"), name.startswith("ffdi_")
    backbone = name.partition("_")[2] if (famlp or ffdi) and name not in OWN_BACKBONES else name
    backbone = _FFDI_NAMES.get(backbone, backbone) if ffdi else backbone
    size = image_size or (32 if backbone in FROM_SCRATCH else 224)
    spec = ModelSpec(backbone, num_classes, size, lff=famlp, lre=famlp, bands=("high", "low") if ffdi else ())
    return build_model(spec, pretrained, Path(weights) if weights else None)
