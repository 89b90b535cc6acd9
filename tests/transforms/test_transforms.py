import math

import pytest
import torch
from torchvision.transforms import v2

from freqdg.ops.augment import away_from_the_cut
from freqdg.transforms import AmplitudeMix, FrequencyNoise, StandardAugmentation
from freqdg.transforms.frequency import draw_noise
from tests.oracles import error


def images(count=4, size=(16, 18)):
    return 0.5 + 0.02 * torch.randn(count, 3, *size)  # far from the clip


def test_amplitude_mix_blends_amplitudes_by_one_weight_and_keeps_the_phase():
    x, others = images(), images() * 0.8
    own, other, mixed = (torch.fft.fft2(t.double()) for t in (x, others, AmplitudeMix(0.6)(x, others)))
    weight = ((mixed.abs() - own.abs()) / (other.abs() - own.abs()))[:, :1, :1, :1]
    assert ((weight > 0) & (weight < 0.6)).all() and weight.std() > 0.01
    assert error(mixed, torch.polar(torch.lerp(own.abs(), other.abs(), weight), own.angle())) < 1e-5


def test_amplitude_mix_takes_another_image_of_the_batch_even_for_a_black_one():
    mixed = AmplitudeMix()(torch.stack([torch.zeros(3, 8, 8), torch.ones(3, 8, 8)]))
    assert ((mixed > 0) & (mixed < 1)).all()


def test_frequency_noise_changes_amplitude_inside_the_radius_and_phase_outside():
    x = images(64)
    before, after = (torch.fft.rfft2(t.double()) for t in (x, FrequencyNoise(3, p=1)(x)))
    outer, inner = (..., slice(4, None)), (..., slice(1, 4), slice(1, 4))
    assert error(after[outer].abs(), before[outer].abs()) < 1e-4
    turn = (after[outer] / before[outer]).angle()
    assert turn.std() > 0.3 and turn.abs().max() <= 0.2 * torch.pi + torch.pi / 6 + 1e-3
    assert (after[inner] / before[inner]).angle().sin().abs().max() < 1e-3
    gain = after[..., 0, 0].real / before[..., 0, 0].real
    assert 0.49 < gain.min() < 0.6 and 1.4 < gain.max() < 1.51
    assert error(gain, gain[:, :1].expand_as(gain)) < 1e-3


def test_frequency_noise_treats_both_halves_of_the_band_alike():
    factor, shift = draw_noise(torch.full((500, 1, 10, 8), 0.5), 2)
    inside = torch.zeros(10, 5, dtype=torch.bool)
    inside[[0, 1, 2, 8, 9], :3] = True
    spread = (factor - 1).abs().amax(0)
    assert ((spread > 0.48) & (spread <= 0.5))[inside].all() and ((spread > 0.19) & (spread < 0.201))[~inside].all()
    assert shift.std(0)[inside].tolist() == pytest.approx([(80 * 0.25e-3) ** 0.5] * 15, rel=0.12)
    assert shift.abs().amax(0)[~inside].tolist() == pytest.approx([torch.pi / 6] * 35, rel=0.03)


@pytest.mark.parametrize("transform", [AmplitudeMix(), FrequencyNoise(3.5), FrequencyNoise(math.inf, p=1)], ids=str)
def test_they_run_on_the_kernels_and_a_seed_means_the_same_in_float64(transform, ran):
    x, results = away_from_the_cut(torch.rand(6, 3, 16, 18)), []
    for same in (x, x.double()):
        torch.manual_seed(1)
        results.append(transform(same))
    assert [backend for _, backend in ran] == ["native", "reference"] and error(*results) < 1e-5


def test_frequency_noise_adds_hiss_thirty_decibels_down():
    flat = torch.full((200, 1, 16, 16), 0.5)
    hiss = torch.fft.rfft2(FrequencyNoise(3, p=1)(flat))[..., 1:4, 1:4].abs().square().mean()
    assert hiss / torch.fft.fft2(flat).abs().square().mean() == pytest.approx(1e-3, rel=0.1)


def test_frequency_noise_leaves_some_images_alone():
    x = images(200)
    assert 70 < (FrequencyNoise(3)(x) == x).flatten(1).all(1).sum() < 130


@pytest.mark.parametrize("shape", [(3, 20, 20), (2, 3, 20, 20)])
def test_they_compose_with_torchvision(shape):
    ours = [StandardAugmentation(), *[AmplitudeMix()] * (len(shape) == 4), FrequencyNoise(2, 1)]
    pipeline = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.CenterCrop(15), *ours])
    out = pipeline(torch.randint(256, shape, dtype=torch.uint8))
    assert out.shape == (*shape[:-2], 15, 15) and 0 <= out.min() < out.max() <= 1


@pytest.mark.parametrize("transform", [AmplitudeMix(), FrequencyNoise(3, p=1), StandardAugmentation()], ids=str)
def test_images_in_0_to_255_give_255_times_the_result(transform):
    x, results = torch.rand(4, 3, 16, 18), []
    x[:, :, 0, 0] = 1
    for scale in (1, 255):
        torch.manual_seed(1)
        results.append(transform(x * scale) / scale)
    assert error(*results) < 1e-4


@pytest.mark.parametrize("transform", [AmplitudeMix(0), StandardAugmentation(1, False, 0)], ids=str)
def test_normalised_images_keep_their_range(transform):
    x = 2 * torch.randn(2, 3, 8, 8)
    assert error(transform(x), x) < 1e-5


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 3, 8, 8)])
def test_one_image_needs_a_partner_to_mix_with(shape):
    with pytest.raises(ValueError, match="no partner"):
        AmplitudeMix()(torch.rand(shape))
    assert not torch.equal(AmplitudeMix()(x := torch.rand(shape), torch.rand(shape)), x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_standard_augmentation_takes_one_image_of_any_float_type_and_names_what_it_cannot_take(dtype):
    x = torch.rand(3, 10, 12).to(dtype)
    out = StandardAugmentation(least_area=1, flip=False, jitter=0)(x)
    assert out.dtype == dtype and error(out, x) < 1e-5
    with pytest.raises(ValueError, match="3 channels"):
        StandardAugmentation()(x[:1])
    with pytest.raises(TypeError, match=r"torch\.int32"):
        StandardAugmentation()(x.int())


def test_standard_augmentation_without_its_parts_is_the_identity():
    x = torch.rand(3, 3, 10, 12)
    assert error(StandardAugmentation(least_area=1, flip=False, jitter=0)(x), x) < 1e-5


def test_crops_keep_four_fifths_of_the_area_and_half_are_flipped():
    ramp = torch.linspace(0, 1, 65)
    x = torch.stack([ramp.expand(65, 65), ramp[:, None].expand(65, 65), torch.zeros(65, 65)]).expand(300, 3, 65, 65)
    out = StandardAugmentation(jitter=0)(x)
    width, height = 2 * (out[:, 0, 0, 48] - out[:, 0, 0, 16]), 2 * (out[:, 1, 48, 0] - out[:, 1, 16, 0])
    area = (width * height).abs()
    assert 0.799 < area.min() < 0.81 and 0.99 < area.max() < 1.001
    assert 120 < (width < 0).sum() < 180 and (height > 0).all()


def test_jitter_scales_grey_by_up_to_its_strength_and_leaves_it_grey():
    out = StandardAugmentation()(torch.full((300, 3, 4, 4), 0.5))
    assert error(out, out[:, :1].expand_as(out)) < 1e-5
    assert 0.299 < out.min() < 0.31 and 0.69 < out.max() < 0.701
