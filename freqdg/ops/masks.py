"""The filter's arguments as people give them, checked and brought to one form: a real mask with a last axis of 2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from freqdg.ops.checks import as_integer

Axes = int | Sequence[int]


def as_integers(name: str, value: Axes) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        return (as_integer(name, value),)
    if not 1 <= len(value) <= 3:
        raise ValueError(f"{name} is {value!r}; it must be for one, two or three axes")
    return tuple([as_integer(name, item) for item in value])


def negative_axes(x: Tensor, dim: Axes) -> tuple[int, ...]:
    axes, rank = [], x.ndim
    for axis in as_integers("dim", dim):
        if not -rank <= axis < rank or axis % rank - rank in axes:
            raise ValueError(f"dim is {dim!r}; it must be different axes of x, which has shape {list(x.shape)}")
        if x.shape[axis] == 0:
            raise ValueError(f"x has shape {list(x.shape)}; its lengths on dim {dim!r} must be at least 1")
        axes.append(axis % rank - rank)
    return tuple(axes)


def half_spectrum(sizes: Sequence[int]) -> list[int]:
    return [*sizes[:-1], sizes[-1] // 2 + 1]


def checked_modes(modes: Axes, sizes: Sequence[int]) -> tuple[int, ...]:
    counts, most = as_integers("modes", modes), half_spectrum(sizes)
    if len(counts) != len(most) or not all(0 < count <= top for count, top in zip(counts, most, strict=False)):
        raise ValueError(
            f"modes is {modes!r}; for lengths {list(sizes)} it must be from 1 to {most}, one for each axis"
        )
    return counts


def as_pairs(mask: Tensor, gain: bool) -> Tensor:
    if gain and mask.is_complex():
        raise TypeError(f"mask has dtype {mask.dtype}; with gain=True it must be real")
    if gain:
        return torch.constant_pad_nd(mask[..., None], (0, 1))
    if mask.is_complex():
        return torch.view_as_real(mask.resolve_conj())
    if mask.ndim == 0 or mask.shape[-1] != 2:
        raise ValueError(
            f"mask is real with shape {list(mask.shape)}; it must be complex or have a last axis of 2. For a real "
            "gain, pass gain=True"
        )
    return mask


def on_all_modes(mask: Tensor, x: Tensor, axes: tuple[int, ...], modes: Axes) -> Tensor:
    """With zeros for the frequencies that it leaves out. On an axis that is not halved, its second half is negative."""
    sizes = [x.shape[axis] for axis in axes]
    counts = checked_modes(modes, sizes)
    if mask.ndim - 1 < -min(axes) or tuple([mask.shape[axis - 1] for axis in axes]) != counts:
        raise ValueError(
            f"mask has complex shape {list(mask.shape[:-1])}; on dim it must have the modes, {list(counts)}"
        )
    for axis, count, length in zip(axes, counts, half_spectrum(sizes), strict=True):
        if count < length:
            gap, upward = list(mask.shape), count if axis == axes[-1] else (count + 1) // 2
            gap[axis - 1] = length - count
            low, negative = mask.split([upward, count - upward], axis - 1)
            mask = torch.cat([low, mask.new_zeros(()).expand(gap), negative], axis - 1)
    return mask


def broadcast(x: Tensor, mask: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, list[int]]:
    """x, expanded where the mask is larger, and the mask's shape on the same axes."""
    rank = max(x.ndim, mask.ndim - 1)
    shape = [1] * (rank - x.ndim) + list(x.shape)
    mask_shape = [1] * (rank + 1 - mask.ndim) + list(mask.shape)
    for axis in range(-rank, 0):
        size, own = shape[axis] // 2 + 1 if axis == axes[-1] else shape[axis], mask_shape[axis - 1]
        if own == 1 or own == size:
            continue
        if size != 1 or axis in axes:
            spectrum = [n // 2 + 1 if i - x.ndim == axes[-1] else n for i, n in enumerate(x.shape)]
            raise ValueError(
                f"mask has complex shape {list(mask.shape[:-1])}; it must broadcast against {spectrum}, "
                f"the half spectrum of x {list(x.shape)}. For the lowest frequencies alone, pass modes"
            )
        shape[axis] = own
    return (x if shape == list(x.shape) else x.expand(shape)), mask_shape
