from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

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


def run(op: str, like: Tensor, *fields: Any) -> None:
    """Tensors among the fields become their addresses, and None a null one."""
    fields = tuple(x.data_ptr() if isinstance(x, Tensor) else 0 if x is None else x for x in fields)
    index, workspace = _index(like.device), like.new_empty(plan(op, *fields)[0] + 1, dtype=torch.uint8)
    stream = torch.cuda.current_stream(index).cuda_stream if like.is_cuda else 0
    with torch.cuda.device(index):
        getattr(engine.load("_cuda"), op)(index, stream, workspace.data_ptr(), *fields)
