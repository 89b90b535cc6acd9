"""The device, and the precision that suits it."""

import os
import platform
import re
from pathlib import Path

import torch

from freqdg.errors import UserError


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


def fastest_precision(device: torch.device) -> str:
    """Half precision where the hardware multiplies it natively."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return "bfloat16" if capability >= (8, 0) else "float16" if capability >= (7, 0) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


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
