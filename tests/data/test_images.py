import numpy as np
import pytest
import torch
from PIL import Image

from freqdg.data import open_dataset, store
from freqdg.data.images import decode, try_decode
from freqdg.errors import UserError
from tests.datasets import write_tree


def palette():
    image = Image.new("P", (18, 18), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("L", (18, 18), 77), "grey.png", {}, (77, 77, 77)),
        (Image.new("1", (18, 18), 1), "bits.png", {}, (255, 255, 255)),
        (palette(), "palette.gif", {}, (10, 20, 30)),
        (palette(), "clear.png", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGBA", (18, 18), (0, 0, 200, 128)), "alpha.png", {}, (127, 127, 227)),
        (Image.new("LA", (18, 18), (0, 0)), "ink.png", {}, (255, 255, 255)),
        (Image.new("CMYK", (18, 18), (255, 0, 0, 0)), "cyan.jpg", {}, (0, 255, 255)),
        (Image.new("I;16", (18, 18), 0x4040), "deep.png", {}, (64, 64, 64)),
        (Image.new("F", (18, 18), 0.25), "float.tif", {}, (64, 64, 64)),
        (Image.new("RGB", (18, 18), (9, 99, 199)), "profile.png", {"icc_profile": b"broken"}, (9, 99, 199)),
        (Image.new("RGB", (6500, 4000), (9, 99, 199)), "large.jpg", {}, (9, 99, 199)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_load_as_a_viewer_shows_them(tmp_path, image, name, options, colour):
    image.save(tmp_path / name, **options)
    pixels = decode(tmp_path / name, 32)
    assert pixels.shape == (3, 32, 32)
    assert np.abs(pixels - np.array(colour)[:, None, None]).max() <= 2


def test_exif_rotation_is_applied(tmp_path):
    image, exif = Image.new("L", (40, 20)), Image.Exif()
    image.paste(255, (0, 0, 20, 20))
    exif[0x0112] = 6  # a viewer turns it clockwise, so the left half ends on top
    image.save(tmp_path / "turned.jpg", exif=exif)
    pixels = decode(tmp_path / "turned.jpg", 16)
    assert pixels[:, :6].min() > 250 and pixels[:, 10:].max() < 5


@pytest.mark.parametrize("side", [9000, 60000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    assert "limit of 80,000,000" in try_decode(tmp_path / "huge.pgm", 32)


def test_every_unreadable_image_is_named(tmp_path):
    write_tree(tmp_path)
    (tmp_path / "Art/dog/0.png").write_bytes(b"")
    (tmp_path / "sketch/dog/1.png").write_bytes((tmp_path / "sketch/dog/0.png").read_bytes()[:200])
    (tmp_path / "sketch/train/2.png").symlink_to("nowhere")
    images = store.ImageStore(open_dataset(tmp_path), np.arange(19), 16, torch.device("cpu"))
    with pytest.raises(
        UserError, match=r"(?s)3 of the images.*Art/dog/0.png: not in.*dog/1.png: .*truncated.*2.png: No such"
    ):
        images.require_readable("")


def test_a_set_too_large_to_keep_gives_the_same_batches(tmp_path, monkeypatch):
    write_tree(tmp_path)
    arguments, batches = (
        (open_dataset(tmp_path), np.arange(17, 1, -1), 16, torch.device("cpu")),
        np.arange(2, 18).reshape(8, 2),
    )
    kept = store.ImageStore(*arguments)
    monkeypatch.setattr(store, "MOST_BYTES_KEPT", 0)
    streamed = store.ImageStore(*arguments)
    assert kept.kept is not None and streamed.kept is None
    for first, second in zip(kept.batches(batches), streamed.batches(batches), strict=True):
        assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("dtype", "grey", "odd"),
    [
        *((np.float32, 0.25, odd) for odd in (1.001, np.nan, np.inf, 40, -0.01)),
        *((np.float32, 64, odd) for odd in (255.3, np.nan)),
        (np.float32, 0x4040, 65535),
        (np.int32, 64, 255),
        (np.int32, 0x4040, 65535),
    ],
)
def test_one_odd_pixel_does_not_change_a_32_bit_images_range(tmp_path, dtype, grey, odd):
    values = np.full((18, 18), grey, dtype)
    values[0, 0] = odd
    Image.fromarray(values).save(tmp_path / "deep.tif")
    assert (decode(tmp_path / "deep.tif", 18)[:, 1:] == 64).all()


@pytest.mark.parametrize("values", [np.linspace(-1, 1, 324), np.linspace(0, 1e6, 324)])
def test_a_32_bit_image_in_no_known_range_is_refused(tmp_path, values):
    Image.fromarray(values.reshape(18, 18).astype(np.float32)).save(tmp_path / "odd.tif")
    assert "they must lie in 0 to 1" in try_decode(tmp_path / "odd.tif", 18)
