"""Dividing the images among training, validation and the targets, and drawing training batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from freqdg.data.catalog import Catalog
from freqdg.data.names import Split, split_named
from freqdg.errors import UserError


@dataclass(frozen=True)
class Partition:
    """Indices into a catalog."""

    train: list[np.ndarray]  # one per source domain
    validation: np.ndarray
    target: np.ndarray  # of every target domain; there may be none
    notes: tuple[str, ...] = ()  # on images that a user might expect to be trained on

    def all(self) -> np.ndarray:
        return np.concatenate([*self.train, self.validation, self.target])

    def without(self, indices: list[int]) -> "Partition":
        *train, validation, target = (
            np.setdiff1d(part, indices) for part in (*self.train, self.validation, self.target)
        )
        return _checked(Partition(train, validation, target, self.notes))

    def without_copies(self, catalog: Catalog) -> "Partition":
        """Without training images that are copies of those that the data set lists for validation."""
        listed, train = (
            self.validation[catalog.split[self.validation] & Split.VALIDATION != 0],
            np.concatenate(self.train),
        )
        copies = train[np.isin(catalog.digests[train], catalog.digests[listed]) & (catalog.digests[train] != 0)]
        if not len(copies):
            return self
        note = f"Not trained on: {len(copies):,} copies of validation images, such as {catalog.name(copies[0])}"
        return replace(self, notes=(*self.notes, note)).without(copies.tolist())


def _checked(partition: Partition) -> Partition:
    if not all(map(len, (*partition.train, partition.validation))):
        raise UserError("there are too few images: each source needs some to train on, and one class at least two")
    return partition


def _source_split(catalog: Catalog, domain: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The domain's own split, or else a stratified 9 : 1 of what is not set aside for testing."""
    indices = np.flatnonzero(catalog.domain == domain)
    split = catalog.split[indices]
    if (split == split_named(catalog.domains[domain])).all():  # a domain called `validation` is no split
        split = np.zeros_like(split)
    validation = indices[split & Split.VALIDATION != 0]
    train = indices[(split & Split.TRAIN != 0) | (split == 0)]
    if len(train) and not len(validation):
        random, labels = np.random.default_rng([seed, domain]), catalog.label[train]
        members = [random.permutation(train[labels == label]) for label in np.unique(labels)]
        validation = np.sort(np.concatenate([m[: max(round(len(m) / 10), len(m) > 1)] for m in members]))
    return np.setdiff1d(train, validation), validation


def divide(catalog: Catalog, source_domains: Sequence[int], targets: Sequence[int], seed: int) -> Partition:
    """A target is all of its domain, whatever splits it has."""
    sources = {catalog.domains[i]: _source_split(catalog, i, seed) for i in source_domains}
    train, idle = [pool for pool, _ in sources.values() if len(pool)], [n for n, s in sources.items() if not len(s[0])]
    note = f"{', '.join(idle)}, whose images are all set aside for validation or testing"
    if not train:
        raise UserError(f"there is nothing to train on: the sources are {note}")
    validation = np.concatenate([indices for _, indices in sources.values()])
    notes = (f"Not trained on: {note}",) if idle else ()
    return _checked(Partition(train, validation, np.flatnonzero(np.isin(catalog.domain, targets)), notes))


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
