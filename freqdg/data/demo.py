"""A four-domain digits set that needs no download. A demonstration, not Digits-DG.

The handwriting is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak), and the photographs are its
two sample images. No handwritten digit appears in two domains.
"""

import io
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from sklearn.datasets import load_digits, load_sample_images

from freqdg.data.catalog import Catalog, Entry, build_catalog
from freqdg.data.spool import Spool

_SIDE = 32
_FONTS = (
    "DejaVuSans.ttf",
    "DejaVuSans-Bold.ttf",
    "DejaVuSerif-Bold.ttf",
    "DejaVuSansMono-Oblique.ttf",
    "STIXGeneralBol.ttf",
)


def _ink(digit: np.ndarray) -> Image.Image:
    canvas = Image.new("L", (_SIDE, _SIDE))
    strokes = Image.fromarray((digit * (255 / 16)).astype(np.uint8)).resize((26, 26), Image.Resampling.BICUBIC)
    canvas.paste(strokes.point(lambda value: min(max(2 * value - 100, 0), 255)), (3, 3))
    return canvas


def _over_photo(ink: Image.Image, photo: np.ndarray, random: np.random.Generator) -> Image.Image:
    top, left = random.integers(0, np.array(photo.shape[:2]) - _SIDE)
    patch = photo[top : top + _SIDE, left : left + _SIDE].astype(int)
    return Image.fromarray(np.abs(patch - np.asarray(ink)[..., None]).astype(np.uint8))


def _outlined(ink: Image.Image) -> Image.Image:
    solid = ink.point(lambda value: 255 * (value > 60))
    return solid.filter(ImageFilter.CONTOUR)


def _printed(label: int, random: np.random.Generator) -> Image.Image:
    font = ImageFont.truetype(
        Path(matplotlib.get_data_path(), "fonts/ttf", random.choice(_FONTS)), int(random.integers(28, 36))
    )
    dark, light = tuple(random.integers(0, 100, 3)), tuple(random.integers(156, 256, 3))
    paper, ink = (dark, light) if random.random() < 0.5 else (light, dark)
    image = Image.new("RGB", (_SIDE, _SIDE), paper)
    ImageDraw.Draw(image).text(tuple(_SIDE / 2 + random.uniform(-2, 2, 2)), str(label), ink, font, anchor="mm")
    return image.rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR, fillcolor=paper)


def demo_digits() -> Catalog:
    random, digits, photos = np.random.default_rng(0), load_digits(), load_sample_images().images
    spool, entries = Spool(), []

    def add(domain: str, label: int, image: Image.Image) -> None:
        image.save(encoded := io.BytesIO(), "BMP")
        entries.append(Entry(spool.add(encoded.getvalue(), domain), domain, str(label)))

    for turn, index in enumerate(np.argsort(digits.target, kind="stable")):
        label, ink = int(digits.target[index]), _ink(digits.images[index])
        if turn % 3 == 0:
            add("plain", label, ink)
            add("printed", label, _printed(label, random))
        elif turn % 3 == 1:
            add("photo", label, _over_photo(ink, photos[turn % 2], random))
        else:
            add("outlined", label, _outlined(ink))
    return build_catalog("built-in", spool, entries)
