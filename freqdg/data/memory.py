"""How much memory this process can still take."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def spare_bytes() -> int:
    """Its share of what the machine or its container has left, within its own address-space limit.

    The sharers are torchrun's processes on this machine, or a sweep's workers, which set the same variable.
    """
    process, shared = psutil.Process(), [psutil.virtual_memory().available]
    used = process.memory_info()
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            shared.append(int(Path(path).read_text()) - used.rss)
    spare = min(shared) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        spare = min(spare, limit - used.vms)
    return max(spare, 0)
