"""Argument checks that the ops share. Each error names the argument, what came and what is accepted."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
COMPLEX = (torch.complex64, torch.complex128, torch.complex32)


def check_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype], least_dims: int = 0) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be one of {', '.join(str(d) for d in dtypes)}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}; it must be dense (torch.strided)")
    if value.ndim < least_dims:
        raise ValueError(f"{name} has shape {list(value.shape)}; it must have at least {least_dims} dimensions")


def check_same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on device {value.device}; it must be on {other_name}'s device, {other.device}")


def check_matches(name: str, value: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    if value.shape != tuple(shape) or value.dtype != dtype or value.device != device:
        raise ValueError(
            f"{name} is {list(value.shape)}, {value.dtype}, on {value.device}; "
            f"it must be {list(shape)}, {dtype}, on {device}"
        )


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return value if isinstance(value, int) else operator.index(value)
