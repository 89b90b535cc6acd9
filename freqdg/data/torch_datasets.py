"""A mapping from domain names to torch data sets of (image, label), read once."""

import io
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from freqdg.data.catalog import Catalog, Entry, build_catalog, digest
from freqdg.data.images import to_rgb
from freqdg.data.spool import Spool
from freqdg.data.waiting import waiting
from freqdg.errors import UserError

_READ_TWICE = 8  # images, to find a random transform


def _picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if not isinstance(image, (torch.Tensor, np.ndarray)):
        raise ValueError(f"its image is a {type(image).__name__}; it must be a PIL image, a tensor or an array")
    pixels = image.detach().cpu() if isinstance(image, torch.Tensor) else torch.from_numpy(image.copy())
    pixels = pixels.movedim(0, 2) if isinstance(image, torch.Tensor) and pixels.ndim == 3 else pixels
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"its image is {list(image.shape)}; a tensor must be [C, H, W], and an array [H, W, C]")
    if pixels.is_floating_point():
        if not (pixels.min() > -0.002 and pixels.max() < 1.002):
            raise ValueError(
                f"its pixels run from {pixels.min():.3g} to {pixels.max():.3g}; they must lie in 0 to 1, so leave out "
                "any normalisation"
            )
        pixels = (pixels.float() * 255).round().clamp(0, 255).byte()
    if pixels.dtype != torch.uint8:
        raise ValueError(f"its image has dtype {pixels.dtype}; it must be uint8 or floating point")
    return to_rgb(Image.fromarray(pixels.squeeze(2).numpy() if pixels.ndim == 3 else pixels.numpy()))


def _class_name(label: Any, classes: Any) -> str:
    label = label.item() if isinstance(label, (torch.Tensor, np.ndarray, np.generic)) else label
    if isinstance(label, str) and label.strip():
        return label
    if not isinstance(label, int) or label < 0 or (classes and label >= len(classes)):
        raise ValueError(f"its label is {label!r}; it must be a class's name or number")
    return str(classes[label] if classes else int(label))


def _classes(dataset: Any, index: int) -> Any:
    """Of the data set that an item comes from. A wrapper that makes its own items may have relabelled them."""
    if hasattr(dataset, "classes"):
        return dataset.classes
    if type(dataset).__getitem__ is Subset.__getitem__:
        return _classes(dataset.dataset, dataset.indices[index])
    if type(dataset).__getitem__ is ConcatDataset.__getitem__:
        part = int(np.searchsorted(dataset.cumulative_sizes, index, "right"))
        return _classes(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return None


def _items(domain: str, dataset: Any) -> Iterator[tuple[Image.Image, str]]:
    if isinstance(dataset, (IterableDataset, str)) or not hasattr(dataset, "__getitem__") or not len(dataset):
        raise UserError(f"data[{domain!r}] must be a data set with a length and items, and not empty")
    for index in range(len(dataset)):
        item, classes = dataset[index], _classes(dataset, index)
        try:
            if not isinstance(item, (tuple, list)) or len(item) != 2:
                raise ValueError("it must be a pair (image, label)")
            yield _picture(item[0]), _class_name(item[1], None if classes is None else list(classes))
        except (ValueError, RuntimeError) as error:
            raise UserError(f"data[{domain!r}][{index}]: {error}") from error


def read_datasets(datasets: Mapping[str, Any], size: int) -> Catalog:
    """Keeps each image at `size`. A number is named by its data set's `classes`, so each may count its own way."""
    if not datasets or not all(isinstance(domain, str) and domain.strip() for domain in datasets):
        raise UserError(f"data has the keys {list(datasets)}; they must be the domains' names")
    spool, entries, digests = Spool(), [], {}
    for domain in sorted(datasets):
        first, again = (list(islice(_items(domain, datasets[domain]), _READ_TWICE)) for _ in range(2))
        if first != again:
            raise UserError(f"data[{domain!r}] changes from one reading to the next; leave the augmentation to freqdg")
        for image, label in waiting(_items(domain, datasets[domain]), f"reading {domain}", len(datasets[domain])):
            image.resize((size, size), Image.Resampling.BILINEAR).save(encoded := io.BytesIO(), "BMP")
            entries.append(Entry(spool.add(encoded.getvalue(), domain), domain, label))
            digests[entries[-1].name] = digest(image.tobytes())
    catalog = build_catalog("data sets", spool, entries)
    # Of the originals, so that runs at two image sizes are on the same data.
    vars(catalog)["digests"] = np.array([digests[name] for name in catalog.names.to_pylist()], "<u8")
    return catalog
