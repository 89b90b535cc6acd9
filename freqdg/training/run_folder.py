"""A run's files. Each is replaced in one step, so a run can be killed at any moment. None holds pickled code."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from freqdg.errors import UserError
from freqdg.tensor_files import read_checked, serialised
from freqdg.training import migration
from freqdg.training.identity import differences

FORMAT_VERSION = 2
CONFIG, METRICS, RESULT = "config.json", "metrics.jsonl", "result.json"
STATE, MODEL, PARTS, SEEN = (f"{name}.safetensors" for name in ("state", "model", "parts", "seen"))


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


def _parsed(text: str | bytes, path: Path) -> dict[str, Any]:
    """A record, in which a missing key is an error that names the file."""

    class Entries(dict):
        def __missing__(self, key: str) -> Any:
            raise UserError(f"{path} is damaged: it has no {key!r}")

        def __reduce__(self) -> Any:  # for another process
            return dict, (dict(self),)

    try:
        record = json.loads(text, object_hook=Entries)
        version = record.get("format_version")
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{path} has format version {version}; this freqdg reads 1 to {FORMAT_VERSION}")
    if version == 1:
        migration.from_version_1(record)
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2, ensure_ascii=False)
    write_atomically(path, f"{text}\n".encode())


def read_record(path: Path) -> dict[str, Any] | None:
    return _parsed(path.read_bytes(), path) if path.exists() else None


def write_tensors(path: Path, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
    write_atomically(path, serialised(tensors, {"format_version": FORMAT_VERSION, **record}))


def read_tensors(path: Path, prefixes: tuple[str, ...] = ("",)) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors whose names start with one of `prefixes`, and the record."""
    tensors, text = read_checked(path, prefixes)
    if (record := _parsed(text, path))["format_version"] == 1 and path.name == STATE:
        tensors = migration.tensors_from_version_1(tensors)
    return tensors, record


def check_same_run(folder: Path, description: dict[str, Any]) -> None:
    """Raises unless the folder holds this run, or none that has stored anything. The data may have moved."""
    present = [
        name for name in (METRICS, STATE, MODEL, RESULT) if (folder / name).exists() and (folder / name).stat().st_size
    ]
    stored = read_record(folder / CONFIG)
    if present and stored is None:
        raise UserError(f"{folder} has a {present[0]} but no {CONFIG}, so it may be another run; choose another --out")
    if present and stored and (changes := differences(stored, description)):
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
        if (stored := read_record(folder / CONFIG)) is None or differences(stored, description):
            write_record(folder / CONFIG, description)
        yield
    finally:
        lock.release()
