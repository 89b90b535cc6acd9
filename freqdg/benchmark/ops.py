"""One row of a table: every contender checked, then timed in turn."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from freqdg.benchmark.measure import captured, peak_mib, percentiles, tensor_peak_mib
from freqdg.benchmark.peers import KERNELS, OURS, Contender, contenders
from freqdg.errors import BackendError
from freqdg.ops import dispatch, spectral_filter
from freqdg.ops.clock import one_thread
from freqdg.ops.masks import negative_axes
from freqdg.ops.record import Case
from freqdg.ops.verify import Comparer, Route, results

# A peer may be far less accurate than freqdg promises and still be timed, but it must compute the same thing.
_PEER_TOLERANCES = 0.1, 0.1

Row = dict[str, Any]
Inputs = tuple[list[Tensor], Tensor | None]


def _forward(route: Route, sets: list[Inputs]) -> None:
    with torch.no_grad():
        for inputs, _ in sets:
            route(*inputs)


def _both(route: Route, sets: list[Inputs]) -> None:
    for inputs, grad in sets:
        results(route, inputs, grad)


def _next(run: Callable[[Route, list[Inputs]], None], route: Route, turns: Iterator[list[Inputs]]) -> None:
    run(route, next(turns))


def _copy(x: Tensor) -> Tensor:
    """A module keeps its own parameters."""
    return x if isinstance(x, torch.nn.Parameter) else x.detach().clone().requires_grad_(x.requires_grad)


def _rotation(inputs: list[Tensor], grad: Tensor | None) -> list[Inputs]:
    """On a GPU, enough copies that none is still in L2 when its turn comes again."""
    if not inputs[0].is_cuda:
        return [(inputs, grad)]
    count = 2 * torch.cuda.get_device_properties(inputs[0].device).L2_cache_size // sum(x.nbytes for x in inputs) + 1
    return [(list(map(_copy, inputs)), None if grad is None else grad.clone()) for _ in range(min(max(count, 2), 64))]


def _checked(label: str, entrants: list[Contender], comparer: Comparer) -> Row:
    """Each contender's (output, gradient) errors, why any is left out, and the back ends that freqdg took."""
    errors, excluded, backends = {}, {}, set()
    for entrant in entrants:
        try:
            with dispatch.observe(lambda _, name, ours=entrant.name == OURS: backends.update([name] * ours)):  # type: ignore[misc]
                found = comparer.compare(entrant.function, each_alone=False)
        except Exception as error:  # Triton's compiler has kinds of its own
            if entrant.name == OURS:
                raise
            excluded[entrant.name] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        if entrant.name not in (OURS, *KERNELS):
            found = replace(found, tolerances=_PEER_TOLERANCES)
        if found.passed:
            errors[entrant.name] = [float(f"{e:.2g}") for e in (found.output_error, found.gradient_error)]
        elif entrant.name == OURS:
            raise BackendError(f"{label}: freqdg is wrong, with {found}")
        else:
            excluded[entrant.name] = str(found)
    return {"backend": "+".join(sorted(backends)), "errors": errors, "excluded": excluded}


def measure(label: str, entrants: list[Contender], comparer: Comparer, thorough: bool) -> Row:
    """Without `thorough`: any backward is included, and there are no graphs and no figures for memory."""
    device, dtype = comparer.inputs[0].device, str(comparer.inputs[0].dtype).removeprefix("torch.")
    row: Row = {"case": label, "dtype": dtype, **_checked(label, entrants, comparer)}
    entrants, sets = [e for e in entrants if e.name in row["errors"]], _rotation(comparer.inputs, comparer.grad)

    budget = 3 if thorough and device.type == "cpu" else 0.3
    directions = {"forward": _forward, "both": _both} if thorough and comparer.grad is not None else {"both": _both}
    for direction, run in directions.items():
        turns = cycle([one] for one in sets)
        calls = {e.name: partial(_next, run, e.function, turns) for e in entrants}
        with one_thread():
            row[direction] = {"ms": (times := percentiles(calls, device, budget))}
        if thorough and device.type == "cuda" and direction == "both":
            row[direction]["handed_over_ms"] = percentiles(calls, device, budget)
        if thorough and device.type == "cuda":  # a peer that cannot be captured competes as it is
            graphs = {e.name: captured(partial(run, e.function, sets)) for e in entrants if e.capturable}
            replays = percentiles(graphs, device, budget) if graphs else {}
            row[direction]["graph_ms"] = times | {name: [t / len(sets) for t in ms] for name, ms in replays.items()}
    if thorough:  # freqdg and ducc0 allocate outside torch, so they are charged for every page that they touch
        by_pages = (OURS, "ducc0") if sys.platform == "linux" else ()
        gauges = {e.name: peak_mib if e.name in by_pages else tensor_peak_mib for e in entrants}
        row["peak_mib"] = {e.name: gauges[e.name](partial(_both, e.function, sets[:1]), device) for e in entrants}
    return row


def least_work(case: Case) -> dict[str, dict[str, float]]:
    """Each array moves once in each pass that needs it, and nothing is recomputed."""
    ghosts = case.ghosts()
    with FlopCounterMode(display=False) as counter:
        out = case(*ghosts)
        forward = counter.get_total_flops()
        torch.autograd.grad(out, ghosts, out)
    moved = sum(x.nbytes for x in ghosts)
    return {
        "forward": {"bytes": moved + out.nbytes, "operations": forward},
        "both": {"bytes": 3 * moved + 2 * out.nbytes, "operations": counter.get_total_flops()},
    }


def _with_hermitian_mask(case: Case, inputs: list[Tensor]) -> list[Tensor]:
    """On which every FFT library agrees."""
    (x, mask), gain = inputs, case.options.get("gain")
    if case.options.get("modes"):  # not every mode has its mirror image, and such a peer may be left out on a GPU
        return inputs
    axes = negative_axes(x, case.options["dim"])
    factors = mask.detach().cpu() + 0j if gain else torch.view_as_complex(mask.detach().cpu())
    factors = torch.fft.rfftn(torch.fft.irfftn(factors, [x.shape[axis] for axis in axes], axes), dim=axes)
    return [x, (factors.real if gain else torch.view_as_real(factors)).contiguous().to(x.device).requires_grad_()]


def measure_case(case: Case, device: torch.device, thorough: bool, compiled: bool = True) -> Row:
    """Without `thorough`, eager PyTorch is the only peer."""
    inputs = case.inputs(device)
    inputs = _with_hermitian_mask(case, inputs) if case.record.function is spectral_filter else inputs
    comparer = Comparer.of(case, device, in_float64=True, inputs=inputs)
    row = measure(case.label, contenders(case, device, thorough, compiled), comparer, thorough)
    return row | {name: row[name] | work for name, work in least_work(case).items() if name in row}
