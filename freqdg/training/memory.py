"""The memory that a run holds."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """glibc returns large blocks to the system, and every step then pays for their page faults again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)  # never: a step can free more than the largest threshold, 2 GiB
    libc.mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:  # to where glibc's own thresholds settle in a process that frees large blocks
        for option, value in {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


class MemoryGauge:
    """On a GPU, the most that tensors have taken since it was made. On a CPU, the process's resident memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.process = device, psutil.Process()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def mib(self) -> int:
        on_gpu = self.device.type == "cuda"
        return (torch.cuda.max_memory_allocated(self.device) if on_gpu else self.process.memory_info().rss) >> 20
