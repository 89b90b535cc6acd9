"""Tells torch's FLOP counter about the ops. Importing it would load Triton, so that waits until someone else does."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

_COUNTER = "torch.utils.flop_counter"
_waiting: dict[Any, Callable[..., int]] = {}


def fft_flops(elements: int, length: int) -> float:
    """The usual count for real transforms of `length`, over that many elements in all."""
    return 2.5 * elements * torch._sym_log2(length)  # type: ignore[attr-defined]


def count(op: Any, formula: Callable[..., float]) -> None:
    """`formula` takes the op's arguments, with each tensor as it is."""
    _waiting[op.overloadpacket] = lambda *arguments, out_val: torch.sym_int(formula(*arguments))
    if _COUNTER in sys.modules:
        _hand_over(sys.modules[_COUNTER])


def _hand_over(counter: ModuleType) -> None:
    while _waiting:
        op, formula = _waiting.popitem()
        counter.register_flop_formula(op, get_raw=True)(formula)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _hand_over(run(module) or module)
        return spec


sys.meta_path.insert(0, _Finder)
