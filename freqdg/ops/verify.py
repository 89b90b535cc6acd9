"""Comparing a back end with float64 on this machine: behind `freqdg check`, the start of training and the benchmark."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from freqdg import ops
from freqdg.ops import augment, dispatch

_REFERENCE_ELEMENTS = 1 << 24  # per chunk of the batch, so that checking a large call takes little memory


def away_from_the_cut(images: Tensor) -> Tensor:
    """Turns the frequencies whose phase is near ±π by half a turn. Rounding decides which sign those would get."""
    spectrum = torch.fft.rfft2(images)
    return torch.fft.irfft2(torch.where(spectrum.angle().abs() > 3, -spectrum, spectrum), images.shape[-2:])


@dataclass(frozen=True)
class Case:
    """One call of an op. The mask or the weight, if there is one, comes last and is float32."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.float32
    option: Any = None  # dim, rank, eps or radius

    @classmethod
    def observed(cls, op: str, arguments: Sequence[Any]) -> "Case":
        """From what `dispatch.observe` reports."""
        shapes = tuple(tuple(x.shape) for x in arguments if isinstance(x, Tensor))
        option = {"spectral_filter": (2, 3), "amplitude_mix": None}.get(op, arguments[-1])
        return cls(op, shapes, arguments[0].dtype, option)

    @property
    def augments(self) -> bool:
        """These have no fused backward."""
        return self.op in ("amplitude_mix", "frequency_noise")

    @property
    def has_parameter(self) -> bool:
        return self.op in ("spectral_filter", "bilinear_classify")

    @property
    def label(self) -> str:
        detail = {"low_rank_project": f", rank {self.option}", "bilinear_classify": f", {self.shapes[-1][0]} classes"}
        return f"{self.op} {list(self.shapes[0])}{detail.get(self.op, '')}"

    def __call__(self, *inputs: Tensor) -> Tensor:
        keyword = {"spectral_filter": "dim", "low_rank_project": "rank", "frequency_noise": "radius"}.get(
            self.op, "eps"
        )
        function = getattr(augment if self.augments else ops, self.op)
        return function(*inputs, **({} if self.option is None else {keyword: self.option}))

    def inputs(self, device: torch.device | str, seed: int = 0) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        if self.augments:
            images, *rest = (torch.rand(shape, generator=generator) for shape in self.shapes)
            tensors = [away_from_the_cut(images), *rest]
            if self.op == "amplitude_mix":
                tensors[2] = torch.randperm(len(images), generator=generator)
            return [x.to(device, self.dtype if x.ndim == 4 else x.dtype) for x in tensors]
        kind = torch.complex64 if self.dtype.is_complex else torch.float32
        tensors = [torch.randn(shape, dtype=kind, generator=generator) for shape in self.shapes]
        if self.op == "low_rank_project":  # accuracy is promised where the cut has a gap
            left, values, right = torch.linalg.svd(tensors[0], full_matrices=False)
            values[..., self.option :] *= 0.9
            tensors = [((left * values[..., None, :]) @ right).contiguous()]
        elif self.op != "spectral_filter":  # features, as they come out of a ReLU
            tensors[:2] = [x.relu() for x in tensors[:2]]
        data = len(tensors) - self.has_parameter
        return [x.to(device, self.dtype if i < data else kind).requires_grad_() for i, x in enumerate(tensors)]

    def tolerances(self, device: torch.device) -> tuple[float, float]:
        """For the output and for gradients."""
        tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if self.dtype == torch.bfloat16:
            return 2e-2, 2e-2
        if self.dtype in (torch.float16, torch.complex32) or (
            tf32 and self.op != "low_rank_project" and not self.augments
        ):
            return 3e-3, 3e-3
        return (1e-4, 1e-3) if self.op == "low_rank_project" else (1e-5, 1e-4)


@dataclass(frozen=True)
class Comparison:
    output_error: float
    gradient_error: float  # 0 for an op that has no fused backward
    tolerances: tuple[float, float]

    @property
    def passed(self) -> bool:
        return self.output_error <= self.tolerances[0] and self.gradient_error <= self.tolerances[1]


def _wide(x: Tensor) -> Tensor:
    return x.detach().to(torch.complex128 if x.is_complex() else torch.float64)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """|result - expected| / |expected|, and infinity where that is not a number."""
    difference = (_wide(result) - expected).norm().item()
    error = difference and difference / max(expected.norm().item(), 1e-300)
    return math.inf if math.isnan(error) else error


def expected_results(case: Case, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """The output and every gradient, from the reference in float64."""
    data, parameters = inputs[: len(inputs) - case.has_parameter], inputs[len(inputs) - case.has_parameter :]
    parameters = [_wide(x).requires_grad_() for x in parameters]
    work = data[0].shape[1] * data[1].shape[1] if len(data) == 2 else data[0][0].numel()
    size, pieces = max(_REFERENCE_ELEMENTS // work, 1), []
    for *chunks, grad_chunk in zip(*(x.split(size) for x in (*data, grad)), strict=True):
        leaves = [_wide(x).requires_grad_() for x in chunks]
        with dispatch.backend("reference"):
            out = case(*leaves, *parameters)
        out.backward(_wide(grad_chunk))
        pieces.append([out.detach(), *(x.grad for x in leaves)])
    summed = [x.grad for x in parameters if x.grad is not None]
    return [torch.cat(parts) for parts in zip(*pieces, strict=True)] + summed


def compare(case: Case, backend: str, device: torch.device) -> Comparison:
    inputs = case.inputs(device)
    with dispatch.backend(backend):
        out = case(*inputs)
    if case.augments:
        with dispatch.backend("reference"):
            expected = case(*(_wide(x) if x.is_floating_point() else x for x in inputs))
        return Comparison(relative_error(out, expected), 0, case.tolerances(device))
    grad = torch.randn(out.shape, dtype=out.dtype, generator=torch.Generator().manual_seed(1)).to(device)
    results = [out, *torch.autograd.grad(out, inputs, grad)]
    errors = [relative_error(*pair) for pair in zip(results, expected_results(case, inputs, grad), strict=True)]
    return Comparison(errors[0], max(errors[1:]), case.tolerances(device))
