"""The alternatives, written as their users write them. None pays for freqdg's guards on range or degenerate input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import freqdg
from freqdg.ops.verify import Case

OURS = "freqdg"
KERNELS = ("triton", "native")  # ours too, by name: on a GPU they are timed whether or not `auto` takes them


@dataclass(frozen=True)
class Contender:
    name: str
    function: Callable[..., Tensor]
    capturable: bool = True  # in a CUDA graph: it never waits for the GPU


def _widened(x: Tensor) -> Tensor:
    """torch.fft and torch.linalg take no bfloat16."""
    return x if x.is_complex() else x.float()


def eager_filter(x: Tensor, mask: Tensor, dim: tuple[int, int]) -> Tensor:
    spectrum = torch.fft.rfft2(x.float(), dim=dim) * torch.view_as_complex(mask)
    return torch.fft.irfft2(spectrum, s=[x.shape[d] for d in dim], dim=dim).to(x.dtype)


class _DuccFilter(torch.autograd.Function):
    """ducc0's transforms around torch's threaded products, with a hand-written backward."""

    @staticmethod
    def transform(x: Tensor, dim: tuple[int, int]) -> Tensor:
        array = x.detach().float().numpy()
        return torch.from_numpy(import_module("ducc0").fft.r2c(array, dim, nthreads=torch.get_num_threads()))

    @staticmethod
    def invert(spectrum: Tensor, like: Tensor, dim: tuple[int, int]) -> Tensor:
        options = {"forward": False, "inorm": 2, "nthreads": torch.get_num_threads(), "allow_overwriting_input": True}
        array = import_module("ducc0").fft.c2r(spectrum.numpy(), dim, like.shape[dim[1]], **options)
        return torch.from_numpy(array).to(like.dtype)

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, dim: tuple[int, int], training: bool) -> Tensor:
        ctx.dim = dim = (dim[0] % x.ndim, dim[1] % x.ndim)
        spectrum, mask = _DuccFilter.transform(x, dim), torch.view_as_complex(mask.detach())
        ctx.save_for_backward(spectrum, mask)
        return _DuccFilter.invert(spectrum * mask if training else spectrum.mul_(mask), x, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (spectrum, mask), (height, width) = ctx.saved_tensors, (grad.shape[d] for d in ctx.dim)
        grad_spectrum = _DuccFilter.transform(grad, ctx.dim)
        mask_grad = (grad_spectrum * spectrum.conj()).sum_to_size(mask.shape) / (height * width)
        mask_grad[:, 1 : (width + 1) // 2] *= 2
        return (
            _DuccFilter.invert(grad_spectrum.mul_(mask.conj()), grad, ctx.dim),
            torch.view_as_real(mask_grad),
            None,
            None,
        )


def svd_projection(x: Tensor, rank: int, driver: str | None = None) -> Tensor:
    u, s, vh = torch.linalg.svd(_widened(x), full_matrices=False, driver=driver)
    return ((u[..., :rank] * s[..., None, :rank]) @ vh[..., :rank, :]).to(x.dtype)


def gram_projection(
    x: Tensor, rank: int, eigh: Callable[[Tensor], Tensor] = lambda a: torch.linalg.eigh(a)[1]
) -> Tensor:
    wide = _widened(x)
    if x.shape[-2] < x.shape[-1]:
        kept = eigh(wide @ wide.mH)[..., -rank:]
        return (kept @ (kept.mH @ wide)).to(x.dtype)
    kept = eigh(wide.mH @ wide)[..., -rank:]
    return ((wide @ kept) @ kept.mH).to(x.dtype)


class ArrayEigh(torch.autograd.Function):
    """The eigenvectors from CuPy's batched solver; NumPy's for a CPU tensor, which is how it is tested."""

    @staticmethod
    def forward(ctx: Any, gram: Tensor) -> Tensor:
        library = import_module("cupy" if gram.is_cuda else "numpy")
        values, vectors = map(torch.from_dlpack, library.linalg.eigh(library.from_dlpack(gram.detach())))
        ctx.save_for_backward(values, vectors)
        return vectors

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        values, vectors = ctx.saved_tensors
        gaps = values[..., None, :] - values[..., :, None]
        inner = vectors.mH @ grad
        return vectors @ ((inner - inner.mH) * torch.where(gaps == 0, 0, 0.5 / gaps)) @ vectors.mH


def eager_pool(a: Tensor, b: Tensor) -> Tensor:
    m = (a.flatten(2) / a[0, 0].numel() @ b.flatten(2).mT).flatten(1)
    return F.normalize(m * (m.abs() + 1e-6).rsqrt())


def eager_classify(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    return F.linear(eager_pool(a, b), weight.to(a.dtype))


def _through(backend: str, case: Case, *inputs: Tensor) -> Tensor:
    with freqdg.backend(backend):
        return case(*inputs)


def contenders(case: Case, device: torch.device, compiled: bool = True) -> list[Contender]:
    """freqdg under `auto` first, then its other back ends, then the peers."""
    gpu, solves = device.type == "cuda", case.op == "low_rank_project"
    found = [Contender(OURS, case), Contender("reference", partial(_through, "reference", case), not solves)]
    if gpu:
        found += [Contender(name, partial(_through, name, case)) for name in KERNELS[: 1 + solves]]
    if solves:
        eager: Callable[..., Tensor] = partial(gram_projection, rank=case.option)
        found += [
            Contender("Gram + eigh", eager, False),
            Contender("svd", partial(svd_projection, rank=case.option), False),
        ]
        if gpu and case.shapes[0][1] >= case.shapes[0][2]:
            found.append(Contender("svd, gesvda", partial(svd_projection, rank=case.option, driver="gesvda"), False))
        if gpu and find_spec("cupy"):
            found.append(Contender("Gram + CuPy", partial(eager, eigh=ArrayEigh.apply), False))
    else:
        plain = {"bilinear_pool": eager_pool, "bilinear_classify": eager_classify}
        eager = plain.get(case.op) or partial(eager_filter, dim=case.option)  # type: ignore[assignment]
        found.append(Contender("eager", eager))
    if case.op == "spectral_filter" and not gpu and find_spec("ducc0"):
        found.append(
            Contender("ducc0", lambda x, mask: _DuccFilter.apply(x, mask, case.option, torch.is_grad_enabled()))
        )
    if compiled:
        torch._dynamo.reset()
        found.append(Contender("torch.compile", torch.compile(eager, dynamic=False), not solves))
    return found
