"""Leaving one domain out, and drawing training batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from freqdg.data.catalog import Catalog
from freqdg.data.names import Split
from freqdg.errors import UserError


@dataclass(frozen=True)
class Partition:
    """Indices into a catalog."""

    train: list[np.ndarray]  # one per source domain
    validation: np.ndarray
    target: np.ndarray

    def all(self) -> np.ndarray:
        return np.concatenate([*self.train, self.validation, self.target])

    def without(self, indices: list[int]) -> "Partition":
        *train, validation, target = (
            np.setdiff1d(part, indices) for part in (*self.train, self.validation, self.target)
        )
        return _checked(Partition(train, validation, target))


def _checked(partition: Partition) -> Partition:
    if not all(map(len, (*partition.train, partition.validation, partition.target))):
        raise UserError("there are too few images: each source needs some to train on, and one class at least two")
    return partition


def _source_split(catalog: Catalog, domain: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The domain's own split, or else a stratified 9 : 1 of what is not set aside for testing."""
    indices = np.flatnonzero(catalog.domain == domain)
    split = catalog.split[indices]
    validation = indices[split & Split.VALIDATION != 0]
    train = indices[(split & Split.TRAIN != 0) | (split == 0)]
    if not len(train):  # a domain that is only ever listed whole
        train = np.setdiff1d(indices, validation)
    if not len(validation):
        random, labels = np.random.default_rng([seed, domain]), catalog.label[train]
        members = [random.permutation(train[labels == label]) for label in np.unique(labels)]
        validation = np.sort(np.concatenate([m[: max(round(len(m) / 10), len(m) > 1)] for m in members]))
    return np.setdiff1d(train, validation), validation


def leave_one_out(catalog: Catalog, target: int, seed: int) -> Partition:
    """The target is all of its domain, whatever splits it has."""
    sources = [_source_split(catalog, domain, seed) for domain in range(len(catalog.domains)) if domain != target]
    if not sources:
        raise UserError(f"the data has one domain, {catalog.domains[0]}; training needs a source and a target")
    train, validation = zip(*sources, strict=True)
    return _checked(Partition(list(train), np.concatenate(validation), np.flatnonzero(catalog.domain == target)))


def _shuffled(pool: np.ndarray, seed: list[int], start: int) -> Iterator[int]:
    first, skipped = divmod(start, len(pool))
    for epoch in count(first):
        yield from np.random.default_rng([*seed, epoch]).permutation(pool)[skipped if epoch == first else 0 :]


def training_batches(pools: list[np.ndarray], batch_size: int, seed: int, first_step: int) -> Iterator[np.ndarray]:
    """Endless batches that take from the pools in turn. A step's batch is the same wherever the run starts."""
    drawn, total = first_step * batch_size, len(pools)
    streams = [_shuffled(pool, [seed, 1, i], (drawn + total - 1 - i) // total) for i, pool in enumerate(pools)]
    for start in count(drawn, batch_size):
        yield np.array([next(streams[slot % total]) for slot in range(start, start + batch_size)])
