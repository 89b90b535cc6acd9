"""Serving batches of decoded images."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freqdg.data.catalog import Catalog, digest
from freqdg.data.images import try_decode
from freqdg.data.memory import spare_bytes
from freqdg.data.waiting import waiting
from freqdg.errors import UserError, is_out_of_memory

MOST_BYTES_KEPT = 4 << 30
_CHUNK, _BATCHES_AHEAD = 256, 3


class Batch(NamedTuple):
    images: Tensor  # [B, 3, size, size], in [0, 1]
    labels: Tensor
    domains: Tensor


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
        self.pixel_digests = np.zeros(len(catalog), np.uint64)
        self.row = np.zeros(len(catalog), np.int64)
        self.row[indices] = np.arange(len(indices))
        shape = (len(indices), 3, size, size)
        kept = np.empty(shape, np.uint8) if math.prod(shape) <= min(MOST_BYTES_KEPT, spare_bytes() / 3) else None
        with waiting(desc="reading images", total=len(indices), disable=quiet or None) as progress:
            for start in range(0, len(indices), _CHUNK):
                chunk = indices[start : start + _CHUNK].tolist()
                for index, pixels in zip(chunk, self.threads.map(self._first_decode, chunk), strict=True):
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

    def _first_decode(self, index: int) -> np.ndarray | str:
        if not isinstance(pixels := self._decode(index), str):
            self.pixel_digests[index] = digest(pixels)
        return pixels

    def marks(self, indices: np.ndarray) -> np.ndarray:
        """[images, 2]: the digests of each one's file and of its decoded pixels. Either one knows it again."""
        return np.stack([self.catalog.digests[indices], self.pixel_digests[indices]], 1)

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
        """The images, and [2, images]: their labels and domains."""
        columns = np.stack([self.catalog.label[indices], self.catalog.domain[indices]])
        images, numbers = self._load(indices), torch.from_numpy(columns).long()
        if self.device.type != "cuda":
            return images, numbers
        with torch.cuda.device(self.device):
            return images.pin_memory(), numbers.pin_memory()

    def _fetch_ahead(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        with ThreadPoolExecutor(1) as worker:
            pending: deque = deque()
            for indices in batches:
                pending.append(worker.submit(self._fetch, indices))
                if len(pending) > _BATCHES_AHEAD:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def batches(self, batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        """On the device, for each array of indices."""
        instant = self.kept is not None and self.device.type == "cpu"
        for fetched in map(self._fetch, batches) if instant else self._fetch_ahead(batches):
            images, numbers = (x.to(self.device, non_blocking=True) for x in fetched)
            yield Batch(images.float().div_(255), *numbers)
