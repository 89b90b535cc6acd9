"""Handing checked arguments to a back end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.record import Op


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def dense(x: Tensor) -> Tensor:
    """GPU kernels load whole vectors, and Triton would compile other code, which no probe has seen."""
    x = x.contiguous()
    return x.clone() if x.is_cuda and x.data_ptr() % 16 else x


def _run(op: Op, backend: str, name: str, tensors: Sequence[Any], rest: Sequence[Any]) -> Any:
    module, first = dispatch.implementation(backend, op.module, tensors[0].is_cuda), name == "backward"
    if backend == "reference":
        given = list(tensors)
    elif strided := module.__dict__.get("STRIDED"):
        given = [x if first <= i < first + strided else dense(x) for i, x in enumerate(tensors)]
    else:
        given = list(map(dense, tensors))
    function, arguments = getattr(module, name), op.for_back_end((*given, *rest), first)
    if backend != "reference":
        return function(*arguments)
    # Under a dispatch mode (a FLOP counter, compiled code's first run) PyTorch ignores lazy conjugation inside a
    # kernel. The reference needs it back, and needs autocast off.
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Conjugate, False), exclude(keys.Negative, False), torch._C._DisableAutocast():
        return function(*arguments)


def run_forward(op: Op, backend: str, inputs: Sequence[Tensor], options: Sequence[Any]) -> tuple[Tensor, ...]:
    return as_tuple(_run(op, backend, "forward" if op.has_backward else op.name, inputs, options))


def run_backward(
    op: Op, backend: str, tensors: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool]
) -> Sequence[Tensor | None]:
    """`tensors` are the gradient, the inputs and the kept outputs."""
    return _run(op, backend, "backward", tensors, (*options, [*needs, *[False] * op.lacks_last]))[: len(op.inputs)]
