"""The calls that the tables report."""

from dataclasses import replace
from typing import Any

import torch

from freqdg.ops.record import Case, multiplies
from freqdg.ops.spectral_filter import call_on


def tokens(batch: int, channels: int, count: int = 196) -> Case:
    return Case("spectral_filter", ((batch, count, channels), (count, channels // 2 + 1, 2)), {"dim": (-2, -1)})


def grid(batch: int, channels: int, side: int = 14) -> Case:
    return Case("spectral_filter", ((batch, side, side, channels), (side, side // 2 + 1, channels, 2)), {"dim": (1, 2)})


def images(batch: int, side: int = 224) -> Case:
    return Case("spectral_filter", ((batch, 3, side, side), (side, side // 2 + 1, 2)), {"dim": (-2, -1)})


def filter_on(*shape: int, **keywords: Any) -> Case:
    """With a mask for each channel, unless it is `shared`."""
    return Case("spectral_filter", *call_on(shape, **keywords))


SEQUENCES, SERIES = filter_on(256, 50, 64, dim=1), filter_on(256, 7, 336, dim=-1)
VOLUMES = filter_on(4, 16, 16, 56, 56, dim=(2, 3, 4))


def projection(batch: int, width: int, dtype: torch.dtype = torch.complex64) -> Case:
    return Case("low_rank_project", ((batch, 196, width),), {"rank": width // 4}, dtype)


def layer(batch: int, channels: int, count: int = 196, prefix: int = 0) -> Case:
    half = channels // 2 + 1
    shapes = (batch, prefix + count, channels), (half, 32), (32, half), (count, half, 2)
    return Case("adaptive_filter", shapes, {"rank": 8, "prefix": prefix})


def pool(batch: int, channels: int, side: int = 7) -> Case:
    return Case("bilinear_pool", ((batch, channels, side, side),) * 2)


def classify(batch: int, channels: int, classes: int = 7, side: int = 7) -> Case:
    return Case("bilinear_classify", (*pool(batch, channels, side).shapes, (classes, channels * channels)))


def convolution(batch: int, side: int, channels: int) -> Case:
    return Case("convolution", ((batch, side, side, channels), (channels, 3, 3, channels)))


def op_cases(device: torch.device) -> dict[str, list[Case]]:
    """The headline rows, to take first when time is short, and the others."""
    gpu = device.type == "cuda"
    filters = [tokens(64 if gpu else 16, 768), grid(256 if gpu else 64, 384)]
    famlp = [layer(16, 768), projection(16, 32), projection(64 if gpu else 16, 64)]
    ffdi = [classify(48, 512), classify(96 if gpu else 32, 2048)]
    more = [pool(48, 512), classify(48, 512, 65)]

    def halved(cases: list[Case]) -> list[Case]:
        return [replace(case, dtype=torch.bfloat16) for case in cases if multiplies(torch.bfloat16, device)]

    return {
        "headline": [*filters, *famlp, *ffdi, *halved([*filters, famlp[0]])],
        "others": [
            images(48),
            SEQUENCES,
            SERIES,
            VOLUMES,
            layer(32, 192),
            *more,
            *([] if gpu else [convolution(48, 56, 64), convolution(48, 7, 512)]),
            *halved([images(48), famlp[2], *ffdi, *more]),
        ],
    }


def step_cases(device: torch.device) -> dict[str, tuple[str, int, dict[str, Any]]]:
    """label -> (recipe, batch, settings)"""
    if device.type == "cuda":
        return {"FAMLP-B, 224 px": ("famlp-pacs", 16, {}), "FFDI, ResNet-50, 224 px": ("ffdi-pacs-resnet50", 96, {})}
    return {
        "FAMLP, DeiT-Tiny, 224 px": ("famlp-pacs-reduced", 16, {"image_size": 224}),
        "FFDI, ResNet-18, 112 px": ("ffdi-pacs-reduced", 48, {}),
    }
