"""The probes' verdicts on disk, a file to each. A disk that cannot be read or written only costs another probe."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import filelock
import torch

_SECONDS_FOR_ANOTHER_PROBE = 120


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "freqdg")  # noqa: PTH111
    return Path(os.environ.get("FREQDG_CACHE") or default)


def _code() -> str:
    """A digest of the kernels and the reference. A version number would miss a rebuild from changed source."""
    files = list(Path(__file__).parent.rglob("*.py"))
    if kernels := find_spec("freqdg.kernels"):
        files += Path(str(kernels.origin)).parent.glob("*.py")
    if compiled := find_spec("freqdg._cuda"):
        files.append(Path(str(compiled.origin)))
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(path.read_bytes()).digest() for path in files))).hexdigest()


@cache
def _setting(device: torch.device) -> dict[str, Any]:
    """Everything but the call that a verdict depends on."""
    hardware, driver = device.type, Path("/proc/driver/nvidia/version")
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"
    return {
        "hardware": hardware,
        "driver": driver.read_text() if driver.exists() else None,
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}",
        "triton": import_module("triton").__version__ if find_spec("triton") else None,
        "ptxas": os.environ.get("TRITON_PTXAS_PATH"),
        "freqdg": _code(),
    }


def _path(device: torch.device, question: str, suffix: str) -> Path:
    return folder() / (hashlib.sha256(json.dumps([_setting(device), question]).encode()).hexdigest()[:32] + suffix)


def read(device: torch.device, question: str) -> Any:
    """None if there is no verdict."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(_path(device, question, ".json").read_bytes())["verdict"]
    return None


def write(device: torch.device, question: str, verdict: Any) -> None:
    with suppress(OSError):
        partial = _path(device, question, f".{uuid.uuid4().hex}.partial")
        try:
            partial.write_text(json.dumps({**_setting(device), "question": question, "verdict": verdict}, indent=1))
            partial.replace(_path(device, question, ".json"))
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def exclusive(device: torch.device, question: str) -> Iterator[None]:
    """Processes that meet a call together probe it once, and so agree."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a timeout too, and a file system without locks
            folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(_path(device, question, ".lock"), _SECONDS_FOR_ANOTHER_PROBE))
        yield
