"""Clocks and memory gauges."""

import ctypes
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from freqdg.ops.clock import Call, in_turn, seconds
from freqdg.ops.record import multiplies


def percentiles(calls: Mapping[str, Call], device: torch.device, budget: float) -> dict[str, list[float]]:
    """The 10th, 50th and 90th, in milliseconds."""
    samples = in_turn(calls, device, budget)
    return {name: [float(f"{1e3 * q:.4g}") for q in np.quantile(x, [0.1, 0.5, 0.9])] for name, x in samples.items()}


def captured(call: Call) -> Call:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        call()
    return graph.replay


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_mib(call: Call, device: torch.device) -> float:
    """The most memory in use during the call, above what was in use before it. On the CPU: resident pages, on Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)
    with ThreadPoolExecutor(1) as fresh:  # a new thread, so that the kernels' kept scratch is counted too
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
        fresh.submit(call).result()
        return round((_resident("VmHWM") - before) / 2**20, 1)


def tensor_peak_mib(call: Call, device: torch.device) -> float:
    """The same for tensors alone. Resident pages would charge large temporaries for a fragmented heap too."""
    if device.type == "cuda":
        return peak_mib(call, device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start, and that it found no GPU
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return round(float(np.cumsum([0, *(size for _, size in events)]).max()) / 2**20, 1)


def machine_limits(device: torch.device) -> dict[str, float]:
    """Copy bandwidth in GB/s, the best matrix product in GFLOP/s for each dtype, and the host's pace: microseconds for
    the forward and backward of one negation.
    """

    def best(call: Call) -> float:
        return min(seconds(call, device) for _ in range(12))

    source = torch.ones(1 << 27, device=device)
    target = source.clone()
    limits = {"bandwidth": 2 * source.nbytes / best(lambda: target.copy_(source)) / 1e9}
    one = torch.ones(1, device=device, requires_grad=True)
    limits["host"] = 1e3 * percentiles({"": lambda: torch.autograd.grad(-one, one, one)}, device, 0.2)[""][1]
    side = 8192 if device.type == "cuda" else 2048
    for name in ("float32", "bfloat16") if multiplies(torch.bfloat16, device) else ("float32",):
        x = torch.randn(side, side, device=device).to(getattr(torch, name))
        products: list[Call] = [partial(torch.mm, x, x)]
        if device.type == "cpu" and name == "float32":  # MKL leaves AVX-512 unused on AMD; oneDNN does not
            products.append(partial(torch.nn.functional.linear, x.to_mkldnn(), x.to_mkldnn()))
        limits[name] = 2 * side**3 / min(map(best, products)) / 1e9
    if device.type == "cuda":  # float32 accuracy costs three TF32 products, each at half bfloat16's rate
        limits["float32"] = max(limits["float32"], limits["bfloat16"] / 6)
    return {name: round(value, 1) for name, value in limits.items()}
