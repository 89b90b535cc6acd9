"""Some images of each domain, for figures."""

import numpy as np
import torch
from torch import Tensor

from freqdg.data import Catalog
from freqdg.data.store import ImageStore


def sample_domains(catalog: Catalog, count: int, size: int, device: torch.device) -> dict[str, Tensor]:
    """Up to `count` readable images of each domain, in [0, 1], the same ones each time."""
    samples = {}
    for index, domain in enumerate(catalog.domains):
        chosen = np.random.default_rng(index).permutation(np.flatnonzero(catalog.domain == index))[:count]
        store = ImageStore(catalog, chosen, size, device, quiet=True)
        readable = chosen[~np.isin(chosen, list(store.unreadable))]
        if not len(readable):
            store.require_readable(f"That is all that were drawn from {domain}:")
        samples[domain] = next(store.batches([readable])).images
    return samples
