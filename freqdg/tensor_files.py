"""Reading and writing safetensors files with a record, and a checksum of each tensor. The format has none."""

import json
import zlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from freqdg.errors import UserError


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def serialised(tensors: dict[str, Tensor], record: dict[str, Any]) -> bytes:
    tensors = {name: x.detach().contiguous().cpu() for name, x in tensors.items()}
    checksums = {name: _checksum(x) for name, x in tensors.items()}
    return safetensors.torch.save(tensors, {"freqdg": json.dumps({**record, "checksums": checksums})})


def read_checked(path: Path, prefixes: tuple[str, ...] = ("",)) -> tuple[dict[str, Tensor], str]:
    """The tensors whose names start with one of `prefixes`, and the record as JSON. Any safetensors file will do."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            record = (file.metadata() or {}).get("freqdg", "{}")
            tensors = {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefixes)}  # noqa: SIM118
        checksums = json.loads(record).get("checksums", {})
    except (safetensors.SafetensorError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    for name, x in tensors.items():
        if name in checksums and _checksum(x) != checksums[name]:
            raise UserError(f"{path} is damaged: {name} does not match its checksum")
    return tensors, record
