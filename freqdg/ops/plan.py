"""The short way to a kernel, for a call that nothing traces, transforms or intercepts.

Checks, views, the dispatcher and the choice of a back end take longer than most GPU kernels. So such a call is one
autograd node, with its views inside, and a call like an earlier one starts from that one's plan.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from freqdg.ops import choice, dispatch
from freqdg.ops.calling import is_plain
from freqdg.ops.record import Op
from freqdg.ops.running import as_tuple, dense, run_backward, run_forward

F = TypeVar("F", bound=Callable[..., Any])
Shape = Sequence[int]

_MOST_PLANS = 4096
_CONSTANTS = (bool, int, float, tuple, type(None))
_thread = threading.local()


def reshaped(tensors: Sequence[Tensor], shapes: Sequence[Shape] | None) -> Sequence[Tensor]:
    return tensors if shapes is None else [x.reshape(*shape) for x, shape in zip(tensors, shapes, strict=True)]


def _layouts(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(x.shape, x.dtype, x.device) for x in tensors]


def _forward(ctx: Any, plan: "Plan", *inputs: Tensor) -> Tensor:
    outputs = plan.forward(inputs)
    ctx.plan = plan
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *[outputs[index] for index in plan.op.kept_indices])
    return outputs[0]


@cache
def _node(name: str) -> Callable[..., Tensor]:
    """Named for profiles and error messages. Function.apply only prepares for torch.func, so it is passed over."""
    backward = staticmethod(lambda ctx, grad: ctx.plan.backward(grad, ctx.saved_tensors, ctx.needs_input_grad[1:]))
    function = type(
        f"freqdg::{name}", (torch.autograd.Function,), {"forward": staticmethod(_forward), "backward": backward}
    )
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


class Plan:
    """A call of an op, checked and given a back end. It holds no tensor, and returns the first output.

    Args:
        arguments: the op's. No input is empty.
        shapes: what the op reads the inputs as, or None for their own. If it keeps no output, the result then has the
            first input's own shape.
        differentiable: the registered backward, from (tensors, options, needs, the requested back end).
    """

    def __init__(self, op: Op, arguments: Sequence[Any], shapes: Sequence[Shape] | None, differentiable: Any) -> None:
        inputs, self.op, self.count = arguments[: len(op.inputs)], op, len(op.inputs)
        self.options, self.requested, self.differentiable = arguments[self.count : -1], arguments[-1], differentiable
        self.shapes, self.layouts, self.node = shapes, _layouts(inputs), _node(op.name)
        self.own_shapes = None if shapes is None else [tuple(x.shape) for x in inputs]
        self.out_shape = None if shapes is None or op.kept else tuple(inputs[0].shape)
        with torch.no_grad():
            seen = (*reshaped(inputs, shapes), *self.options)
        self.op_shape = tuple(op.describe(*seen)[0][0])
        self.backend = dispatch.resolve(op, self.requested, seen)
        bind = vars(dispatch.implementation(self.backend, op.module, inputs[0].is_cuda)).get("bind")
        self.bound, self.backward_name = bind and bind(*op.for_back_end(seen)), f"{op.name}_backward"

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        if self.op.has_backward and torch.is_grad_enabled():
            return self.node(self, *inputs)
        return self.forward(inputs)[0]

    def forward(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        dispatch.report(self.op.name, self.backend)
        if self.bound:
            return as_tuple(self.bound[0](*map(dense, inputs)))
        with torch._C._AutoDispatchBelowADInplaceOrView():
            inputs = reshaped(inputs, self.shapes)
            outputs = [x.contiguous() for x in run_forward(self.op, self.backend, inputs, self.options)]
            return outputs if self.out_shape is None else [outputs[0].view(*self.out_shape)]

    def backward(self, grad: Tensor | None, saved: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * (1 + self.count)
        is_short = not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and is_plain((grad,))
        if not is_short or _layouts(saved[: self.count]) != self.layouts:
            return self._backward(grad, saved, needs, self._registered)
        dispatch.report(self.backward_name, self.backend)
        if self.bound:
            return None, *self.bound[1](dense(grad), *map(dense, saved), needs=needs)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self._backward(grad, saved, needs, self._direct)

    def _backward(self, grad: Tensor, saved: Sequence[Tensor], needs: Sequence[bool], route: Any) -> tuple[Any, ...]:
        if self.own_shapes is None:
            return None, *route((grad, *saved), needs)
        inputs = reshaped(saved[: self.count], self.shapes)
        grads = route((grad.reshape(*self.op_shape), *inputs, *saved[self.count :]), needs)
        return None, *[g if g is None else g.view(*shape) for g, shape in zip(grads, self.own_shapes, strict=True)]

    def _direct(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
        grads = run_backward(self.op, self.backend, tensors, self.options, needs)
        return [g if g is None else g.contiguous() for g in grads]

    def _registered(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
        return self.differentiable(tensors, self.options, needs, self.requested)


def run_planned(plan: Plan, inputs: Sequence[Tensor]) -> Tensor:
    out = plan(inputs)
    if (calls := getattr(_thread, "calls", None)) is not None:
        calls.append((plan, inputs, out))
    return out


def keeps_plans(function: F) -> F:
    """For a function of tensors and then constants, whose work depends on no tensor's values.

    Where it only hands its tensors to a kernel and returns the result, later calls of the same form skip it.
    """

    def first_call(key: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        outer, _thread.calls = getattr(_thread, "calls", None), (calls := [])  # type: ignore[var-annotated]
        try:
            result = function(*arguments, **options)
        finally:
            _thread.calls = outer
        for plan, inputs, out in calls[:1]:
            rest = (*arguments[plan.count :], *options.values())
            is_all = out is result and list(map(id, inputs)) == list(map(id, arguments[: plan.count]))
            if is_all and all(type(x) in _CONSTANTS for x in rest) and choice.is_lasting(plan.backend, out.device):
                if len(choice.plans) >= _MOST_PLANS:
                    choice.plans.clear()
                choice.plans[key] = plan
        return result

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not is_plain((*arguments, *options.values())):
            return function(*arguments, **options)
        form = [
            (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else (x, type(x))
            for x in (*arguments, *options.values())
        ]
        key = (function, dispatch.requested(), *choice.settings(), *options, *form)
        try:
            plan = choice.plans.get(key)
        except TypeError:  # a list of axes
            return function(*arguments, **options)
        return first_call(key, arguments, options) if plan is None else plan(arguments[: plan.count])

    return call  # type: ignore[return-value]
