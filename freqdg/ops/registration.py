"""Registers an op and its fused backward with PyTorch: kernels, fakes, autograd to any order, and vmap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from freqdg.errors import BackendError
from freqdg.ops import choice, dispatch
from freqdg.ops.checks import check_matches
from freqdg.ops.reference.pieces import is_transformed

_library = torch.library.Library("freqdg", "DEF")

Layouts = list[tuple[Sequence[int], torch.dtype]]


@dataclass(frozen=True)
class Signature:
    """Describes the pair

    freqdg::NAME(*inputs, option, backend) -> outputs
    freqdg::NAME_backward(grad, *inputs, *kept, option, needs, backend) -> one gradient per input

    Only the first output is differentiable. A gradient that `needs` leaves out comes back empty.
    """

    name: str
    module: str  # the file that holds it in each back end's package
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    describe: Callable[..., Layouts]  # checks (*inputs, option), and gives the outputs' shapes and dtypes
    option: tuple[str, ...] = ()  # as in a schema: "int rank"
    kept: slice = field(default_factory=lambda: slice(0))  # the outputs that the backward reads
    shared: str | None = None  # the input that has no batch axis; every other tensor's is axis 0
    waits: bool = False  # the reference's forward waits for the GPU, so no CUDA graph can hold it


def _as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _as_result(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _transposed(linear: Callable[..., Any], like: Any, values: Any) -> Any:
    """Applies the transpose of a linear function whose argument is shaped as `like`."""
    return torch.func.vjp(linear, like)[1](values)[0]


def _call(op: Any, arguments: tuple[Any, ...]) -> Any:
    if not torch.jit.is_tracing():  # which the op's own kernel cannot see
        return op(*arguments)
    with choice.without_probes():
        return op(*arguments)


def _with_autograd(op: Any, setup: Callable[..., None], vjp: Callable[..., Any], jvp: Callable[..., Any]) -> Any:
    torch.library.register_autograd(op, vjp, setup_context=setup, lib=_library)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return op(*arguments)

        setup_context = staticmethod(setup)
        backward = staticmethod(vjp)

    Transformable.jvp = staticmethod(jvp)  # type: ignore[method-assign]

    def call(*arguments: Any) -> Any:
        # A transform cannot use a registered backward, and Dynamo cannot trace a function that has a jvp.
        if not torch.compiler.is_compiling() and is_transformed():
            return Transformable.apply(*arguments)
        return _call(op, arguments)

    return call


def _register_vmap(op: Any, shared: int | None, sums_over_batch: Callable[..., bool]) -> None:
    """The mapped axis joins the batch, unless the shared input or its gradient differs along it."""

    def rule(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        size = info.batch_size
        pairs = list(zip(arguments, dims, strict=True))
        if shared is not None and (dims[shared] is not None or sums_over_batch(*arguments)):
            calls = [op(*(x if dim is None else x.select(dim, i) for x, dim in pairs)) for i in range(size)]
            outputs = [torch.stack(parts) for parts in zip(*map(_as_tuple, calls), strict=True)]
        else:
            merged = list(arguments)
            for i, (x, dim) in enumerate(pairs):
                if isinstance(x, Tensor) and i != shared:
                    merged[i] = (x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1)
            outputs = [out.unflatten(0, (size, len(out) // max(size, 1))) for out in _as_tuple(op(*merged))]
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


def _dense(x: Tensor) -> Tensor:
    """Triton compiles other code for a misaligned address, which no probe has seen."""
    x = x.contiguous()
    return x.clone() if x.is_cuda and x.data_ptr() % 16 else x


def _run(signature: Signature, backend: str, name: str, arguments: Sequence[Any]) -> Any:
    function = getattr(dispatch.implementation(backend, signature.module), name)
    if backend != "reference":
        return function(*(_dense(x) if isinstance(x, Tensor) else x for x in arguments))
    # Under a dispatch mode (a FLOP counter, compiled code's first run) PyTorch ignores lazy conjugation inside a
    # kernel. The reference needs it back, and needs autocast off.
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Conjugate, False), exclude(keys.Negative, False), torch._C._DisableAutocast():
        return function(*arguments)


def _register_backward(signature: Signature) -> Callable[..., Any]:
    count, kept_names = len(signature.inputs), signature.outputs[signature.kept]
    tensor_count = 1 + count + len(kept_names)

    def check(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[bool]]:
        """The forward's arguments, and which gradients are needed."""
        forward = (*arguments[1 : 1 + count], *arguments[tensor_count:-2])
        layouts, device = signature.describe(*forward), forward[0].device
        check_matches("grad", arguments[0], *layouts[0], device)
        for name, x, layout in zip(kept_names, arguments[1 + count :], layouts[signature.kept], strict=False):
            check_matches(name, x, *layout, device)
        return forward, [bool(arguments[-2] >> i & 1) for i in range(count)]

    def blank(forward: tuple[Any, ...], needs: list[bool], make: Callable[..., Tensor]) -> Any:
        return _as_result([make(x, x.shape if need else 0) for x, need in zip(forward, needs, strict=False)])

    def kernel(*arguments: Any) -> Any:
        forward, needs = check(arguments)
        if not any(needs) or any(x.numel() == 0 for x in forward[:count]):
            return blank(forward, needs, Tensor.new_zeros)
        backend = dispatch.select(f"{signature.name}_backward", signature.module, arguments[-1], forward)
        grads = _run(signature, backend, "backward", (*arguments[:-2], needs))
        return _as_result([forward[i].new_empty(0) if g is None else g.contiguous() for i, g in enumerate(grads)])

    tensors = [f"Tensor {name}" for name in ("grad", *signature.inputs, *kept_names)]
    schema = [*tensors, *signature.option, "int needs", "str backend"]
    op = _define(f"{signature.name}_backward", schema, count, kernel, lambda *a: blank(*check(a), Tensor.new_empty))

    # Higher derivatives differentiate the reference's backward.
    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:tensor_count])
        ctx.save_for_forward(*inputs[:tensor_count])
        ctx.option, ctx.needs = inputs[tensor_count:-2], [bool(inputs[-2] >> i & 1) for i in range(count)]

    def pullback(ctx: Any) -> Any:
        saved = ctx.saved_tensors

        def plain(*variables: Tensor) -> tuple[Tensor, ...]:
            arguments = (*variables, *saved[1 + count :], *ctx.option, ctx.needs)
            grads = _run(signature, "reference", "backward", arguments)
            return tuple(variables[1 + i].new_empty(0) if g is None else g for i, g in enumerate(grads))

        return torch.func.vjp(plain, *saved[: 1 + count])

    def vjp(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (*pullback(ctx)[1](grads), *[None] * (len(schema) - 1 - count))

    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        grads, linear = pullback(ctx)
        return _as_result(_transposed(linear, grads, tangents[: 1 + count]))

    if signature.shared is None:
        _register_vmap(op, None, lambda *_: False)
    else:
        shared = signature.inputs.index(signature.shared)
        _register_vmap(op, 1 + shared, lambda *arguments: bool(arguments[-2] >> shared & 1))
    return _with_autograd(op, setup, vjp, jvp)


def _register_forward(signature: Signature, function: str, suffix: str = "") -> Any:
    """`function` is its name in each back end. With a `suffix` it is a twin, for calls that a kernel will serve."""
    count = len(signature.inputs)

    def fake(*arguments: Any) -> Any:
        layouts = signature.describe(*arguments[:-1])
        return _as_result([arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts])

    def kernel(*arguments: Any) -> Any:
        layouts = signature.describe(*arguments[:-1])
        if any(x.numel() == 0 for x in arguments[:count]):
            return _as_result([arguments[0].new_zeros(shape, dtype=dtype) for shape, dtype in layouts])
        backend = dispatch.select(signature.name, signature.module, arguments[-1], arguments[:-1], signature.waits)
        return _as_result([out.contiguous() for out in _as_tuple(_run(signature, backend, function, arguments[:-1]))])

    schema = [*(f"Tensor {name}" for name in signature.inputs), *signature.option, "str backend"]
    capturable = bool(suffix) or not signature.waits
    return _define(signature.name + suffix, schema, len(signature.outputs), kernel, fake, capturable)


def register_without_backward(signature: Signature) -> Callable[..., Any]:
    """As `register`, for an op that is rarely differentiated. When it is, autograd runs through the reference."""
    op, count = _register_forward(signature, signature.name), len(signature.inputs)
    reference = getattr(dispatch.implementation("reference", signature.module), signature.name)

    def call(*arguments: Any) -> Any:
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in arguments[:count])
        if not needs_gradient and (torch.compiler.is_compiling() or not is_transformed()):
            return _call(op, arguments)
        signature.describe(*arguments[:-1])
        if arguments[-1] not in ("auto", "reference"):
            raise BackendError(
                f"{signature.name}: the {arguments[-1]} back end cannot serve this call: it has no derivative"
            )
        return reference(*arguments[:-1])

    return call


