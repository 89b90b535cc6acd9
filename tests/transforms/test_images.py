"""The kinds of image that go in and come out."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from freqdg.transforms import AmplitudeMix, FrequencyNoise, StandardAugmentation

PIXELS = torch.randint(256, (2, 3, 12, 10), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
PICTURES = [Image.fromarray(x.permute(1, 2, 0).numpy()) for x in PIXELS]
TRANSFORMS = [AmplitudeMix(partners=[(Image.new("L", (5, 7), 200), 3)]), FrequencyNoise(2, p=1), StandardAugmentation()]
each_transform = pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: type(transform).__name__)


def seeded(transform, *inputs):
    torch.manual_seed(0)
    return transform(*inputs)


@each_transform
def test_every_kind_gives_the_floating_point_result_rounded(transform):
    batch, one = ((255 * seeded(transform, x / 255)).round().byte() for x in (PIXELS, PIXELS[0]))
    assert not torch.equal(batch, PIXELS) and torch.equal(seeded(transform, PIXELS), batch)
    assert torch.equal(v2.functional.pil_to_tensor(seeded(transform, PICTURES[0])), one)
    assert torch.equal(torch.stack(list(map(v2.functional.pil_to_tensor, seeded(transform, PICTURES)))), batch)
    assert isinstance(out := seeded(transform, tv_tensors.Image(PIXELS[0])), tv_tensors.Image) and torch.equal(out, one)
    labels = torch.tensor([4, 5])
    for inputs in ([(PIXELS, labels)], [[PIXELS, labels]], [PIXELS, labels]):
        out = seeded(v2.Compose([transform, v2.Identity()]), *inputs)
        assert torch.equal(out[0], batch) and out[1] is labels and isinstance(out, list) == isinstance(inputs[0], list)


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_a_picture_keeps_its_mode_and_its_alpha(mode):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 8, 4), dtype=np.uint8)).convert(mode)
    out = FrequencyNoise(2, p=1)(picture)
    assert out.mode == mode and out != picture and (mode == "L" or out.getchannel("A") == picture.getchannel("A"))


def test_masks_pass_a_transform_that_moves_nothing_and_stop_one_that_does():
    mask = tv_tensors.Mask(torch.ones(1, 12, 10, dtype=torch.uint8))
    assert TRANSFORMS[0](PIXELS[0], mask)[1] is mask and TRANSFORMS[0](*PICTURES)[1] is PICTURES[1]
    with pytest.raises(TypeError, match="takes no masks or boxes"):
        StandardAugmentation()(PIXELS[0], {"masks": mask})
    with pytest.raises(ValueError, match="has mode P"):
        FrequencyNoise()(PICTURES[0].convert("P"))


class Transformed(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return v2.Compose([*TRANSFORMS, v2.PILToTensor()])(PICTURES[0], index)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_of_a_loaders_workers_makes_its_own_draws():
    loader = torch.utils.data.DataLoader(Transformed(), 2, num_workers=2, multiprocessing_context="fork", timeout=60)
    images, labels = map(torch.cat, zip(*loader, strict=True))
    assert labels.tolist() == [0, 1, 2, 3] and images.dtype == torch.uint8 and len(images.unique(dim=0)) == 4


def test_a_window_at_full_weight_is_fourier_domain_adaptation():
    source, target = (0.4 + 0.2 * torch.rand(3, 30, 41, dtype=torch.float64) for _ in range(2))
    own, theirs = (torch.fft.fftshift(torch.fft.fft2(x), (1, 2)) for x in (source, target))
    amplitude, centre = own.abs(), (slice(None), slice(15 - 3, 15 + 4), slice(20 - 3, 20 + 4))
    amplitude[centre] = theirs.abs()[centre]
    expected = torch.fft.ifft2(torch.fft.ifftshift(torch.polar(amplitude, own.angle()), (1, 2))).real
    torch.testing.assert_close(AmplitudeMix((1, 1), window=0.1)(source.float(), target.float()), expected.float())
