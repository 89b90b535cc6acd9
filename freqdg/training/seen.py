"""Which images a model has trained on, by their digests."""

from pathlib import Path

import numpy as np
import torch

from freqdg.data.splits import Partition
from freqdg.data.store import ImageStore
from freqdg.training import run_folder as files
from freqdg.training.inference import model_path


def read_marks(run: str | Path) -> np.ndarray | None:
    """None for a model that has no such record beside it."""
    path = model_path(run).with_name(files.SEEN)
    if model_path(run).name != files.MODEL or not path.exists():
        return None
    return files.read_tensors(path)[0]["marks"].numpy().view(np.uint64)


def were_seen(marks: np.ndarray, store: ImageStore, indices: np.ndarray) -> np.ndarray:
    return np.isin(store.marks(indices), marks).max(axis=1)


def store_marks(folder: Path, store: ImageStore, partition: Partition, init_from: str | None) -> str | None:
    """A fine-tuned model has its origin's too. Returns a warning if those may include images of a target."""
    if (inherited := read_marks(init_from) if init_from else np.zeros(0, np.uint64)) is None:
        return f"{init_from} has no record of the images that it trained on, which may include a target's"
    marks = np.union1d(store.marks(np.concatenate(partition.train)), inherited)
    files.write_tensors(folder / files.SEEN, {"marks": torch.from_numpy(marks.view(np.int64))}, {})
    if count := were_seen(inherited, store, partition.target).sum():
        return f"{init_from} trained on {count:,} of the target images, so their score is not that of an unseen domain"
    return None