def register(signature: Signature) -> Callable[..., Any]:
    """Returns a function that calls the forward op: (*inputs, option, backend) -> outputs."""
    count = len(signature.inputs)
    backward = _register_backward(signature)

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = _as_tuple(output)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.save_for_backward(*inputs[:count], *outputs[signature.kept])
        ctx.save_for_forward(*inputs[:count], *outputs[signature.kept])
        ctx.option, ctx.backend = inputs[count:-1], inputs[-1]
        ctx.out_shape, ctx.out_dtype = outputs[0].shape, outputs[0].dtype

    def vjp(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:count]
        bits = sum(need << i for i, need in enumerate(needs))
        grads = backward(grad, *saved[:count], *(x.detach() for x in saved[count:]), *ctx.option, bits, ctx.backend)
        wanted = [g if need else None for g, need in zip(_as_tuple(grads), needs, strict=True)]
        return (*wanted, *[None] * (len(signature.option) + 1))

    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        saved = ctx.saved_tensors

        def plain(grad: Tensor) -> tuple[Tensor, ...]:
            return tuple(_run(signature, "reference", "backward", (grad, *saved, *ctx.option, [True] * count)))

        tangent = _transposed(plain, saved[0].new_zeros(ctx.out_shape, dtype=ctx.out_dtype), tangents[:count])
        return _as_result([tangent, *[None] * (len(signature.outputs) - 1)])

    def forward(suffix: str) -> Callable[..., Any]:
        op = _register_forward(signature, "forward", suffix)
        _register_vmap(op, signature.inputs.index(signature.shared) if signature.shared else None, lambda *_: False)
        return _with_autograd(op, setup, vjp, jvp)

    usual = forward("")
    if not signature.waits:
        return usual
    capturable = forward("_capturable")

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from freqdg.ops.tracing import takes_a_kernel

            if takes_a_kernel(signature.name, arguments[:-1], arguments[-1]):
                return capturable(*arguments)
        return usual(*arguments)

    return call
