"""A 3 x 3 convolution, for the backbones that run in float32 on a CPU. A GPU has cuDNN, so it is not public."""

from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import REAL, check_matches, check_tensor
from freqdg.ops.record import Layouts, Op, Shapes
from freqdg.ops.reference.convolution import forward as plain
from freqdg.ops.registration import register


def _describe(x: Tensor, weight: Tensor) -> Layouts:
    check_tensor("x", x, REAL)
    if x.ndim != 4:
        raise ValueError(f"x is {list(x.shape)}; it must be [batch, height, width, channels]")
    check_matches("weight", weight, (*weight.shape[:1], 3, 3, x.shape[3]), x.dtype, x.device)
    return [((*x.shape[:3], weight.shape[0]), x.dtype)]


def convolution(x: Tensor, weight: Tensor) -> Tensor:
    """`conv2d` with a padding of 1, from `[batch, height, width, channels]` and `[filters, 3, 3, channels]`.

    In the kernel, a value that is not finite spreads over the tiles that it touches, of up to 7 x 7.
    """
    return _op(x, weight, dispatch.requested())


def _flops(x: Tensor, weight: Tensor) -> tuple[float, float]:
    """Of the direct sum, as PyTorch counts its own."""
    forward = 18 * x.numel() * weight.shape[0]
    return forward, 2 * forward


def _call_on(shape: tuple[int, ...], filters: int | None = None) -> tuple[Shapes, dict[str, int]]:
    return (shape, (shape[-1] if filters is None else filters, 3, 3, shape[-1])), {}


_op = register(
    Op(
        name="convolution",
        module="convolution",
        inputs=("x", "weight"),
        shared=("weight",),
        describe=_describe,
        flops=_flops,
        cpu_float32_only=True,
        function=convolution,
        plain=plain,
        examples=(_call_on((8, 14, 14, 128)), _call_on((16, 8, 8, 64))),
        call_on=_call_on,
        tolerances=(2e-5, 1e-4),
    )
)
