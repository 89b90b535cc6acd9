"""FAMLP's names for two of timm's MLP models. This file has the name of theirs, so timm counts them as that family."""

from functools import partial

import timm

from freqdg.models.registry import register

for _name, _original in {"famlp_b": "mixer_b16_224", "famlp_s": "gmlp_s16_224"}.items():
    register(__name__, _name, partial(timm.create_model, _original), vars(timm.get_pretrained_cfg(_original)))
