"""Trying a kernel beside the reference on seeded inputs of a call's shape: is it right, and is it faster?"""

import math
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from subprocess import CalledProcessError
from typing import Any

import torch

from freqdg.errors import is_out_of_memory
from freqdg.ops import dispatch, verdicts
from freqdg.ops.clock import Call, device_seconds, in_turn, one_thread
from freqdg.ops.record import Case, Op, allows_tf32
from freqdg.ops.verify import Comparer, Route, Through, results

# A probe's inputs and output have about this many elements each: enough to fill a GPU, and little of its memory.
ELEMENTS, _MOST_SAMPLES = 1 << 22, 4096

_found: dict[tuple[torch.device, str], Any] = {}
_reported: set[tuple[str, str]] = set()


class Unknown(Exception):
    """There is no verdict, and this is no time to probe."""


def _is_transient(error: Exception) -> bool:
    """A lack of memory or of disk says nothing of the kernel. Nor does the C compiler behind Triton's launchers."""
    return is_out_of_memory(error) or isinstance(error, (OSError, CalledProcessError)) or "C compiler" in str(error)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:500]}"


def _apart(work: Callable[[], Any], device: torch.device) -> Any:
    """On a new thread, which has none of the caller's modes: autocast, inference, torch.func, saved-tensor hooks."""

    def run() -> Any:
        dispatch.hide_thread()
        # The caller may be autograd's own thread for this device, so the backward cannot wait for that.
        with (
            torch.cuda.device(device if device.type == "cuda" else -1),
            one_thread(),
        ):
            return work()

    with ThreadPoolExecutor(1, "freqdg-probe") as pool:
        return pool.submit(run).result()


def _fault(case: Case, kernel: str, device: torch.device) -> str:
    """Empty if there is none."""
    comparer = Comparer.of(case, device, in_float64=False)
    try:
        comparison = comparer.compare(Through(kernel, case))
    except Exception as error:  # compilers and drivers raise all kinds
        if _is_transient(error):
            raise
        return f"fails ({summary(error)})"
    return "" if comparison.passed else f"is wrong, with {comparison}"


def _calls(case: Case, routes: Mapping[str, Route], device: torch.device) -> dict[str, Call]:
    inputs, grad = case.inputs(device), case.gradient(device)
    return {name: partial(results, route, inputs, grad) for name, route in routes.items()}


def _best(calls: Mapping[str, Call], device: torch.device) -> dict[str, float]:
    return {name: min(samples) for name, samples in in_turn(calls, device, 0, least_rounds=3, lost_at=4).items()}


def times(case: Case, routes: Mapping[str, Route], device: torch.device) -> dict[str, float]:
    """Forward and backward. Each route keeps its best, since other work can only add."""
    with one_thread():
        return _best(_calls(case, routes, device), device)


class Probe:
    """The verdicts on a call's op, device, dtype and shape. Each is reached once, and holds for every batch size."""

    def __init__(self, op: Op, arguments: tuple[Any, ...], may_run: bool) -> None:
        self.case = case = Case.observed(op, arguments).with_batch(1)
        self.device, self.batch, self.may_run = arguments[0].device, len(arguments[0]), may_run
        self.label = f"{op.name} {' '.join(str(list(shape)) for shape in case.shapes)}{case.deciding}, {case.dtype}"
        data = [shape for name, shape in zip(op.inputs, case.shapes, strict=True) if name not in op.shared]
        samples = ELEMENTS // int(max(map(math.prod, (*data, op.describe(*arguments)[0][0][1:]))))
        self.full = 1 << (min(max(samples, 2), _MOST_SAMPLES).bit_length() - 1)

    def is_right(self, kernel: str) -> bool:
        def judge() -> str:  # on an odd batch, which fills no tile
            case = self.case.with_batch(max(self.full - 1, 2))
            fault = _fault(case, kernel, self.device)
            if not fault and case.record.has_signed_path(case.shapes):
                return _fault(replace(case, signed=True), kernel, self.device)
            return fault

        def report(fault: str) -> None:
            if fault:
                advice = f"Please report this. Deleting {verdicts.folder()} gives it another try"
                self._warn(kernel, f"the {kernel} kernel {fault}. {advice}")

        return self._verdict(kernel, judge, report) == ""

    def fastest(self, kernels: list[str]) -> str:
        """One sample and the probe's batch are timed, and a line joins them. Launches often decide both, so a larger
        batch adds only the time that the device was busy.
        """
        backends = ["reference", *kernels]

        def judge() -> list[dict[str, float]]:
            cases = (self.case.with_batch(batch) for batch in (1, self.full))
            one, full = (_calls(case, {name: Through(name, case) for name in backends}, self.device) for case in cases)
            whole = _best(full, self.device)
            busy = {name: device_seconds(call, self.device, whole[name]) for name, call in full.items()}
            return [_best(one, self.device), whole, busy]

        if (timed := self._verdict(" or ".join(backends), judge)) is None:
            return "reference"
        share = (min(self.batch, self.full) - 1) / (self.full - 1)
        weights = 1 - share, share, max(self.batch / self.full - 1, 0)
        return min(backends, key=lambda name: sum(w * found[name] for w, found in zip(weights, timed, strict=True)))

    def _verdict(self, subject: str, judge: Callable[[], Any], report: Callable[[Any], None] = lambda _: None) -> Any:
        """From this process, else from the disk, else from `judge`. None if the probe itself could not run."""
        key = self.device, f"{subject}: {self.label}{', TF32' * allows_tf32(self.device)}"
        if key in _found:
            return _found[key]
        verdict = verdicts.read(*key)
        if verdict is None and not self.may_run:
            raise Unknown
        if verdict is None:
            if self.device.type == "cuda":  # the caller's work must not be timed, nor its errors blamed on a kernel
                torch.cuda.synchronize(self.device)
            with verdicts.exclusive(*key):
                verdict = verdicts.read(*key)  # this may have waited for another process's probe
                verdict = self._reach(key[1], judge, report) if verdict is None else verdict
        _found[key] = verdict
        return verdict

    def _reach(self, question: str, judge: Callable[[], Any], report: Callable[[Any], None]) -> Any:
        try:
            verdict = _apart(judge, self.device)
        except Exception as error:
            self._warn("probe", f"its kernels could not be tried ({summary(error)})")
            return None
        verdicts.write(self.device, question, verdict)
        report(verdict)
        return verdict

    def _warn(self, subject: str, reason: str) -> None:
        """Once for an op, however many of its shapes are affected."""
        if (key := (self.case.op, subject)) not in _reported:
            _reported.add(key)
            message = f"freqdg takes another route for {self.label}, on {self.device}: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
