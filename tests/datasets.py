"""Small data sets on disk."""

import numpy as np
from PIL import Image

DOMAINS = ("Art", "Real_World", "sketch")
CLASSES = ("alarm clock", "dog", "train")


def write_image(path, label=0, seed=0):
    """Noise with a bright band whose place gives the class."""
    pixels = np.random.default_rng(seed).integers(0, 100, (20, 24, 3), np.uint8)
    pixels[6 * label + 1 : 6 * label + 6] += 150
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_tree(root, count=2, pattern="{domain}/{name}/{i}.png"):
    """Returns (path, domain, label, i) for each image."""
    rows = []
    for domain in DOMAINS:
        for label, name in enumerate(CLASSES):
            for i in range(count):
                path = pattern.format(domain=domain, name=name, i=i, split="val" if i == 0 else "train")
                write_image(root / path, label, seed=len(rows))
                rows.append((path, domain, label, i))
    return rows


def counts(count=2):
    return {domain: dict.fromkeys(CLASSES, count) for domain in DOMAINS}
