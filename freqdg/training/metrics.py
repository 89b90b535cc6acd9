"""Metrics as JSON Lines, and in TensorBoard where it is installed."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from freqdg.errors import UserError
from freqdg.training.run_folder import METRICS, write_failure

VALIDATION = "validation_accuracy"  # pooled; each source's has its name after a slash


def read_rows(folder: Path, length: int | None = None) -> list[dict[str, float]]:
    """Those in the first `length` bytes. Without a length, a run that is writing may end in part of a line."""
    path = folder / METRICS
    text = path.read_bytes()[:length] if path.exists() else b""
    try:
        if text and length and len(text) < length:
            raise ValueError(f"it has {len(text):,} of the {length:,} bytes that the checkpoint covers")
        if b"\0" in text:
            raise ValueError("it holds zero bytes")
        return [json.loads(line) for line in text.split(b"\n")[:-1]]
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. Restore it, or delete it to go on without its rows") from error


class MetricsLog:
    """Rows wait in memory for `commit`. Opening drops what was written after the checkpoint's `length` bytes."""

    def __init__(self, folder: Path, length: int, first_step: int) -> None:
        self.path = folder / METRICS
        self.pending: list[dict[str, float]] = []
        read_rows(folder, length)
        with self.path.open("ab") as file:
            file.truncate(min(length, file.tell()))
        self.board: Any = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step + 1)

    def add(self, step: int, values: dict[str, float]) -> None:
        self.pending.append({"step": step, **values})

    def commit(self) -> int:
        """Returns the file's length."""
        rows, self.pending = self.pending, []
        try:
            with self.path.open("ab") as file:
                file.write("".join(f"{json.dumps(row)}\n" for row in rows).encode())
                file.flush()
                os.fsync(file.fileno())
                length = file.tell()
            for row in rows if self.board else ():
                for name in row.keys() - {"step"}:
                    self.board.add_scalar(name, row[name], row["step"])
        except OSError as error:
            raise write_failure(self.path, error) from error
        return length

    def close(self) -> None:
        if self.board:
            self.board.close()
