"""What Dynamo may ask while it traces. Importing this loads Dynamo, so only traced code does."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from freqdg.ops import choice


@torch.compiler.assume_constant_result
def _is_settled(op: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    return choice.is_settled_on_kernels(op, device, dtype, list(sizes))


def takes_a_kernel(op: str, arguments: tuple[Any, ...], backend: str) -> bool:
    """Whether a kernel is sure to serve this call, whatever the batch. It never probes."""
    x: Tensor = arguments[0]
    if backend != "auto":
        return backend != "reference" and not x.is_cpu
    sizes = choice.without_batch([tuple(a.shape) if isinstance(a, Tensor) else a for a in arguments])
    if not all(has_static_value(size) for size in sizes):
        return False
    return _is_settled(op, x.device, x.dtype, *[int(size) for size in sizes])
