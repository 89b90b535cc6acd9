"""Which back end serves a call.

A back end of an op is a module with `forward` and `backward`, or with a function named after an op that has no
backward. The accelerated ones may add `declines`, which returns the reason that they cannot serve the given arguments,
or None. `auto` also asks `is_slow`, and Triton `may_win` against the CUDA module. They get contiguous tensors, but for
the first `STRIDED` inputs. One whose calls are short may add `bind`, from the same arguments to None, or to a `forward`
and a `backward` without the options. Those take tensors of any shape, and give results in those shapes.

On a CPU `auto` takes the native kernel unless it is slow. On a GPU a kernel has to earn the call (`choice.py`).
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from freqdg.errors import BackendError
from freqdg.ops import choice
from freqdg.ops.native import engine
from freqdg.ops.record import Op

BACKENDS = ("auto", "reference", "native", "triton")
KERNEL_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex32})

_PACKAGES = {"reference": "freqdg.ops.reference", "native": "freqdg.ops.native", "triton": "freqdg.kernels"}
_FASTEST_FIRST = {"cpu": ("native",), "cuda": ("native", "triton")}
_TRUSTS_CPU = True

Observer = Callable[[str, str], None]
_observers: list[Observer] = []


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.observed = True


_choice = _Choice()


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; it must be one of {', '.join(BACKENDS)}")
    return name


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Serve this thread's ops with `"auto"`, `"reference"`, `"native"` or `"triton"`.

    A named back end that cannot serve a call raises `BackendError`. A backward uses the back end of its forward.
    """
    previous, _choice.name = _choice.name, _checked(name, "the back end")
    try:
        yield
    finally:
        _choice.name = previous


def requested() -> str:
    """The innermost `backend` block's name, else `FREQDG_BACKEND`, else `"auto"`."""
    return _choice.name or _checked(os.environ.get("FREQDG_BACKEND") or "auto", "FREQDG_BACKEND")


@contextmanager
def observe(observer: Observer) -> Iterator[None]:
    """Call `observer(op, back end)` for each op that runs, on any thread."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def hide_thread() -> None:
    """No observer will see this thread's ops."""
    _choice.observed = False


@cache
def implementation(name: str, module: str, on_gpu: bool = False) -> ModuleType:
    package = "freqdg.ops.cuda" if on_gpu and name == "native" else _PACKAGES[name]
    return import_module(f"{package}.{module}")


@cache
def triton_declines(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    from freqdg.kernels.common import INTERPRETED

    if device.type == "cpu" and INTERPRETED:
        return None
    if device.type != "cuda":
        return f"it needs CUDA tensors (or CPU tensors under TRITON_INTERPRET=1), and these are on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs an NVIDIA GPU from Ampere on, and this is a {torch.cuda.get_device_name(device)}"
    try:
        import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # it compiles its own driver module first, and fails in many ways without a C compiler
        warnings.warn(
            f"freqdg runs unaccelerated on the GPU: Triton cannot start ({error})", RuntimeWarning, stacklevel=2
        )
        return f"Triton cannot start ({error})"
    return None


def kernels_for(device: torch.device) -> list[str]:
    """The accelerated back ends for this kind of device, fastest first."""
    return list(_FASTEST_FIRST.get(device.type, ()))


def _ask(name: str, op: Op, question: str, arguments: tuple[Any, ...]) -> Any:
    answer = vars(implementation(name, op.module, arguments[0].is_cuda)).get(question)
    return answer and answer(*op.for_back_end(arguments))


def _declines(name: str, op: Op, arguments: tuple[Any, ...]) -> str | None:
    first: Tensor = arguments[0]
    if first.dtype not in KERNEL_DTYPES:
        return f"it has no {first.dtype} kernel"
    if op.cpu_float32_only and (name, first.is_cpu, first.dtype) != ("native", True, torch.float32):
        return "the only kernel is native, for float32 on a CPU"
    if name == "native" and first.is_cpu:
        reason = engine.unavailable()
    elif name == "native" and not first.is_cuda:
        reason = f"it needs CPU or CUDA tensors, and these are on {first.device}"
    elif name == "native":
        reason = None
    else:
        reason = triton_declines(first.device)
    return reason or _ask(name, op, "declines", arguments)


def _candidates(op: Op, arguments: tuple[Any, ...]) -> Iterator[tuple[str, bool]]:
    for name in kernels_for(arguments[0].device):
        if not (_declines(name, op, arguments) or _ask(name, op, "is_slow", arguments)):
            yield name, bool(_ask(name, op, "may_win", arguments))


def _automatic(op: Op, arguments: tuple[Any, ...], waits: bool) -> str:
    first: Tensor = arguments[0]
    if not (first.is_cpu and _TRUSTS_CPU):
        return choice.earned(op, arguments, _candidates(op, arguments), waits)
    if engine.unavailable():
        engine.warn_unaccelerated()
        return "reference"
    return "reference" if _declines("native", op, arguments) or _ask("native", op, "is_slow", arguments) else "native"


def resolve(op: Op, name: str, arguments: tuple[Any, ...], backward: bool = False) -> str:
    """The back end that `name` means for a call, from the forward's `arguments`. Their values play no part."""
    if _checked(name, "the back end") == "auto":
        return _automatic(op, arguments, op.waits and not backward)
    if name != "reference" and (reason := _declines(name, op, arguments)):
        raise BackendError(f"{op.name}{'_backward' * backward}: the {name} back end cannot serve this call: {reason}")
    return name


def report(called: str, name: str) -> None:
    for observer in _observers if _choice.observed else ():
        observer(called, name)


def select(op: Op, name: str, arguments: tuple[Any, ...], backward: bool = False) -> str:
    name = resolve(op, name, arguments, backward)
    report(op.name + "_backward" * backward, name)
    return name
