"""`auto` on a GPU: a kernel serves a call only once it has been found right, and faster than the reference."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from freqdg.errors import BackendError
from freqdg.ops.record import OPS, Op


class _Call(NamedTuple):
    """All that a choice depends on, in a form that is quick to make and to look up."""

    op: str
    device: torch.device
    dtype: torch.dtype
    sizes: tuple[Any, ...]  # each tensor's shape, then the deciding options
    precision: str
    deterministic: bool


_settled: dict[_Call, str] = {}
_ledgers: list[dict[str, str]] = []
_thread = threading.local()
plans: dict[Any, Any] = {}  # plan.py's, which rest on these choices


def forget() -> None:
    _settled.clear()
    plans.clear()


def settings() -> tuple[str, bool]:
    """Those of torch's that a choice depends on: the precision of products, and whether to be deterministic."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul"), torch._C._get_deterministic_algorithms()


@contextmanager
def remembered(choices: dict[str, str]) -> Iterator[None]:
    """Adds each choice, on any thread, to `choices`, where it holds for every batch size.

    Those already there stand, unless the kernel is wrong on this machine.
    """
    _ledgers.append(choices)
    forget()
    try:
        yield
    finally:
        _ledgers.pop()
        forget()


@contextmanager
def without_probes() -> Iterator[None]:
    _thread.tracing = True
    try:
        yield
    finally:
        _thread.tracing = False


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_lasting(name: str, device: torch.device) -> bool:
    """Whether a choice will hold. The reference may stand in for a probe, and a capture takes any kernel."""
    return name != "reference" and not _is_capturing(device)


def _is_tracing() -> bool:
    return getattr(_thread, "tracing", False) or torch.compiler.is_compiling() or is_fx_symbolic_tracing()


def _choose(call: _Call, arguments: tuple[Any, ...], kernels: dict[str, bool], needs_kernel: bool) -> str:
    from freqdg.ops.probe import Probe, Unknown  # it calls the ops, which call this module

    probe = Probe(OPS[call.op], arguments, may_run=not (_is_capturing(call.device) or _is_tracing()))
    right = (name for name in kernels if probe.is_right(name))
    ledger = _ledgers[-1] if _ledgers else {}
    try:
        if needs_kernel:
            return next(right, "reference")
        if (name := ledger.get(probe.label)) != "reference" and not (name in kernels and probe.is_right(name)):
            name = next(right, "reference")
            if name != "reference" and not call.deterministic:
                rivals = [other for other in kernels if other != name and kernels[other] and probe.is_right(other)]
                name = probe.fastest([name, *rivals])
    except Unknown:
        return "reference"
    _settled[call] = ledger[probe.label] = name
    return name


def earned(op: Op, arguments: tuple[Any, ...], kernels: Iterable[tuple[str, bool]], waits: bool) -> str:
    """The back end for a call. `kernels` accept it, usually fastest first, each with whether it may win after all.

    The others are tried only in place of a wrong one, since compiling them can take half a minute.
    """
    x: Tensor = arguments[0]
    sizes = (*(a.shape for a in arguments if isinstance(a, Tensor)), *op.deciding_options(arguments).values())
    call = _Call(op.name, x.device, x.dtype, sizes, *settings())
    name = _settled.get(call)
    if name in (None, "reference") and waits and _is_capturing(x.device):
        name = _choose(call, arguments, dict(kernels), needs_kernel=True)  # a slower kernel is better than none
        if name == "reference":
            raise BackendError(
                f"{op.name}: a CUDA graph cannot capture this call. PyTorch's route waits for the GPU, and no kernel "
                "has been found right for it. Run the call once before capturing; if this error stays, keep it out "
                "of the graph"
            )
    return name or _choose(call, arguments, dict(kernels), needs_kernel=False)


def without_batch(sizes: Sequence[Any]) -> list[Any]:
    """Shapes and options, end to end, for an op whose first input alone has a batch."""
    return [n for size in sizes for n in (size if isinstance(size, tuple) else (size,))][1:]


def is_settled_on_kernels(op: str, device: torch.device, dtype: torch.dtype, sizes: list[int]) -> bool:
    """Whether such calls have been made, and all went to a kernel. `sizes` are from `without_batch`."""
    names = {
        name
        for call, name in list(_settled.items())
        if call[:3] == (op, device, dtype) and without_batch(call.sizes) == sizes
    }
    return bool(names) and "reference" not in names
