"""One row of the op tables: every contender checked, then timed in turn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.cases import least_work, make_inputs
from bench.measure import captured, in_turn, peak_mib, tensor_peak_mib
from bench.peers import KERNELS, OURS, Contender, contenders
from freqdg.ops import dispatch
from freqdg.ops.clock import Call
from freqdg.ops.verify import Case, expected_results, relative_error

# A peer may be far less accurate than freqdg promises and still be timed, but it must compute the same thing.
PEER_TOLERANCE = 0.1


def _forward(function: Callable[..., Tensor], sets: list[list[Tensor]]) -> None:
    with torch.no_grad():
        for *inputs, _ in sets:
            function(*inputs)


def _both(function: Callable[..., Tensor], sets: list[list[Tensor]]) -> None:
    for *inputs, grad in sets:
        torch.autograd.grad(function(*inputs), inputs, grad)


def _rotation(tensors: list[Tensor], device: torch.device) -> list[list[Tensor]]:
    """On a GPU, enough copies that none is still in L2 when its turn comes again."""
    if device.type != "cuda":
        return [tensors]
    count = 2 * torch.cuda.get_device_properties(device).L2_cache_size // sum(x.nbytes for x in tensors) + 1
    return [
        [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors] for _ in range(min(max(count, 2), 64))
    ]


def _checked(
    case: Case, entrants: list[Contender], inputs: list[Tensor], grad: Tensor
) -> tuple[dict[str, Any], dict[str, str]]:
    """Each contender's (output, gradient) errors, and why any is left out."""
    expected, errors, excluded = expected_results(case, inputs, grad), {}, {}
    for entrant in entrants:
        try:
            out = entrant.function(*inputs)
            results = [out, *torch.autograd.grad(out, inputs, grad)]
        except Exception as error:  # Triton's compiler has kinds of its own
            if entrant.name == OURS:
                raise
            excluded[entrant.name] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        first, *rest = (relative_error(*pair) for pair in zip(results, expected, strict=True))
        limits = case.tolerances(grad.device) if entrant.name in (OURS, *KERNELS) else (PEER_TOLERANCE,) * 2
        if first <= limits[0] and max(rest) <= limits[1]:
            errors[entrant.name] = [float(f"{e:.2g}") for e in (first, max(rest))]
        elif entrant.name == OURS:
            raise SystemExit(f"{case.label}: freqdg is wrong, with errors of {first:.1e} and {max(rest):.1e}")
        else:
            excluded[entrant.name] = f"errors of {first:.1e} and {max(rest):.1e}"
    return errors, excluded


def gauge_memory(entrants: list[Contender], sets: list[list[Tensor]], device: torch.device) -> dict[str, float]:
    """freqdg and ducc0 allocate outside torch, so they are charged for every page that they touch."""
    gauges = {OURS: peak_mib, "ducc0": peak_mib}
    return {e.name: gauges.get(e.name, tensor_peak_mib)(partial(_both, e.function, sets), device) for e in entrants}


def measure_case(case: Case, device: torch.device, thorough: bool) -> dict[str, Any]:
    """Without `thorough`: forward + backward only, no torch.compile and no graphs."""
    inputs, backends = make_inputs(case, device), set()
    with dispatch.observe(lambda _, name, __: backends.add(name)):
        grad = torch.randn_like(case(*inputs))
    entrants = contenders(case, device, compiled=thorough)
    errors, excluded = _checked(case, entrants, inputs, grad)
    entrants, sets = [e for e in entrants if e.name in errors], _rotation([*inputs, grad], device)
    row: dict[str, Any] = {
        "case": case.label,
        "dtype": str(case.dtype).removeprefix("torch."),
        "backend": "+".join(sorted(backends)),
        "errors": errors,
        "excluded": excluded,
        "gradient_mib": round(sum(x.nbytes for x in inputs) / 2**20, 1),
    }

    def per_call(calls: dict[str, Call]) -> dict[str, list[float]]:
        return {
            name: [t / len(sets) for t in times]
            for name, times in in_turn(calls, device, 4 if thorough else 0.5).items()
        }

    for direction, run in {"forward": _forward, "both": _both}.items() if thorough else {"both": _both}.items():
        calls: dict[str, Call] = {e.name: partial(run, e.function, sets) for e in entrants}
        row[direction] = dict(zip(("bytes", "operations"), least_work(case, direction == "both"), strict=True))
        row[direction]["ms"] = per_call(calls)
        if thorough and device.type == "cuda":  # a peer that cannot be captured competes as it is
            row[direction]["graph_ms"] = per_call(
                calls | {e.name: captured(calls[e.name]) for e in entrants if e.capturable}
            )
    row["peak_mib"] = gauge_memory(entrants if thorough else entrants[:1], sets[:1], device)
    return row
