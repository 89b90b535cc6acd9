"""A run's files. Each is replaced in one step, so a run can be killed at any moment. None holds pickled code."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

from freqdg.errors import UserError

FORMAT_VERSION = 1
CONFIG, METRICS, STATE, MODEL, RESULT = (
    "config.json",
    "metrics.jsonl",
    "state.safetensors",
    "model.safetensors",
    "result.json",
)


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise write_failure(path, error) from error


def write_failure(path: Path, error: OSError) -> UserError:
    return UserError(
        f"could not write {path}: {error.strerror}. The last checkpoint is intact, and the same command resumes from it"
    )


def _supported(record: dict[str, Any], path: Path) -> dict[str, Any]:
    if record.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{path} has format version {record.get('format_version')}; this freqdg reads {FORMAT_VERSION}")
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, ensure_ascii=False)
    write_atomically(path, f"{text}\n".encode())


def read_record(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        return _supported(json.loads(path.read_bytes()), path)
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def write_tensors(path: Path, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
    metadata = {"freqdg": json.dumps({"format_version": FORMAT_VERSION, **record})}
    write_atomically(
        path, safetensors.torch.save({name: x.contiguous().cpu() for name, x in tensors.items()}, metadata)
    )


def read_tensors(path: Path, prefixes: tuple[str, ...] = ("",)) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names start with one of `prefixes`, and the record."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            record = _supported(json.loads((file.metadata() or {}).get("freqdg", "{}")), path)
            return {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefixes)}, record  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def check_same_run(folder: Path, description: dict[str, Any]) -> None:
    """Raises unless the folder holds no run, or this one. The data may have moved, but not changed."""
    stored = read_record(folder / CONFIG)
    if stored is None:
        if present := [name for name in (METRICS, STATE, MODEL, RESULT) if (folder / name).exists()]:
            raise UserError(
                f"{folder} has a {present[0]} but no {CONFIG}, so it may be another run; choose another --out"
            )
        return
    old, new = (
        {**d["config"], "data": d["data"]["fingerprint"], "processes": d["processes"]} for d in (stored, description)
    )
    if changes := [f"{key} was {old[key]!r}, now {new[key]!r}" for key in old if old[key] != new.get(key)]:
        raise UserError(f"{folder} holds a different run ({'; '.join(changes)}); choose another --out")


@contextmanager
def claimed(folder: Path, description: dict[str, Any]) -> Iterator[None]:
    """Creates or reopens the run, for this process alone."""
    check_same_run(folder, description)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Waiting for the process that is using {folder}", flush=True)
        lock.acquire()
    try:
        check_same_run(folder, description)
        if not (folder / CONFIG).exists():
            write_record(folder / CONFIG, description)
        yield
    finally:
        lock.release()
