"""A run's view of some images: its augmentations, and FFDI's two bands."""

import numpy as np
import torch
from torch import Tensor

from freqdg.data import Catalog
from freqdg.data.store import ImageStore
from freqdg.ops import frequency_split
from freqdg.training.methods import Disentangle, Erm, MomentumTeacher


def sample_domains(catalog: Catalog, count: int, size: int, device: torch.device) -> dict[str, Tensor]:
    """Up to `count` readable images of each domain, in [0, 1], the same ones each time."""
    samples = {}
    for index, domain in enumerate(catalog.domains):
        chosen = np.random.default_rng(index).permutation(np.flatnonzero(catalog.domain == index))[:count]
        store = ImageStore(catalog, chosen, size, device, quiet=True)
        readable = chosen[~np.isin(chosen, list(store.unreadable))]
        if not len(readable):
            store.require_readable(f"That is all that were drawn from {domain}:")
        ((samples[domain], _),) = store.batches([readable])
    return samples


def augmented(method: Erm, images: Tensor) -> dict[str, Tensor]:
    rows = {"image": images, "standard": method.augment(images)}
    if isinstance(method, MomentumTeacher):
        rows["+ amplitude mix"] = method.mix(rows["standard"], rows["standard"].roll(1, 0))
    elif isinstance(method, Disentangle) and method.noise is not None:
        rows["+ frequency noise"] = method.noise(rows["standard"])
    return rows


@torch.no_grad()
def reconstructed(method: Disentangle, images: Tensor) -> dict[str, Tensor]:
    """Each band beside what its decoder draws, in the images' own colours. The high band is centred on grey."""
    inputs, rows = method.normalise(images), {"image": images}
    bands = dict(zip(("low", "high"), frequency_split(inputs, method.radius), strict=True))
    for band, feature in method.model.disentangle(inputs).items():
        centre = method.mean if band == "low" else 0.5
        rows[f"{band}-pass"] = bands[band] * method.deviation + centre
        rows[f"{band}, redrawn"] = method.decoders[band](feature) * method.deviation + centre
    return rows
