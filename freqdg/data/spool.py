import io
import os
import tempfile
from array import array
from typing import IO


class Spool:
    """Encoded images in a nameless temporary file: their source has no cheap random access, and memory is small."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.offsets = array("q", [0])

    def add(self, data: bytes, description: str) -> str:
        self.offsets.append(self.offsets[-1] + self.file.write(data))
        return f"#{len(self.offsets) - 2:09d} {description}"

    def open(self, name: str) -> IO[bytes]:
        index = int(name[1:10])
        start, end = self.offsets[index : index + 2]
        return io.BytesIO(os.pread(self.file.fileno(), end - start, start))
