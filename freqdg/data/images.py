"""Decoding one image as a viewer shows it."""

import io
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps

from freqdg.errors import is_out_of_memory

MOST_PIXELS = 80_000_000


def _white(values: np.ndarray) -> int:
    """32-bit pixels have no fixed range: the first usual one that holds all but a few of those that are not black."""
    lit = values[np.isfinite(values) & (values != 0)]
    low, high = np.quantile(lit, [0.01, 0.99]) if len(lit) else (0, 0)
    for white in (1, 255, 65535)[values.dtype.kind != "f" :]:
        if -0.1 * max(high, 1) <= low and high <= 1.1 * white:
            return white
    raise ValueError(f"its values run from {low:.4g} to {high:.4g}; they must lie in 0 to 1, 0 to 255 or 0 to 65,535")


def _eight_bit(image: Image.Image, sixteen_bits: bool) -> Image.Image:
    """Pillow would clip 16-bit and floating-point grey at 255. NaN is black."""
    values = np.asarray(image)
    white = 65535 if sixteen_bits else _white(values)
    scaled = np.nan_to_num(values.astype(np.float64)).clip(0, white) * (255 / white)
    grey = Image.fromarray(scaled.round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, in sRGB, and on white where it is transparent."""
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image, sixteen_bits)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        try:
            return (
                ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )
        except ImageCms.PyCMSError:  # viewers ignore a broken profile too
            pass
    return image.convert("RGB")


def resized(image: Image.Image, size: int) -> np.ndarray:
    """[3, size, size], uint8. The whole image is kept, so its aspect ratio is not."""
    return np.asarray(to_rgb(image).resize((size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1).copy()


def decode(file: IO[bytes] | Path, size: int) -> np.ndarray:
    with Image.open(file) as image:
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(f"{image.width} x {image.height} pixels is past the limit of {MOST_PIXELS:,}")
        image.draft(None, (4 * size, 4 * size))  # a large JPEG is decoded at a fraction of its size
        return resized(image, size)


def try_decode(file: IO[bytes] | Path, size: int) -> np.ndarray | str:
    """The pixels, or what is wrong."""
    try:
        return decode(file, size)
    except Image.UnidentifiedImageError:
        return "not in an image format that Pillow reads"
    except Image.DecompressionBombError:
        return f"past the limit of {MOST_PIXELS:,} pixels"
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        if is_out_of_memory(error):
            raise
        return str(error) or type(error).__name__
