"""The ops as an exported model has them: standard operators on a batch of any size, and nothing of freqdg.

Each function has its op's name and arguments, and gives its first output. ONNX has no eigensolver, and onnxruntime's
DFT is slow but for powers of two. So there, transforms are real matrix products and a projection is a loop of them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from freqdg.kernels.layer import as_gains, as_planes
from freqdg.ops.reference import working_dtype
from freqdg.ops.reference.spectrum import multiplicity, turns

# A step of the purification doubles a small eigenvalue, or widens the gap at the cut by about a quarter. This many
# resolve a gap of 1% down to singular values that are too small to matter.
_PURIFICATIONS = 72


def _along(re: Tensor, im: Tensor, axis: int, sign: int) -> tuple[Tensor, Tensor]:
    cos, sin = turns(length := re.shape[axis], length, length, re)
    re, im, sin = re.transpose(axis, -1), im.transpose(axis, -1), sign * sin
    return (re @ cos - im @ sin).transpose(axis, -1), (re @ sin + im @ cos).transpose(axis, -1)


def _by_products(x: Tensor, mask: Tensor, axes: list[int]) -> Tensor:
    width = x.shape[-1]
    cos, sin = turns(width, width // 2 + 1, width, x)
    re, im, others = x @ cos, x @ -sin, [axis for axis in axes[:-1] if x.shape[axis] > 1]
    for axis in others:
        re, im = _along(re, im, axis, -1)
    a, b = (mask * (multiplicity(width, x)[:, None] / math.prod([x.shape[axis] for axis in axes]))).unbind(-1)
    re, im = re * a - im * b, re * b + im * a
    for axis in others:
        re, im = _along(re, im, axis, 1)
    return re @ cos.T - im @ sin.T


def _by_transforms(x: Tensor, mask: Tensor, axes: list[int]) -> Tensor:
    """The mask's DC and Nyquist columns are made Hermitian, for cuFFT."""
    a, b = mask.unbind(-1)
    mirrored_a, mirrored_b = (part.flip(axes[:-1]).roll([1] * (len(axes) - 1), axes[:-1]) for part in (a, b))
    alone = multiplicity(x.shape[-1], x) == 1
    factors = torch.complex(torch.where(alone, (a + mirrored_a) / 2, a), torch.where(alone, (b - mirrored_b) / 2, b))
    return torch.fft.irfftn(torch.fft.rfftn(x, dim=axes) * factors, [x.shape[axis] for axis in axes], axes)


def spectral_filter(x: Tensor, mask: Tensor) -> Tensor:
    route = _by_products if torch.onnx.is_in_onnx_export() else _by_transforms
    return (
        route(x.movedim(-1, 2).to(mask.dtype), mask.movedim(-2, 1), list(range(3 - x.ndim, 0)))
        .movedim(2, -1)
        .to(x.dtype)
    )


volume_filter = spectral_filter


def _purified(gram: Tensor, rank: int) -> Tensor:
    """Niklasson's trace-correcting purification: P becomes P^2 or 2P - P^2, whichever has its trace nearer `rank`."""
    identity = torch.eye(gram.shape[-1], device=gram.device).double()

    def trace(matrix: Tensor) -> Tensor:
        return (matrix * identity).sum((1, 2), keepdim=True)

    def purify(step: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
        change = p - p @ p
        return step + 1, torch.where((trace(p) - rank) * trace(change) > 0, p - change, p + change)

    # The ridge keeps every eigenvalue above its rounding error, from which a negative one would grow without bound.
    size = trace(gram)
    start = gram / torch.where(size > 0, size, torch.ones_like(size)) * 0.99 + identity * 1e-13
    first = torch.zeros((), dtype=torch.int64, device=gram.device)
    return torch.while_loop(lambda step, _: step < _PURIFICATIONS, purify, (first, start))[1]


def _leading(gram: Tensor, rank: int) -> Tensor:
    """Eigenvectors. One NaN would make `eigh` refuse the whole batch."""
    return torch.linalg.eigh(torch.where(gram.isfinite(), gram, 0))[1][..., -rank:]


def _project(x: Tensor, rank: int) -> Tensor:
    """For real matrices."""
    wide = x.double()
    if torch.onnx.is_in_onnx_export():
        return (wide @ _purified(wide.mT @ wide, rank)).to(x.dtype)
    kept = _leading(wide.mT @ wide, rank)
    return (wide @ kept @ kept.mT).to(x.dtype)


def _project_pairs(re: Tensor, im: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """As a real matrix of twice the size, which has each singular value twice."""
    if not torch.onnx.is_in_onnx_export():
        wide = torch.complex(re.double(), im.double())
        kept = _leading(wide.mH @ wide, rank)
        parts = torch.view_as_real(wide @ kept @ kept.mH).to(re.dtype)
        return parts[..., 0], parts[..., 1]
    both = _project(torch.cat([torch.cat([re, im], 2), torch.cat([-im, re], 2)], 1), 2 * rank)[:, : re.shape[1]]
    return both[..., : re.shape[2]], both[..., re.shape[2] :]


def low_rank_project(x: Tensor, rank: int) -> Tensor:
    if not x.is_complex():
        return _project(x, rank)
    parts = torch.view_as_real(x)
    return torch.view_as_complex(torch.stack(_project_pairs(parts[..., 0], parts[..., 1], rank), -1))


def _enhancement(tokens: Tensor, down: Tensor, up: Tensor, rank: int, spectral: bool) -> Tensor:
    """The transform along the channels is folded into the weights, and the other cancels."""
    if rank == 0:
        return torch.zeros_like(tokens)
    truncates, channels = rank < min(tokens.shape[1], len(up)), tokens.shape[2]
    if not spectral:
        return (_project(tokens @ down, rank) if truncates else tokens @ down) @ up
    cos, sin = turns(channels, len(down), channels, down)
    re, im, up = tokens @ (cos @ down), tokens @ (-sin @ down), up * (multiplicity(channels, up) / channels)
    re, im = _project_pairs(re, im, rank) if truncates else (re, im)
    return re @ (up @ cos.T) - im @ (up @ sin.T)


def low_rank_enhance(x: Tensor, down: Tensor, up: Tensor, rank: int, spectral: bool, prefix: int) -> Tensor:
    return F.pad(_enhancement(x[:, prefix:].to(down.dtype), down, up, rank, spectral), (0, 0, prefix, 0)).to(x.dtype)


def adaptive_filter(
    x: Tensor, down: Tensor, up: Tensor, mask: Tensor, rank: int, spectral: bool, prefix: int
) -> Tensor:
    tokens = x[:, prefix:].to(down.dtype)
    filtered = spectral_filter(as_planes(tokens, mask), as_gains(mask)).reshape(tokens.shape)
    out = (filtered + _enhancement(tokens, down, up, rank, spectral)).to(x.dtype)
    return torch.cat([x[:, :prefix], out], 1) if prefix else out


def bilinear_pool(a: Tensor, b: Tensor, eps: float, sign_root: bool) -> Tensor:
    dtype = working_dtype(a.dtype)
    m = (a.to(dtype) / a.shape[2] @ b.to(dtype).mT).flatten(1)
    y = m.sign() * (m.abs() + eps).sqrt() if sign_root else m / (m.abs() + eps).sqrt()
    return F.normalize(y, eps=1e-30).to(a.dtype)


def bilinear_classify(a: Tensor, b: Tensor, weight: Tensor, eps: float, sign_root: bool) -> Tensor:
    return F.linear(bilinear_pool(a.to(weight.dtype), b.to(weight.dtype), eps, sign_root), weight)
