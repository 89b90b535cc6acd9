"""The transforms and the feature noise, draws included, beside `torch.fft` versions that make the same draws."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from freqdg.benchmark.ops import Row, measure
from freqdg.benchmark.peers import EAGER, OURS, Contender
from freqdg.errors import BackendError
from freqdg.nn import AmplitudeNoise
from freqdg.ops import frequency_split
from freqdg.ops.augment import away_from_the_cut
from freqdg.ops.record import OPS
from freqdg.ops.reference.spectrum import low_band
from freqdg.ops.verify import Comparer, Route, Through, expected_results
from freqdg.transforms import AmplitudeMix, FrequencyNoise
from freqdg.transforms.frequency import draw_noise, draw_partners

SHAPE = (48, 3, 224, 224)
TRANSFORMS = ("frequency_split", "AmplitudeMix", "FrequencyNoise")
NOISE = "AmplitudeNoise"
WINDOWED = "AmplitudeMix in a window"


def _split(images: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    band = low_band(images.shape[2], images.shape[3], radius, images.device)
    low = torch.fft.irfft2(torch.fft.rfft2(images).mul_(band), images.shape[2:])
    return low, images - low


def _mix_arguments(images: Tensor) -> tuple[Tensor, ...]:
    weight = torch.rand(len(images), device=images.device)
    return images, draw_partners(images), weight


def _routes(name: str, radius: int) -> tuple[Callable[..., Any], Callable[..., Any], Callable[[Tensor], Any]]:
    """Ours, the peer's arithmetic, and what draws its other arguments."""
    if name == "frequency_split":
        return partial(frequency_split, radius=radius), _split, lambda _: (radius,)
    if name == "AmplitudeMix":
        return AmplitudeMix(), OPS["amplitude_mix"].plain, _mix_arguments
    if name == WINDOWED:
        return (
            AmplitudeMix(window=0.1),
            OPS["amplitude_mix"].plain,
            lambda x: (*_mix_arguments(x), min(x.shape[2:]) // 10),
        )
    return FrequencyNoise(radius, p=1), OPS["frequency_noise"].plain, lambda x: (*draw_noise(x, radius), radius)


def _seeded(transform: Callable[..., Any], band: int = 1) -> Route:
    """Of a split, one band: to stack the two would time a copy."""

    def route(images: Tensor) -> Tensor:
        generators = torch.cuda.default_generators if images.is_cuda else [torch.default_generator]
        generators[images.device.index or 0].manual_seed(0)
        result = transform(images)
        return result[band] if isinstance(result, tuple) else result

    return route


def _comparer(route: Route, images: Tensor) -> Comparer:
    return Comparer([images], None, expected_results(route, [images], None, in_float64=True), (1e-5, 0))


def measure_transform(
    name: str, device: torch.device, shape: tuple[int, ...] = SHAPE, thorough: bool = True, compiled: bool = True
) -> Row:
    """Without `thorough`, eager PyTorch is the only peer."""
    ours, peer, draw = _routes(name, min(shape[2:]) * 25 // 224)
    images = away_from_the_cut(torch.rand(shape, generator=torch.Generator().manual_seed(0)))
    images = ((images - images.min()) / (images.max() - images.min())).to(device)  # the range that the peers clip to
    routes = {OURS: ours, EAGER: lambda x: peer(x, *draw(x))}
    if thorough:
        routes["reference"] = Through("reference", ours)
    if thorough and compiled:
        fused = torch.compile(peer, dynamic=False)
        routes["torch.compile"] = lambda x: fused(x, *draw(x))
    entrants = [Contender(who, _seeded(route), capturable=False) for who, route in routes.items()]
    if name == "frequency_split":
        low = _seeded(ours, band=0)
        if not (found := _comparer(low, images).compare(low)).passed:
            raise BackendError(f"{name}: freqdg's low band is wrong, with {found}")
    return measure(f"{name} {list(shape)}", entrants, _comparer(_seeded(ours), images), thorough)


def _plain_noise(x: Tensor, window: float) -> Tensor:
    """ALOFT's formula on `[batch, height, width, channels]`."""
    torch.rand((), device="cpu")  # the draw of whether to add noise
    radius, spectrum = int(window * min(x.shape[1:3])), torch.fft.rfft2(x, dim=(1, 2), norm="ortho")
    rows = torch.arange(-radius, radius + 1, device=x.device)
    band = spectrum[:, rows, : radius + 1]
    amplitude, draws = band.abs(), torch.randn(band.shape, dtype=torch.float32, device=x.device)
    spectrum[:, rows, : radius + 1] = band * (1 + draws * amplitude.std(0) / amplitude)
    return torch.fft.irfft2(spectrum, x.shape[1:3], dim=(1, 2), norm="ortho")


def measure_noise(device: torch.device, shape: tuple[int, ...]) -> Row:
    """With its backward. A compiled peer would make other draws, so it could not be checked."""
    generator, ours = torch.Generator().manual_seed(0), AmplitudeNoise(p=1)
    x, grad = (torch.randn(shape, generator=generator).to(device) for _ in range(2))
    inputs, peer = [x.requires_grad_()], _seeded(partial(_plain_noise, window=ours.window))
    comparer = Comparer(inputs, grad, expected_results(peer, inputs, grad, in_float64=True), (1e-5, 1e-3))
    entrants = [Contender(OURS, _seeded(ours), capturable=False), Contender(EAGER, peer, capturable=False)]
    return measure(f"{NOISE} {list(shape)}", entrants, comparer, thorough=True)
