"""Our backbones are timm models: `timm.create_model` builds them by name once `freqdg.models` is imported."""

import sys
from collections.abc import Callable
from typing import Any

import timm.models
from torch import nn


def register(module: str, name: str, build: Callable[..., nn.Module], config: dict[str, Any]) -> None:
    """`build` takes `pretrained`, `num_classes` and `img_size`. timm knows a family by its `module`'s last name."""

    def entry(
        pretrained: bool = False,
        num_classes: int = config.get("num_classes", 1000),
        img_size: int = config["input_size"][-1],
        pretrained_cfg: Any = None,
        pretrained_cfg_overlay: Any = None,
        cache_dir: Any = None,
    ) -> nn.Module:
        model: Any = build(pretrained=pretrained, num_classes=num_classes, img_size=img_size)
        model.pretrained_cfg = vars(timm.get_pretrained_cfg(name)) | {"input_size": (3, img_size, img_size)}
        return model

    entry.__name__, entry.__module__ = name, module
    vars(sys.modules[module]).setdefault("default_cfgs", {})[name] = config
    timm.models.register_model(entry)


def belongs_to(backbone: str, family: str) -> bool:
    return timm.models.is_model_in_modules(backbone, [family])
