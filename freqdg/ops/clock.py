"""Timing a call on either kind of device."""

import time
from collections.abc import Callable

import torch

Call = Callable[[], object]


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
