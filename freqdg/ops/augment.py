"""The arithmetic of `freqdg.transforms`, which draws the random numbers.

Each result is clipped to [0, 1], widened to hold the image that it came from.
"""

import torch
from torch import Tensor

from freqdg.ops import dispatch
from freqdg.ops.checks import REAL, check_matches, check_tensor
from freqdg.ops.flops import fft_flops
from freqdg.ops.record import Case, Layouts, Op
from freqdg.ops.reference import working_dtype
from freqdg.ops.reference.spectrum import low_band
from freqdg.ops.registration import register


def _layouts(images: Tensor, radius: int) -> Layouts:
    check_tensor("images", images, REAL)
    if images.ndim != 4:
        raise ValueError(f"images has shape {list(images.shape)}; it must be [batch, channels, height, width]")
    if not 0 <= radius <= max(images.shape[2:]):
        raise ValueError(f"radius is {radius}; it must be between 0 and the longer side, {max(images.shape[2:])}")
    return [(images.shape, images.dtype)]


def _describe_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor, radius: int) -> Layouts:
    layouts = _layouts(images, radius)
    check_matches("others", others, images.shape, images.dtype, images.device)
    check_matches("partners", partners, images.shape[:1], torch.int64, images.device)
    check_matches("weight", weight, images.shape[:1], working_dtype(images.dtype), images.device)
    return layouts


def _describe_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Layouts:
    layouts = _layouts(images, radius)
    batch, _, height, width = images.shape
    for name, field in (("factor", factor), ("shift", shift)):
        check_matches(name, field, (batch, height, width // 2 + 1), working_dtype(images.dtype), images.device)
    return layouts


def amplitude_mix(
    images: Tensor, others: Tensor, partners: Tensor, weight: Tensor, radius: int | None = None
) -> Tensor:
    """Moves each image's amplitudes `weight` of the way to those of `others[partners % batch]`. A zero has phase 0.

    With a `radius`, only those inside it move.
    """
    return _mix(
        images, others, partners, weight, max(images.shape[-2:]) if radius is None else radius, dispatch.requested()
    )


def frequency_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Tensor:
    """`factor * value + shift` on the half spectrum: the amplitude inside `radius`, and the phase outside it.

    The result must be real. So the DC and Nyquist columns mirror their first halves of `factor` and `shift`, and the
    frequencies that are their own mirror images keep their phase.
    """
    return _noise(images, factor, shift, radius, dispatch.requested())


def _parts(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Real arithmetic is several times faster than abs(), angle() and polar(), and Inductor can fuse it."""
    real, imaginary = (part.contiguous() for part in torch.view_as_real(torch.fft.rfft2(images.float())).unbind(-1))
    return real, imaginary, torch.addcmul(real * real, imaginary, imaginary).sqrt_()


def _images(real: Tensor, imaginary: Tensor, like: Tensor) -> Tensor:
    return torch.fft.irfft2(torch.complex(real, imaginary), like.shape[2:]).clamp_(0, 1).to(like.dtype)


def _plain_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor, radius: int | None = None) -> Tensor:
    real, imaginary, amplitude = _parts(images)
    theirs = amplitude if others is images else _parts(others)[2]
    share = weight.view(-1, 1, 1, 1)
    share = share if radius is None else share * low_band(images.shape[2], images.shape[3], radius, images.device)
    gain = torch.lerp(amplitude, theirs[partners], share).div_(amplitude)
    return _images(real * gain, imaginary * gain, images)


def _plain_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Tensor:
    (real, imaginary, amplitude), band = (
        _parts(images),
        low_band(images.shape[2], images.shape[3], radius, images.device),
    )
    amplitude = torch.addcmul((shift * band)[:, None], amplitude, factor.where(band, 1)[:, None])
    phase = torch.addcmul((shift * ~band)[:, None], torch.atan2(imaginary, real), factor.where(~band, 1)[:, None])
    return _images(amplitude * phase.cos(), amplitude * phase.sin(), images)


def away_from_the_cut(images: Tensor) -> Tensor:
    """Turns the frequencies whose phase is near ±π by half a turn. Rounding decides which sign those would get."""
    spectrum = torch.fft.rfft2(images)
    return torch.fft.irfft2(torch.where(spectrum.angle().abs() > 3, -spectrum, spectrum), images.shape[-2:])


def _condition(_: Case, tensors: list[Tensor], generator: torch.Generator) -> list[Tensor]:
    images, *rest = (x.uniform_(generator=generator) for x in tensors)
    return [away_from_the_cut(images), *rest]


def _condition_mix(case: Case, tensors: list[Tensor], generator: torch.Generator) -> list[Tensor]:
    images, others, _, weight = _condition(case, tensors, generator)
    return [images, others, torch.randperm(len(images), generator=generator), weight]


def _flops(images: Tensor, transforms: int) -> tuple[float, float]:
    return transforms * fft_flops(images.numel(), images.shape[2] * images.shape[3]), 0


_IMAGES = (8, 3, 224, 224)
_mix = register(
    Op(
        name="amplitude_mix",
        module="augment",
        inputs=("images", "others", "partners", "weight"),
        options={"radius": int},
        describe=_describe_mix,
        flops=lambda images, *_: _flops(images, 3),
        has_backward=False,
        function=amplitude_mix,
        plain=_plain_mix,
        examples=(((_IMAGES, _IMAGES, (8,), (8,)), {}),),
        dtypes={"partners": torch.int64, "weight": torch.float32},
        condition=_condition_mix,
        stand_ins=lambda shapes: {"radius": shapes[0][-1] // 4},
    )
)
_noise = register(
    Op(
        name="frequency_noise",
        module="augment",
        inputs=("images", "factor", "shift"),
        options={"radius": int},
        describe=_describe_noise,
        flops=lambda images, *_: _flops(images, 2),
        has_backward=False,
        function=frequency_noise,
        plain=_plain_noise,
        examples=(((_IMAGES, (8, 224, 113), (8, 224, 113)), {"radius": 25}),),
        dtypes={"factor": torch.float32, "shift": torch.float32},
        condition=_condition,
        stand_ins=lambda shapes: {"radius": shapes[0][-1] // 8},
    )
)
