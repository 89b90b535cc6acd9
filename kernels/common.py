"""What the kernels share: the precision of tensor-core products, and launch and index arithmetic."""

from contextlib import AbstractContextManager

import torch
import triton
import triton.language as tl
from torch import Tensor

from .definitions import on_device

INTERPRETED = bool(triton.knobs.runtime.interpret)
_INTERPRETED = tl.constexpr(INTERPRETED)

# About four programs for each of an H100's multiprocessors. A constant, so that sums split alike on every GPU.
ENOUGH_PROGRAMS = 528


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """How intermediates that feed products are stored."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def on_device_of(x: Tensor) -> AbstractContextManager[None]:
    return on_device(x.get_device())


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int, least: int = 1) -> int:
    return max(1 << (n - 1).bit_length(), least)


def split(count: int, programs: int) -> tuple[int, int]:
    """Cuts a loop of `count` steps, run by `programs` programs, into whole waves: (pieces, steps in each)."""
    steps = cdiv(count, max(ENOUGH_PROGRAMS // programs, 1))
    return cdiv(count, steps), steps


@triton.constexpr_function
def _bits(n: int) -> int:
    return (n - 1).bit_length()


@triton.jit
def divide(index: tl.tensor, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The quotient and remainder, for 0 <= index < 2^31.

    Index tensors take `%` and `//` only by powers of two. For other divisors LLVM narrows small operands to 16 bits and
    packs them in pairs, and ptxas 12.8 to 13.0 can drop the constant of a packed add (triton-lang/triton#11581).
    """
    BITS: tl.constexpr = _bits(N)
    if N == 1 << BITS:
        quotient = index >> BITS
    else:
        reciprocal = tl.full((), (1 << (31 + BITS)) // N + 1, tl.uint32)
        quotient = (tl.umulhi(index.to(tl.uint32), reciprocal) >> (BITS - 1)).to(tl.int32)
    return quotient, index - quotient * N


@triton.jit
def _rounded(x: tl.tensor, DROPPED_BITS: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    bits = (x.to(tl.int32, bitcast=True) + (1 << (DROPPED_BITS - 1))) & -(1 << DROPPED_BITS)
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a b in float32; `total` may be None. The interpreter loses the same digits here as a GPU."""
    if PRECISION == "tf32x3":
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32x3")
    elif PRECISION == "tf32":  # tensor cores truncate, and that bias would add up over the stages
        total = tl.dot(_rounded(a, 13), _rounded(b, 13), total, input_precision="tf32")
    elif _INTERPRETED:  # the interpreter has no bfloat16 product
        total = tl.dot(_rounded(a, 16), _rounded(b, 16), total, input_precision="ieee")
    else:
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    return total


@triton.jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Stores float32 in the pointer's type, rounded to nearest."""
    if _INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:  # the interpreter would truncate
        value = _rounded(value, 16)
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask)
