"""Scoring a model on each domain, with every process taking its share of the images."""

from typing import Any

import numpy as np
import torch
from torch import nn

from freqdg.data.store import ImageStore
from freqdg.training.device import autocast
from freqdg.training.inference import Preprocess, classify
from freqdg.training.world import World


def accuracy(confusion: np.ndarray) -> float:
    return float(100 * confusion.trace() / confusion.sum())


class Scorer:
    def __init__(self, store: ImageStore, preprocess: Preprocess, world: World) -> None:
        self.store, self.preprocess, self.world = store, preprocess, world

    def confusions(self, model: nn.Module, indices: np.ndarray, precision: str) -> dict[str, Any]:
        """[true class, predicted class] for each domain among `indices`. It leaves `model` in evaluation mode."""
        catalog, world = self.store.catalog, self.world
        world.copy_from_leader(list(model.buffers()))
        share = np.array_split(indices, world.size)[world.rank]
        with autocast(world.device, precision):
            predicted = classify(model.eval(), self.preprocess, self.store, share)
        domains = np.unique(catalog.domain[indices])
        counts = np.zeros((len(domains), *(len(catalog.classes),) * 2), np.int64)
        np.add.at(counts, (np.searchsorted(domains, catalog.domain[share]), catalog.label[share], predicted), 1)
        counts = world.total(torch.from_numpy(counts).to(world.device)).cpu().numpy()
        return {catalog.domains[domain]: table for domain, table in zip(domains, counts, strict=True)}
