"""Serving batches of decoded images."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from freqdg.data.catalog import Catalog
from freqdg.data.images import try_decode
from freqdg.data.memory import spare_bytes
from freqdg.errors import UserError, is_out_of_memory

MOST_BYTES_KEPT = 4 << 30
_CHUNK, _BATCHES_AHEAD = 256, 3


class ImageStore:
    """Decodes the images at `indices` once, to find the unreadable ones, and keeps them if memory allows.

    Otherwise they are decoded again for each batch, ahead of time, on threads. Both ways give the same pixels.
    """

    def __init__(
        self, catalog: Catalog, indices: np.ndarray, size: int, device: torch.device, quiet: bool = False
    ) -> None:
        self.catalog, self.size, self.device = catalog, size, device
        self.threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
        self.unreadable: dict[int, str] = {}
        self.row = np.zeros(len(catalog), np.int64)
        self.row[indices] = np.arange(len(indices))
        shape = (len(indices), 3, size, size)
        kept = np.empty(shape, np.uint8) if math.prod(shape) <= min(MOST_BYTES_KEPT, spare_bytes() / 3) else None
        with tqdm(desc="reading images", total=len(indices), delay=1, leave=False, disable=quiet) as progress:
            for start in range(0, len(indices), _CHUNK):
                chunk = indices[start : start + _CHUNK].tolist()
                for index, pixels in zip(chunk, self.threads.map(self._decode, chunk), strict=True):
                    if isinstance(pixels, str):
                        self.unreadable[index] = pixels
                    elif kept is not None:
                        kept[self.row[index]] = pixels
                progress.update(len(chunk))
        self.kept = None if kept is None else torch.from_numpy(kept)

    def _decode(self, index: int) -> np.ndarray | str:
        name = self.catalog.name(index)
        try:
            with self.catalog.source.open(name) as file:
                pixels = try_decode(file, self.size)
        except OSError as error:
            if is_out_of_memory(error):
                raise
            pixels = error.strerror or str(error)
        return f"{name}: {pixels}" if isinstance(pixels, str) else pixels

    def require_readable(self, advice: str) -> None:
        if self.unreadable:
            names = "".join(f"\n  {problem}" for problem in self.unreadable.values())
            raise UserError(f"{len(self.unreadable)} of the images cannot be read. {advice}{names}")

    def _load(self, indices: np.ndarray) -> Tensor:
        if self.kept is not None:
            return self.kept.index_select(0, torch.from_numpy(self.row[indices]))
        images = list(self.threads.map(self._decode, indices.tolist()))
        if problem := next((image for image in images if isinstance(image, str)), None):
            raise UserError(f"an image that was readable at the start no longer is: {problem}")
        return torch.from_numpy(np.stack(images))

    def _fetch(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        images, labels = self._load(indices), torch.from_numpy(self.catalog.label[indices]).long()
        if self.device.type != "cuda":
            return images, labels
        with torch.cuda.device(self.device):
            return images.pin_memory(), labels.pin_memory()

    def _fetch_ahead(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        with ThreadPoolExecutor(1) as worker:
            pending: deque = deque()
            for indices in batches:
                pending.append(worker.submit(self._fetch, indices))
                if len(pending) > _BATCHES_AHEAD:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def batches(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """(images in [0, 1], labels) on the device, for each array of indices."""
        instant = self.kept is not None and self.device.type == "cpu"
        for images, labels in map(self._fetch, batches) if instant else self._fetch_ahead(batches):
            yield images.to(self.device, non_blocking=True).float().div_(255), labels.to(self.device, non_blocking=True)
