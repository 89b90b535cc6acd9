"""Stand-ins for a stored run's tensors, which are too large to commit. Each follows from its name and shape."""

import zlib

import numpy as np
import torch


def stand_in(name, dtype, *shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape) / np.sqrt(np.prod(shape[1:]))
    is_gain = len(shape) == 1 and name.endswith(("weight", "running_var")) and not name.startswith("momentum.")
    return torch.tensor(values / 4 + 1 if is_gain else values).to(getattr(torch, dtype))
