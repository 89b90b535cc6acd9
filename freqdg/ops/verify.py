"""Comparing a back end with the reference on this machine: behind `auto`, `freqdg check` and the benchmark."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from freqdg import ops
from freqdg.ops import augment, dispatch

_ELEMENTS_AT_ONCE = 1 << 22  # of a difference in float64


def away_from_the_cut(images: Tensor) -> Tensor:
    """Turns the frequencies whose phase is near ±π by half a turn. Rounding decides which sign those would get."""
    spectrum = torch.fft.rfft2(images)
    return torch.fft.irfft2(torch.where(spectrum.angle().abs() > 3, -spectrum, spectrum), images.shape[-2:])


def allows_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


@dataclass(frozen=True)
class Case:
    """One call of an op. The mask or the weight, if there is one, comes last and is float32."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype = torch.float32
    option: Any = None  # dim, rank, eps or radius
    signed: bool = False  # a bilinear op's inputs, if they do not come out of a ReLU

    @classmethod
    def observed(cls, op: str, arguments: Sequence[Any]) -> "Case":
        """From a back end's arguments. eps and radius change neither a kernel's code nor its speed, so they are set."""
        shapes = tuple(tuple(map(int, x.shape)) for x in arguments if isinstance(x, Tensor))
        options = {"spectral_filter": (2, 3), "low_rank_project": arguments[-1], "frequency_noise": shapes[0][-1] // 8}
        return cls(op, shapes, arguments[0].dtype, options.get(op))

    def with_batch(self, batch: int) -> "Case":
        data = len(self.shapes) - self.has_parameter
        return replace(self, shapes=(*((batch, *shape[1:]) for shape in self.shapes[:data]), *self.shapes[data:]))

    @property
    def augments(self) -> bool:
        """These have no fused backward."""
        return self.op in ("amplitude_mix", "frequency_noise")

    @property
    def has_parameter(self) -> bool:
        return self.op in ("spectral_filter", "bilinear_classify")

    @property
    def is_bilinear(self) -> bool:
        return self.op.startswith("bilinear")

    @property
    def output_shape(self) -> tuple[int, ...]:
        if not self.is_bilinear:
            return self.shapes[0]
        return self.shapes[0][0], self.shapes[-1][0] if self.has_parameter else self.shapes[0][1] * self.shapes[1][1]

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
            images, *rest = (torch.rand(shape, dtype=torch.float32, generator=generator) for shape in self.shapes)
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
        elif self.is_bilinear:  # zero or clear of it: the gradient of a tiny feature is beyond float16
            tensors[:2] = [(x + 0.1 * x.sign()).clamp_min(-math.inf if self.signed else 0) for x in tensors[:2]]
        data = len(tensors) - self.has_parameter
        return [x.to(device, self.dtype if i < data else kind).requires_grad_() for i, x in enumerate(tensors)]

    def gradient(self, device: torch.device) -> Tensor | None:
        """One to feed the backward, if there is a fused one."""
        if self.augments:
            return None
        kind, generator = torch.complex64 if self.dtype.is_complex else torch.float32, torch.Generator().manual_seed(1)
        return torch.randn(self.output_shape, dtype=kind, generator=generator).to(device, self.dtype)

    def tolerances(self, device: torch.device) -> tuple[float, float]:
        """For the output and for gradients."""
        if self.dtype == torch.bfloat16:
            return 2e-2, 2e-2
        if self.dtype in (torch.float16, torch.complex32) or (
            allows_tf32(device) and self.op != "low_rank_project" and not self.augments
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

    def __str__(self) -> str:
        return (
            f"errors of {self.output_error:.1e} (output) and {self.gradient_error:.1e} (gradients), where "
            f"{self.tolerances[0]:.0e} and {self.tolerances[1]:.0e} are allowed"
        )


def _wide(x: Tensor) -> Tensor:
    if not (x.is_complex() or x.is_floating_point()):
        return x
    return x.detach().to(torch.complex128 if x.is_complex() else torch.float64).requires_grad_(x.requires_grad)


@torch.no_grad()
def relative_error(result: Tensor, expected: Tensor, floor: float = 1e-300) -> float:
    """|result - expected| / |expected|, and infinity where that is not a number. `floor` bounds the divisor."""
    if result.shape != expected.shape:
        return math.inf
    pairs = zip(*(map(_wide, x.flatten().split(_ELEMENTS_AT_ONCE)) for x in (result, expected)), strict=True)
    difference, size = torch.stack([torch.stack([(x - y).norm(), y.norm()]) for x, y in pairs]).norm(dim=0).tolist()
    error = difference / max(size, floor)
    return math.inf if math.isnan(error) else error


def results(case: Case, backend: str, inputs: Sequence[Tensor], grad: Tensor | None) -> list[Tensor]:
    """The output, and the gradient of each input that needs one."""
    with dispatch.backend(backend):
        out = case(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, leaves, grad) if leaves else ())]


def expected_results(case: Case, inputs: Sequence[Tensor], grad: Tensor | None) -> list[Tensor]:
    """From the reference in float64."""
    return results(case, "reference", [_wide(x) for x in inputs], None if grad is None else _wide(grad))


@dataclass(frozen=True)
class Comparer:
    """A case's inputs on a device, with the results that they should give."""

    case: Case
    inputs: list[Tensor]
    grad: Tensor | None
    expected: list[Tensor]

    @classmethod
    def of(cls, case: Case, device: torch.device, in_float64: bool) -> "Comparer":
        """Without `in_float64`, the reference runs in the case's own precision, in half the memory."""
        inputs, grad = case.inputs(device), case.gradient(device)
        expected = expected_results(case, inputs, grad) if in_float64 else results(case, "reference", inputs, grad)
        return cls(case, inputs, grad, expected)

    def compare(self, backend: str) -> Comparison:
        """All the gradients at once, then each alone: a kernel may be compiled anew for that."""
        # The normalisation can cancel a lone channel, and its gradient is then nothing but rounding error.
        lone = self.case.is_bilinear and 1 in (self.case.shapes[0][1], self.case.shapes[1][1])
        floor = math.sqrt(len(self.inputs[0])) if lone else 1e-300
        pairs = zip(results(self.case, backend, self.inputs, self.grad), self.expected, strict=True)
        errors = [relative_error(*pair, floor) for pair in pairs]
        for wanted, expected in enumerate(self.expected[1:] if len(self.inputs) > 1 else ()):
            inputs = [x.detach().requires_grad_(i == wanted) for i, x in enumerate(self.inputs)]
            errors.append(relative_error(results(self.case, backend, inputs, self.grad)[1], expected, floor))
        return Comparison(errors[0], max(errors[1:], default=0), self.case.tolerances(self.inputs[0].device))
