"""Timing calls on either kind of device."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

Call = Callable[[], object]

_SECONDS_A_SAMPLE = 0.01
_CYCLES_TO_HOLD_A_SECOND = 6e9  # a few times any GPU's clock, since a host's pace varies


def one_thread() -> AbstractContextManager[Any]:
    """Autograd hands a GPU's backward to another thread. A model pays for that once a step, not once an op, and on a
    virtual machine the handover can take longer than the op.
    """
    return torch.autograd.set_multithreading_enabled(False)


def seconds(call: Call, device: torch.device, repeats: int = 1) -> float:
    """Per call. On a GPU it is the time between two events, so it includes any wait for the host's launches."""
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - began) / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream(device)
    torch.cuda.synchronize(device)
    start.record(stream)
    for _ in range(repeats):
        call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def device_seconds(call: Call, device: torch.device, whole: float) -> float:
    """Of a call's `whole` time, how long a GPU is busy: it is held back until the host has made its launches."""
    if device.type != "cuda":
        return whole
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(whole * _CYCLES_TO_HOLD_A_SECOND))
    start.record()
    call()
    end.record()
    end.synchronize()
    return min(start.elapsed_time(end) / 1e3, whole)


def in_turn(
    calls: Mapping[str, Call], device: torch.device, budget: float, least_rounds: int = 5, lost_at: float = math.inf
) -> dict[str, list[float]]:
    """Each call's seconds in every round. They alternate for about `budget` seconds, so that they share any drift.

    One that starts `lost_at` times slower than the fastest is timed only once.
    """
    for call in calls.values():
        call()
    rough = {name: seconds(call, device) for name, call in calls.items()}
    close = [name for name in calls if rough[name] < lost_at * min(rough.values())]
    repeats = {name: min(max(int(_SECONDS_A_SAMPLE / rough[name]), 1), 50) for name in close}
    rounds = min(max(int(budget / sum(rough[name] * repeats[name] for name in close)), least_rounds), 40)
    samples = {name: [] if name in close else [rough[name]] for name in calls}
    for name in close * rounds:
        if rough[name] < 0.2:  # let the last contender's threads stop spinning, and its data leave the cache
            seconds(calls[name], device, repeats[name])
        samples[name].append(seconds(calls[name], device, repeats[name]))
    return samples
