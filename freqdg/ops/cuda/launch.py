from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from freqdg.kernels.definitions import on_device
from freqdg.ops.native import engine

SOME = 256  # an address that is not null, for a call that launches nothing


def plan(op: str, *fields: Any) -> tuple[int, list[tuple[str, int, int]]]:
    """The workspace's bytes, and each launch's name, blocks and shared bytes. ValueError if the sizes do not suit."""
    return getattr(engine.load("_cuda"), op)(0, 0, 0, *fields)


@lru_cache(maxsize=1024)
def refusal(op: str, device: torch.device, *fields: Any) -> str | None:
    module = engine.load("_cuda")
    if isinstance(module, str):
        return module
    with torch.cuda.device(_index(device)):
        limit = module.shared_limit(_index(device))
    try:
        needed = max(shared for *_, shared in plan(op, *fields)[1])
    except ValueError as error:
        return str(error)
    if not limit:
        return "the CUDA module has no code for this GPU, or the driver cannot load it"
    return f"it needs {needed} bytes of shared memory, and this GPU has {limit}" if needed > limit else None


def _index(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


@lru_cache(maxsize=4096)
def _prepared(op: str, sizes: tuple[int, ...], present: tuple[bool, ...], rest: tuple[float, ...]) -> tuple[Any, int]:
    return getattr(engine.load("_cuda"), op), plan(op, *sizes, *[SOME * x for x in present], *rest)[0] + 1


def run(op: str, sizes: tuple[int, ...], tensors: Sequence[Tensor | None], *rest: float) -> None:
    """The op's fields in order. The first tensor is not None."""
    like: Any = tensors[0]
    addresses, index = [0 if x is None else x.data_ptr() for x in tensors], like.get_device()
    function, size = _prepared(op, sizes, tuple(map(bool, addresses)), rest)
    workspace = like.new_empty(size, dtype=torch.uint8)
    with on_device(index):
        stream = torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0
        function(index, stream, workspace.data_ptr(), *sizes, *addresses, *rest)
