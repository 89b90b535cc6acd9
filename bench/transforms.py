"""The public transforms, random draws included, beside batched `torch.fft` versions that make the same draws."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import freqdg
from bench.measure import in_turn, peak_mib, tensor_peak_mib
from bench.ops import PEER_TOLERANCE
from bench.peers import OURS
from freqdg.ops import dispatch, frequency_split
from freqdg.ops.reference.spectrum import low_band
from freqdg.ops.verify import away_from_the_cut, relative_error
from freqdg.transforms import AmplitudeMix, FrequencyNoise
from freqdg.transforms.frequency import draw_noise, draw_partners

SHAPE, RADIUS, TOLERANCE = (48, 3, 224, 224), 25, 1e-5


def _split(images: Tensor, band: Tensor) -> tuple[Tensor, Tensor]:
    low = torch.fft.irfft2(torch.fft.rfft2(images).mul_(band), images.shape[2:])
    return low, images - low


def _parts(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Real arithmetic is several times faster than abs(), angle() and polar(), and Inductor can fuse it."""
    real, imaginary = (part.contiguous() for part in torch.view_as_real(torch.fft.rfft2(images)).unbind(-1))
    return real, imaginary, torch.addcmul(real * real, imaginary, imaginary).sqrt_()


def _mix(images: Tensor, weight: Tensor, partners: Tensor) -> Tensor:
    real, imaginary, amplitude = _parts(images)
    gain = torch.lerp(amplitude, amplitude[partners], weight.view(-1, 1, 1, 1)).div_(amplitude)
    return torch.fft.irfft2(torch.complex(real * gain, imaginary * gain), images.shape[2:]).clamp_(0, 1)


def _noise(images: Tensor, band: Tensor, factor: Tensor, shift: Tensor) -> Tensor:
    real, imaginary, amplitude = _parts(images)
    amplitude = torch.addcmul((shift * band)[:, None], amplitude, factor.where(band, 1)[:, None])
    phase = torch.addcmul((shift * ~band)[:, None], torch.atan2(imaginary, real), factor.where(~band, 1)[:, None])
    spectrum = torch.complex(amplitude * phase.cos(), amplitude * phase.sin())
    return torch.fft.irfft2(spectrum, images.shape[2:]).clamp_(0, 1)


def _band(images: Tensor) -> Tensor:
    return low_band(images.shape[2], images.shape[3], RADIUS, images.device)


# name -> (ours, the peer's arithmetic, its other arguments)
TRANSFORMS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[[Tensor], tuple[Tensor, ...]]]] = {
    "frequency_split": (partial(frequency_split, radius=RADIUS), _split, lambda x: (_band(x),)),
    "AmplitudeMix": (AmplitudeMix(), _mix, lambda x: (torch.rand(len(x), device=x.device), draw_partners(x))),
    "FrequencyNoise": (FrequencyNoise(RADIUS, p=1), _noise, lambda x: (_band(x), *draw_noise(x, RADIUS))),
}


def _seeded(call: Callable[[], Any]) -> Tensor:
    torch.manual_seed(0)
    result = call()
    return torch.stack(result) if isinstance(result, tuple) else result


def measure_transform(
    name: str, device: torch.device, shape: tuple[int, ...] = SHAPE, thorough: bool = True
) -> dict[str, Any]:
    """Without `thorough`, no torch.compile."""
    ours, peer, draw = TRANSFORMS[name]
    images = away_from_the_cut(torch.rand(shape, generator=torch.Generator().manual_seed(0)))
    images = ((images - images.min()) / (images.max() - images.min())).to(device)  # the range that the peers clip to

    def reference(x: Tensor) -> Any:
        with freqdg.backend("reference"):
            return ours(x)

    calls: dict[str, Callable[[], Any]] = {OURS: partial(ours, images), "reference": partial(reference, images)}
    calls["eager"] = lambda: peer(images, *draw(images))
    if thorough:
        compiled = torch.compile(peer, dynamic=False)
        calls["torch.compile"] = lambda: compiled(images, *draw(images))
    expected, backends = _seeded(partial(reference, images.double())), set()
    errors = {who: relative_error(_seeded(call), expected) for who, call in calls.items()}
    for who, error in errors.items():
        if error > (TOLERANCE if who == OURS else PEER_TOLERANCE):
            raise SystemExit(f"{name}: {who} is wrong, with an error of {error:.1e}")
    with dispatch.observe(lambda _, backend, __: backends.add(backend)):
        calls[OURS]()
    return {
        "case": f"{name} {list(shape)}",
        "backend": "+".join(sorted(backends)),
        "errors": {who: float(f"{error:.2g}") for who, error in errors.items()},
        "ms": in_turn(calls, device, 4 if thorough else 0.1),
        "peak_mib": {who: (peak_mib if who == OURS else tensor_peak_mib)(call, device) for who, call in calls.items()},
    }
