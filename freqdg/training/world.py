"""This process among the others under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def replicate(self, module: nn.Module, some_unused: bool) -> nn.Module:
        if self.size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=some_unused)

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


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    if dist.is_available() and dist.is_initialized():  # by the caller, who also ends it
        yield World(device, dist.get_rank(), dist.get_world_size())
        return
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield World(device, dist.get_rank(), dist.get_world_size())
    # Not after an error: under NCCL this waits for the other processes, which are waiting in a collective for this
    # one. A process that has failed exits, and torchrun then stops the rest.
    dist.destroy_process_group()
