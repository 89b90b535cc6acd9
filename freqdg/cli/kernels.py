"""`freqdg check`."""

import statistics
import time
from argparse import Namespace
from dataclasses import replace

import torch

from freqdg.analysis.text import text_table
from freqdg.errors import UserError
from freqdg.ops import BackendError, dispatch
from freqdg.ops.native import engine
from freqdg.ops.verify import Case, compare
from freqdg.training.hardware import choose_device, device_name

CASES = (
    Case("spectral_filter", ((16, 196, 384), (196, 193, 2))),
    Case("spectral_filter", ((16, 14, 14, 384), (14, 8, 384, 2)), option=(1, 2)),
    Case("spectral_filter", ((8, 3, 224, 224), (224, 113, 2))),
    Case("low_rank_project", ((16, 196, 32),), option=8),
    Case("bilinear_pool", ((16, 256, 7, 7),) * 2),
    Case("bilinear_classify", ((16, 256, 7, 7), (16, 256, 7, 7), (7, 256 * 256))),
    Case("amplitude_mix", ((8, 3, 224, 224), (8, 3, 224, 224), (8,), (8,))),
    Case("frequency_noise", ((8, 3, 224, 224), (8, 224, 113), (8, 224, 113)), option=25),
)


def _seconds(case: Case, backend: str, device: torch.device) -> float:
    """Forward, and backward if there is one: the median, after one call to warm up."""
    inputs, times = case.inputs(device), []
    with dispatch.backend(backend):
        grad = torch.ones_like(case(*inputs))
        for _ in range(6):
            start = time.perf_counter()
            out = case(*inputs)
            if out.requires_grad:
                torch.autograd.grad(out, inputs, grad)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def check(args: Namespace) -> int:
    device = choose_device(args.device)
    on_cpu = device.type == "cpu"
    if on_cpu and engine.unavailable():
        raise UserError(f"there are no kernels to check: {engine.unavailable()}")
    print(
        device_name(device) + (f", {engine.current().isa}, {torch.get_num_threads()} threads\n" if on_cpu else "\n"),
        flush=True,
    )
    cases = [replace(case, dtype=dtype) for case in CASES for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    cases.insert(9, Case("low_rank_project", ((16, 196, 32),), torch.complex64, 8))
    rows, declined = [], set()
    for case in cases:
        for backend in ["native"] if on_cpu else ["triton", *["native"] * (case.op == "low_rank_project")]:
            try:
                result = compare(case, backend, device)
            except BackendError as error:
                declined.add(str(error))
                continue
            ours, reference = _seconds(case, backend, device), _seconds(case, "reference", device)
            errors = f"{result.output_error:.1e}", "-" if case.augments else f"{result.gradient_error:.1e}"
            names = case.label, str(case.dtype).removeprefix("torch."), backend
            rows.append(
                [
                    *names,
                    *errors,
                    f"{1e3 * ours:.2f}",
                    f"{reference / ours:.1f}x",
                    "ok" if result.passed else "MISMATCH",
                ]
            )
    header = ["op", "dtype", "back end", "output error", "gradient error", "ms", "speed-up", ""]
    print(text_table(header, rows, left=3), *sorted(declined), sep="\n")
    if not rows:
        raise UserError("no kernel runs on this device")
    print("Errors are against float64. Times include any backward, and the speed-up is over the reference back end.")
    return int(any(row[-1] != "ok" for row in rows))
