"""What is measured, and the least work that each case takes."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bench.measure import multiplies_bfloat16
from freqdg.ops.verify import Case


def tokens(batch: int, channels: int) -> Case:
    return Case("spectral_filter", ((batch, 196, channels), (196, channels // 2 + 1, 2)), option=(-2, -1))


def grid(batch: int, channels: int, side: int = 14) -> Case:
    return Case("spectral_filter", ((batch, side, side, channels), (side, side // 2 + 1, channels, 2)), option=(1, 2))


def images(batch: int, side: int = 224) -> Case:
    return Case("spectral_filter", ((batch, 3, side, side), (side, side // 2 + 1, 2)), option=(-2, -1))


def projection(batch: int, width: int, dtype: torch.dtype = torch.complex64) -> Case:
    return Case("low_rank_project", ((batch, 196, width),), dtype, width // 4)


def pool(batch: int, channels: int) -> Case:
    return Case("bilinear_pool", ((batch, channels, 7, 7),) * 2)


def classify(batch: int, channels: int, classes: int = 7) -> Case:
    return Case("bilinear_classify", (*pool(batch, channels).shapes, (classes, channels * channels)))


def op_cases(device: torch.device) -> list[Case]:
    gpu = device.type == "cuda"
    filters = [tokens(64 if gpu else 16, 768), grid(256 if gpu else 64, 384), images(48)]
    bilinear = [pool(48, 512), classify(48, 512), classify(48, 512, 65), classify(96 if gpu else 32, 2048)]
    projections = [projection(16, 32), projection(64 if gpu else 16, 64)]
    products = [projections[1], *bilinear] if multiplies_bfloat16(device) else []
    halves = [replace(case, dtype=torch.bfloat16) for case in (*filters, *products)]
    return [*filters, *projections, *bilinear, *halves]


def headline_cases(device: torch.device) -> list[Case]:
    """The rows to take first when time is short: the token and grid filters, and single-precision FAMLP and FFDI."""

    def leads(case: Case) -> bool:
        if case.op == "spectral_filter":
            return case.shapes[0][1] != 3
        return case.dtype != torch.bfloat16 and (case.op == "low_rank_project" or case.output_shape[1] == 7)

    return list(filter(leads, op_cases(device)))


def scaling_cases() -> dict[str, list[Case]]:
    """From batch 1 to ten times the usual batch, and to ten times the usual width (for bilinear, the feature's)."""
    return {
        "filter, tokens: batch": [tokens(n, 768) for n in (1, 4, 16, 48, 160)],
        "filter, tokens: width": [tokens(16, n) for n in (256, 768, 2304, 7680)],
        "filter, grid: batch": [grid(n, 384) for n in (1, 8, 64, 192, 640)],
        "filter, grid: width": [grid(64, n) for n in (128, 384, 1152, 3840)],
        "filter, images: batch": [images(n) for n in (1, 12, 48, 144, 480)],
        "projection: batch": [projection(n, 64) for n in (1, 4, 16, 48, 160)],
        "projection: width": [projection(16, n) for n in (16, 32, 64, 128, 320)],
        "pool: batch": [pool(n, 512) for n in (1, 12, 48, 144, 480)],
        "classify: batch": [classify(n, 512) for n in (1, 12, 48, 144, 480)],
        "classify: width": [classify(48, n) for n in (128, 512, 896, 1632)],
    }


def make_inputs(case: Case, device: torch.device) -> list[Tensor]:
    inputs = case.inputs(device)
    if case.op == "spectral_filter":  # a Hermitian mask, on which every FFT library agrees
        size = [case.shapes[0][axis] for axis in case.option]
        kernel = torch.fft.irfft2(torch.view_as_complex(inputs[1].detach().cpu()), s=size, dim=(0, 1))
        inputs[1] = torch.view_as_real(torch.fft.rfft2(kernel, dim=(0, 1))).contiguous().to(device).requires_grad_()
    return inputs


def least_work(case: Case, backward: bool) -> tuple[float, float]:
    """(bytes, operations): each array moved once per pass that needs it, and nothing recomputed."""
    shape, size = case.shapes[0], math.prod(case.shapes[0])
    data = size * case.dtype.itemsize
    parameter = 4 * math.prod(case.shapes[-1]) * case.has_parameter
    if case.op == "spectral_filter":
        transform = 2.5 * size * math.log2(math.prod(shape[axis] for axis in case.option))
        return (5 * data + 3 * parameter, 4 * transform) if backward else (2 * data + parameter, 2 * transform)
    if case.op == "low_rank_project":
        n, unit = min(shape[1:]), 4 if case.dtype.is_complex else 1
        thin = 2 * size * case.option
        operations = size * n + 9 * shape[0] * n**3 + (8 if backward else 2) * thin
        return (5 if backward else 2) * data, unit * operations
    features, classes = shape[0] * shape[1] * case.shapes[1][1], case.shapes[-1][0] * case.has_parameter
    moved = 2 * data + parameter
    out = 0 if classes else features * case.dtype.itemsize
    operations = 2 * features * (math.prod(shape[2:]) + classes)
    return (3 * moved + 2 * out, 3 * operations) if backward else (moved + out, operations)
