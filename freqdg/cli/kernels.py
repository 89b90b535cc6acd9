"""`freqdg check`."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

import torch

from freqdg.errors import BackendError, UserError
from freqdg.ops.native import engine
from freqdg.ops.probe import summary, times
from freqdg.ops.verify import Case, Comparer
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


_ROW = "{:<46} {:<9} {:<8} {:>12} {:>14} {:>7} {:>8}  {}"


def trials(device: torch.device) -> Iterator[tuple[Case, str]]:
    """Each case in each dtype, with each back end that has a kernel for it."""
    for case in CASES:
        solves = case.op == "low_rank_project"
        for dtype in (torch.float32, *[torch.complex64] * solves, torch.bfloat16, torch.float16):
            for backend in ["native"] if device.type == "cpu" else ["triton", *["native"] * solves]:
                yield replace(case, dtype=dtype), backend


def _cells(case: Case, backend: str, device: torch.device) -> list[str]:
    result = Comparer.of(case, device, in_float64=True).compare(backend)
    best = times(case, [backend, "reference"], device)
    return [
        *(f"{result.output_error:.1e}", "-" if case.augments else f"{result.gradient_error:.1e}"),
        *(f"{1e3 * best[backend]:.2f}", f"{best['reference'] / best[backend]:.1f}x"),
        "ok" if result.passed else "MISMATCH",
    ]


def check(args: Namespace) -> int:
    device = choose_device(args.device)
    on_cpu = device.type == "cpu"
    if on_cpu and engine.unavailable():
        raise UserError(f"there are no kernels to check: {engine.unavailable()}")
    print(device_name(device) + (f", {engine.current().isa}, {torch.get_num_threads()} threads\n" if on_cpu else "\n"))
    print(_ROW.format("op", "dtype", "back end", "output error", "gradient error", "ms", "speed-up", ""), flush=True)
    passed, declined = [], set()
    for case, backend in trials(device):
        try:
            cells = _cells(case, backend, device)
        except BackendError as error:
            declined.add(str(error))
            continue
        except Exception as error:  # one kernel that does not compile must not hide the others
            cells = [*"----", f"FAILED: {summary(error)}"]
        print(_ROW.format(case.label, str(case.dtype).removeprefix("torch."), backend, *cells), flush=True)
        passed.append(cells[-1] == "ok")
    print("", *sorted(declined), sep="\n")
    if not passed:
        raise UserError("no kernel runs on this device")
    print("Errors are against float64. Times include any backward, and the speed-up is over the reference back end.")
    return int(not all(passed))
