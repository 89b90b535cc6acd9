"""Amplitude mixing and frequency noise, as the middle one of passes.py's three. images is [batch, channels, H, W].

Products keep float32's digits whatever the images' dtype: the phase of a weak frequency would not survive fewer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import on_device_of
from .definitions import clip_range
from .dft import is_own_mirror, mirror, multiply
from .launching import Launcher
from .passes import Passes, beyond_limits, line_layout, line_spectrum, line_tables, store_line

_PRECISION = tl.constexpr("tf32x3")
_PI = tl.constexpr(3.14159265358979323846)
_TINY = tl.constexpr(2.0**-126)


@triton.jit
def _polar(spectrum: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The amplitude, and the direction's two parts. A zero points along the real axis."""
    re, im = tl.split(spectrum)
    square = re * re + im * im
    absent = square < _TINY
    inverse = tl.where(absent, 0.0, tl.rsqrt(tl.where(absent, 1.0, square)))
    return square * inverse, tl.where(absent, 1.0, re * inverse), im * inverse


@triton.jit
def _phase(re: tl.tensor, im: tl.tensor) -> tl.tensor:
    """Of a unit vector, from a minimax fit of the arctangent on [0, 1]."""
    x, y = tl.abs(re), tl.abs(im)
    t = tl.minimum(x, y) / tl.maximum(x, y)
    u = t * t
    tail = 0.0964219405 + u * (-0.0559122743 + u * (0.0218629173 - u * 0.00405455501))
    angle = t * (0.999999336 + u * (-0.333298608 + u * (0.199465655 + u * (-0.139086286 + u * tail))))
    angle = tl.where(x < y, _PI / 2 - angle, angle)
    angle = tl.where(re < 0, _PI - angle, angle)
    return tl.where(im < 0, -angle, angle)


@triton.jit
def _rotation(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """exp(i angle), as the square of exp(i angle / 2). The library's sine would need local memory."""
    x = 0.5 * angle - _PI * tl.floor(angle * (0.5 / _PI) + 0.5)
    u = x * x
    sine = x * (1 + u * (-1 / 6 + u * (1 / 120 + u * (-1 / 5040 + u * (1 / 362880 - u * (1 / 39916800))))))
    cosine = 1 + u * (-0.5 + u * (1 / 24 + u * (-1 / 720 + u * (1 / 40320 + u * (-1 / 3628800 + u * (1 / 479001600))))))
    return cosine * cosine - sine * sine, 2 * sine * cosine


@triton.jit
def _noise_at(
    factor: tl.tensor, shift: tl.tensor, h: tl.tensor, w: tl.tensor, exists: tl.tensor, radius: tl.tensor,
    H: tl.constexpr, W: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """(factor, shift, whether they act on the amplitude). A frequency past the half takes its mirror image's."""
    mirrored, column = 2 * w > W, tl.minimum(w, W - w)
    low = (h <= radius) & (column <= radius)
    used = exists & (low | ~(is_own_mirror(h, H) & is_own_mirror(w, W)))  # a real value has no phase to move
    at = tl.where(mirrored, mirror(h, H), h) * (W // 2 + 1) + column
    return tl.load(factor + at, used, 1.0), tl.load(shift + at, used, 0.0) * tl.where(mirrored & ~low, -1.0, 1.0), low


@Launcher
@triton.jit(do_not_specialize=["batch", "channels", "radius"])
def _edit_lines(
    planes: tl.tensor, others: tl.tensor, partners: tl.tensor, weight: tl.tensor, factor: tl.tensor, shift: tl.tensor,
    batch: tl.tensor, channels: tl.tensor, radius: tl.tensor, H: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    BLOCK_1: tl.constexpr, BLOCK_2: tl.constexpr, LINES: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """One program edits LINES lines of each channel of one image, in place, so its tables and noise serve them all.
    Either `others`, `partners` and `weight`, or `factor` and `shift`, are None."""
    W: tl.constexpr = N1 * N2
    PLANE: tl.constexpr = (H // 2 + 1) * 2 * W
    BLOCKS: tl.constexpr = (H // 2 + LINES) // LINES
    image = (tl.program_id(0) // BLOCKS).to(tl.int64)
    h = (tl.program_id(0) % BLOCKS * LINES + tl.arange(0, LINES))[:, None, None]
    offsets, inside, w, in_spectrum = line_layout(h, 0, H, 1, N1, N2, BLOCK_1, BLOCK_2)
    first_table, second_table, twiddle_re, twiddle_im = line_tables(N1, N2, BLOCK_1, BLOCK_2)
    gain = tl.where(is_own_mirror(h, H), SCALE / (H * W), 2 * SCALE / (H * W))  # what the inverse's tables leave out
    if others is None:
        fields = image * (H * (W // 2 + 1))
        times, plus, low = _noise_at(factor + fields, shift + fields, h, w, in_spectrum, radius, H, W)
        # A real row takes its first half twice: at a phase of pi, the two halves could turn apart.
        gain = gain * tl.where(is_own_mirror(h, H) & ~is_own_mirror(w, W), tl.where(2 * w > W, 0.0, 2.0), 1.0)
    else:
        others += ((tl.load(partners + image) % batch + batch) % batch - image) * channels * PLANE
        share = tl.where((h <= radius) & (tl.minimum(w, W - w) <= radius), tl.load(weight + image), 0.0)
    for plane in range(image * channels, image * channels + channels):
        start = plane * PLANE
        at = planes + start + offsets
        spectrum = line_spectrum(at, inside, first_table, second_table, twiddle_re, twiddle_im, W, _PRECISION)
        amplitude, re, im = _polar(spectrum)
        if others is None:
            turn_re, turn_im = _rotation(tl.where(low, 0.0, (times - 1) * _phase(re, im) + plus))
            amplitude = tl.where(low, amplitude * times + plus * (1 / SCALE), amplitude) * gain
            spectrum = multiply(tl.join(re * amplitude, im * amplitude), turn_re, turn_im)
        else:
            theirs = others + start + offsets
            other = line_spectrum(theirs, inside, first_table, second_table, twiddle_re, twiddle_im, W, _PRECISION)
            amplitude = (amplitude + share * (_polar(other)[0] - amplitude)) * gain
            spectrum = tl.join(re * amplitude, im * amplitude)
        store_line(at, spectrum, inside, first_table, second_table, twiddle_re, twiddle_im, W, _PRECISION)


def declines(images: Tensor, *_: Any) -> str | None:
    return beyond_limits(images.shape[2], images.shape[3], 1)


def _run(images: Tensor, radius: int, others: Tensor | None, *numbers: Tensor | None) -> Tensor:
    batch, channels, height, width = images.shape
    with on_device_of(images):
        passes = Passes(images, height, width, 1, _PRECISION.value)
        planes = passes.down(images)
        _edit_lines[(batch * passes.line_blocks,)](
            planes, None if others is None else passes.down(others), *numbers, batch, channels, radius, height,
            *passes.tile, passes.scale, num_warps=passes.warps, num_stages=1,
        )  # fmt: skip
        return passes.up(planes, torch.empty_like(images), torch.cat(clip_range(images), 3).repeat(1, channels, 1, 1))


def amplitude_mix(images: Tensor, others: Tensor, partners: Tensor, weight: Tensor, radius: int) -> Tensor:
    return _run(images, radius, others, partners, weight, None, None)


def frequency_noise(images: Tensor, factor: Tensor, shift: Tensor, radius: int) -> Tensor:
    return _run(images, radius, None, None, None, factor, shift)
