"""`freqdg check`."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import product

import torch

from freqdg.errors import BackendError, UserError
from freqdg.ops import dispatch
from freqdg.ops.native import engine
from freqdg.ops.probe import summary, times
from freqdg.ops.record import OPS, Case
from freqdg.ops.verify import Comparer, Through
from freqdg.training.device import choose_device, device_name

_ROW = "{:<52} {:<9} {:<8} {:>12} {:>14} {:>7} {:>8}  {}"


def trials(device: torch.device) -> Iterator[tuple[Case, str]]:
    """Each op's examples in each dtype, with each back end that has a kernel for it."""
    for op in sorted(OPS.values(), key=lambda op: not op.has_backward):
        dtypes = (torch.float32, *[torch.complex64] * op.takes_complex, torch.bfloat16, torch.float16)
        for (shapes, options), dtype, backend in product(op.examples, dtypes, dispatch.kernels_for(device)):
            if not op.cpu_float32_only or (device.type, dtype) == ("cpu", torch.float32):
                yield Case(op.name, shapes, options, dtype), backend


def _cells(case: Case, backend: str, device: torch.device) -> list[str]:
    kernel = Through(backend, case)
    result = Comparer.of(case, device, in_float64=True).compare(kernel)
    best = times(case, {backend: kernel, "plain": case.plain}, device)
    return [
        *(f"{result.output_error:.1e}", f"{result.gradient_error:.1e}" if case.record.has_backward else "-"),
        *(f"{1e3 * best[backend]:.2f}", f"{best['plain'] / best[backend]:.1f}x"),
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
    print("Errors are against float64. Times include any backward, and the speed-up is over plain PyTorch.")
    return int(not all(passed))
