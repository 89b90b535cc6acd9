"""Registers an op and its fused backward with PyTorch: kernels, fakes, autograd to any order, vmap, FLOPs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from freqdg.errors import BackendError
from freqdg.ops import dispatch, flops, portable
from freqdg.ops.calling import dispatched, is_plain, with_autograd
from freqdg.ops.checks import check_matches
from freqdg.ops.plan import Plan, Shape, reshaped, run_planned
from freqdg.ops.record import OPS, Op
from freqdg.ops.reference.pieces import is_transformed
from freqdg.ops.running import as_tuple, run_backward, run_forward

_library = torch.library.Library("freqdg", "DEF")


def _as_result(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _transposed(linear: Callable[..., Any], like: Any, values: Any) -> Any:
    """Applies the transpose of a linear function whose argument is shaped as `like`."""
    return torch.func.vjp(linear, like)[1](values)[0]


def _register_vmap(op: Any, shared: list[int], sums_over_batch: Callable[..., bool]) -> None:
    """The mapped axis joins the batch, unless a shared input or its gradient differs along it."""

    def rule(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        size = info.batch_size
        pairs = list(zip(arguments, dims, strict=True))
        if any(dims[i] is not None for i in shared) or sums_over_batch(*arguments):
            calls = [op(*(x if dim is None else x.select(dim, i) for x, dim in pairs)) for i in range(size)]
            outputs = [torch.stack(parts) for parts in zip(*map(as_tuple, calls), strict=True)]
        else:
            merged = list(arguments)
            for i, (x, dim) in enumerate(pairs):
                if isinstance(x, Tensor) and i not in shared:
                    merged[i] = (x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1)
            outputs = [out.unflatten(0, (size, len(out) // max(size, 1))) for out in as_tuple(op(*merged))]
        return _as_result(outputs), _as_result([0] * len(outputs))

    torch.library.register_vmap(op, rule, lib=_library)


def _define(
    name: str, arguments: Sequence[str], results: int, kernel: Callable[..., Any], fake: Any, capturable: bool = True
) -> Any:
    returns = ", ".join(["Tensor"] * results)
    tags = [torch.Tag.pt2_compliant_tag, *([] if capturable else [torch.Tag.cudagraph_unsafe])]
    _library.define(f"{name}({', '.join(arguments)}) -> ({returns})", tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"freqdg::{name}", fake, lib=_library)
    return getattr(torch.ops.freqdg, name).default


def _options(op: Op) -> list[str]:
    return [f"{kind.__name__} {name}" for name, kind in op.options.items()]


def _flops(op: Op, forward: Sequence[Any]) -> tuple[float, float]:
    return op.flops(*forward) if all(x.numel() for x in forward[: len(op.inputs)]) else (0, 0)


def _register_backward(op: Op) -> Callable[..., Any]:
    count = len(op.inputs)
    tensor_count = 1 + count + len(op.kept)

    def of_forward(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return *arguments[1 : 1 + count], *arguments[tensor_count:-2]

    def needed(arguments: tuple[Any, ...]) -> list[bool]:
        return [bool(arguments[-2] >> i & 1) for i in range(count)]

    def check(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[bool]]:
        forward = of_forward(arguments)
        layouts, device = op.describe(*forward), forward[0].device
        check_matches("grad", arguments[0], *layouts[0], device)
        for index, x in zip(op.kept_indices, arguments[1 + count :], strict=False):
            check_matches(op.outputs[index], x, *layouts[index], device)
        return forward, needed(arguments)

    def blank(forward: tuple[Any, ...], needs: list[bool], make: Callable[..., Tensor]) -> Any:
        return _as_result([make(x, x.shape if need else 0) for x, need in zip(forward, needs, strict=False)])

    def kernel(*arguments: Any) -> Any:
        forward, needs = check(arguments)
        if not any(needs) or any(x.numel() == 0 for x in forward[:count]):
            return blank(forward, needs, Tensor.new_zeros)
        backend = dispatch.select(op, arguments[-1], forward, backward=True)
        grads = run_backward(op, backend, arguments[:tensor_count], forward[count:], needs)
        return _as_result([forward[i].new_empty(0) if g is None else g.contiguous() for i, g in enumerate(grads)])

    tensors = [f"Tensor {name}" for name in ("grad", *op.inputs, *op.kept)]
    schema = [*tensors, *_options(op), "int needs", "str backend"]
    defined = _define(f"{op.name}_backward", schema, count, kernel, lambda *a: blank(*check(a), Tensor.new_empty))
    flops.count(defined, lambda *arguments: _flops(op, of_forward(arguments))[1])

    # Higher derivatives differentiate the reference's backward.
    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:tensor_count])
        ctx.save_for_forward(*inputs[:tensor_count])
        ctx.options, ctx.needs = inputs[tensor_count:-2], needed(inputs)

    def pullback(ctx: Any) -> Any:
        saved = ctx.saved_tensors

        def plain(*variables: Tensor) -> tuple[Tensor, ...]:
            grads = run_backward(op, "reference", (*variables, *saved[1 + count :]), ctx.options, ctx.needs)
            return tuple(variables[1 + i].new_empty(0) if g is None else g for i, g in enumerate(grads))

        return torch.func.vjp(plain, *saved[: 1 + count])

    def vjp(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (*pullback(ctx)[1](grads), *[None] * (len(schema) - 1 - count))

    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        grads, linear = pullback(ctx)
        return _as_result(_transposed(linear, grads, tangents[: 1 + count]))

    shared = [op.inputs.index(name) for name in op.shared]
    _register_vmap(defined, [1 + i for i in shared], lambda *arguments: any(needed(arguments)[i] for i in shared))
    registered = with_autograd(defined, _library, setup, vjp, jvp)

    def call(tensors: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool], backend: str) -> list[Any]:
        kept = [x.detach() if torch.is_grad_enabled() else x for x in tensors[1 + count :]]
        bits = sum(need << i for i, need in enumerate(needs))
        grads = as_tuple(registered(*tensors[: 1 + count], *kept, *options, bits, backend))
        return [g if need else None for g, need in zip(grads, needs, strict=True)]

    return call


def _register_forward(op: Op, suffix: str = "") -> Any:
    """With a `suffix` it is a twin, for calls that a kernel will serve."""
    count = len(op.inputs)

    def fake(*arguments: Any) -> Any:
        layouts = op.describe(*arguments[:-1])
        return _as_result([arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts])

    def kernel(*arguments: Any) -> Any:
        layouts = op.describe(*arguments[:-1])
        if any(x.numel() == 0 for x in arguments[:count]):
            return _as_result([arguments[0].new_zeros(shape, dtype=dtype) for shape, dtype in layouts])
        backend = dispatch.select(op, arguments[-1], arguments[:-1])
        outputs = run_forward(op, backend, arguments[:count], arguments[count:-1])
        return _as_result([out.contiguous() for out in outputs])

    schema = [*(f"Tensor {name}" for name in op.inputs), *_options(op), "str backend"]
    defined = _define(op.name + suffix, schema, len(op.outputs), kernel, fake, bool(suffix) or not op.waits)
    flops.count(defined, lambda *arguments: _flops(op, arguments[:-1])[0])
    return defined


def _needs_gradient(inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in inputs)


def _register_without_backward(op: Op) -> Callable[..., Any]:
    defined, count = _register_forward(op), len(op.inputs)
    reference = getattr(dispatch.implementation("reference", op.module), op.name)

    def call(*arguments: Any) -> Any:
        if not _needs_gradient(arguments[:count]) and (torch.compiler.is_compiling() or not is_transformed()):
            return dispatched(defined, *arguments)
        op.describe(*arguments[:-1])
        if arguments[-1] not in ("auto", "reference"):
            raise BackendError(f"{op.name}: the {arguments[-1]} back end cannot serve this call: it has no derivative")
        return reference(*arguments[:-1])

    return call


def _register_with_backward(op: Op, backward: Callable[..., Any]) -> Callable[..., Any]:
    count, name = len(op.inputs), op.name

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = as_tuple(output)
        saved = (*inputs[:count], *[outputs[i] for i in op.kept_indices])
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)  # or each of those would get a gradient of zeros
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.options, ctx.backend = inputs[count:-1], inputs[-1]
        ctx.out_shape, ctx.out_dtype = outputs[0].shape, outputs[0].dtype

    def vjp(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (count + len(op.options) + 1)
        wanted = backward((grad, *ctx.saved_tensors), ctx.options, ctx.needs_input_grad[:count], ctx.backend)
        return (*wanted, *[None] * (len(op.options) + 1))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        saved = ctx.saved_tensors

        def plain(grad: Tensor) -> tuple[Tensor | None, ...]:
            return tuple(run_backward(op, "reference", (grad, *saved), ctx.options, [True] * count))

        given = tuple(torch.zeros_like(x) if t is None else t for x, t in zip(saved, tangents[:count], strict=False))
        tangent = _transposed(plain, saved[0].new_zeros(ctx.out_shape, dtype=ctx.out_dtype), given)
        return _as_result([tangent, *[None] * (len(op.outputs) - 1)])

    def forward(suffix: str) -> Callable[..., Any]:
        defined = _register_forward(op, suffix)
        _register_vmap(defined, [op.inputs.index(name) for name in op.shared], lambda *_: False)
        return with_autograd(defined, _library, setup, vjp, jvp)

    usual = forward("")
    if not op.waits:
        return usual
    capturable = forward("_capturable")

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from freqdg.ops.tracing import takes_a_kernel

            if takes_a_kernel(name, arguments[:-1], arguments[-1]):
                return capturable(*arguments)
        return usual(*arguments)

    return call


def _is_exporting() -> bool:
    """Some supported versions of `torch.compiler.is_exporting` say yes under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def register(op: Op) -> Callable[..., Tensor]:
    """Returns a function from (*inputs, *options, backend) to the first output. `Plan` describes its `shapes`."""
    OPS[op.name], count = op, len(op.inputs)
    backward = _register_backward(op) if op.has_backward else None
    registered = _register_with_backward(op, backward) if backward else _register_without_backward(op)

    def call(*arguments: Any, shapes: Sequence[Shape] | None = None) -> Tensor:
        inputs = arguments[:count]
        is_short = not torch.compiler.is_compiling() and is_plain(inputs) and all(x.numel() for x in inputs)
        if is_short and (backward or not _needs_gradient(inputs)):
            return run_planned(Plan(op, arguments, shapes, backward), inputs)
        arguments = (*reshaped(inputs, shapes), *arguments[count:])
        if backward and _is_exporting() and arguments[-1] not in ("native", "triton"):
            op.describe(*arguments[:-1])
            out = getattr(portable, op.name)(*arguments[:-1])
        else:
            out = as_tuple(registered(*arguments))[0]
        return out if shapes is None or op.kept else out.view(inputs[0].shape)

    return call
