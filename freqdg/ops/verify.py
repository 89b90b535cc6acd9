"""Comparing a route with the reference on this machine: behind `auto`, `freqdg check` and the benchmark."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.record import Case

Route = Callable[..., Tensor]

_ELEMENTS_AT_ONCE = 1 << 22  # of a difference in float64


@dataclass(frozen=True)
class Through:
    """`route` on a named back end."""

    backend: str
    route: Route

    def __call__(self, *inputs: Tensor) -> Tensor:
        with dispatch.backend(self.backend):
            return self.route(*inputs)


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


def wide(x: Tensor) -> Tensor:
    if not (x.is_complex() or x.is_floating_point()):
        return x
    return x.detach().to(torch.complex128 if x.is_complex() else torch.float64).requires_grad_(x.requires_grad)


@torch.no_grad()
def relative_error(result: Tensor, expected: Tensor, floor: float = 1e-300) -> float:
    """|result - expected| / |expected|, and infinity where that is not a number. `floor` bounds the divisor."""
    if result.shape != expected.shape:
        return math.inf
    pairs = zip(*(map(wide, x.flatten().split(_ELEMENTS_AT_ONCE)) for x in (result, expected)), strict=True)
    difference, size = torch.stack([torch.stack([(x - y).norm(), y.norm()]) for x, y in pairs]).norm(dim=0).tolist()
    error = difference / max(size, floor)
    return math.inf if math.isnan(error) else error


def results(route: Route, inputs: Sequence[Tensor], grad: Tensor | None) -> list[Tensor]:
    """The output, and the gradient of each input that needs one."""
    out, leaves = route(*inputs), [x for x in inputs if x.requires_grad]
    return [out, *(torch.autograd.grad(out, leaves, grad) if leaves else ())]


@dataclass(frozen=True)
class Comparer:
    """Inputs on a device, with the results that they should give."""

    inputs: list[Tensor]
    grad: Tensor | None
    expected: list[Tensor]
    tolerances: tuple[float, float]
    least_norm: float = 1e-300

    @classmethod
    def of(cls, case: Case, device: torch.device, in_float64: bool, inputs: list[Tensor] | None = None) -> "Comparer":
        """Without `in_float64`, the reference runs in the case's own precision, in half the memory."""
        inputs, grad = inputs or case.inputs(device), case.gradient(device)
        expected = expected_results(case, inputs, grad, in_float64)
        return cls(inputs, grad, expected, case.tolerances(device), case.record.least_norm(case.shapes))

    def compare(self, route: Route, each_alone: bool = True) -> Comparison:
        """All the gradients at once, then each alone: a kernel may be compiled anew for that."""
        pairs = list(zip(results(route, self.inputs, self.grad), self.expected, strict=True))
        errors = [relative_error(*pair, self.least_norm) for pair in pairs]
        for wanted, expected in enumerate(self.expected[1:] if each_alone and len(self.inputs) > 1 else ()):
            inputs = [x.detach().requires_grad_(i == wanted) for i, x in enumerate(self.inputs)]
            errors.append(relative_error(results(route, inputs, self.grad)[1], expected, self.least_norm))
        return Comparison(errors[0], max(errors[1:], default=0), self.tolerances)


def expected_results(route: Route, inputs: Sequence[Tensor], grad: Tensor | None, in_float64: bool) -> list[Tensor]:
    if in_float64:
        inputs, grad = [wide(x) for x in inputs], None if grad is None else wide(grad)
    return [x.detach() for x in results(Through("reference", route), inputs, grad)]
