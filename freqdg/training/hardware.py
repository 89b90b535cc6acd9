"""The device, the precision that suits it, and the other processes under torchrun."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from freqdg.errors import UserError
from freqdg.ops.native import engine


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def replicate(self, module: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def total(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def from_leader(self, value: Any) -> Any:
        if self.size == 1:
            return value
        dist.broadcast_object_list(box := [value])
        return box[0]

    def copy_from_leader(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(dense := tensor.contiguous(), 0)
            tensor.copy_(dense)


def choose_device(name: str | None) -> torch.device:
    """The GPU if there is one: under torchrun, this process's own."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise UserError(f"the device is {name!r}; it must be cpu, cuda or cuda:N")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise UserError(f"there is no device cuda:{index}; PyTorch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield World(device, dist.get_rank(), dist.get_world_size())
    # Not after an error: under NCCL this waits for the other processes, which are waiting in a collective for this
    # one. A process that has failed exits, and torchrun then stops the rest.
    dist.destroy_process_group()


def fastest_precision(device: torch.device) -> str:
    """Half precision where the hardware multiplies it natively."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return "bfloat16" if capability >= (8, 0) else "float16" if capability >= (7, 0) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system, and every step then pays for their page faults again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    half = precision != "float32"
    return torch.autocast(device.type, getattr(torch, precision) if half else None, enabled=half)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    path = Path("/proc/cpuinfo")
    info = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", path.read_text() if path.exists() else "", re.M))
    name = info.get("model name") or platform.processor() or platform.machine()
    return f"{name} (family {info['cpu family']})" if "cpu family" in info else name  # a virtual machine may say little


def environment(world: World) -> dict[str, Any]:
    return {
        "device": device_name(world.device),
        "processes": world.size,
        "threads": torch.get_num_threads(),
        "instruction_set": None if engine.unavailable() else engine.current().isa,
        "python": platform.python_version(),
        **{name: version(name) for name in ("freqdg", "torch", "timm", "pillow")},
    }
