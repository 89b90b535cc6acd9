"""The alternatives, written as their users write them. None pays for freqdg's guards on range or degenerate input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from freqdg.ops import spectral_filter
from freqdg.ops.dispatch import kernels_for
from freqdg.ops.masks import as_integers
from freqdg.ops.record import Case
from freqdg.ops.verify import Through

OURS, EAGER = "freqdg", "eager"
KERNELS = ("triton", "native")  # ours too, by name: on a GPU they are timed whether or not `auto` takes them


@dataclass(frozen=True)
class Contender:
    name: str
    function: Callable[..., Tensor]
    capturable: bool = True  # in a CUDA graph: it never waits for the GPU


class _DuccFilter(torch.autograd.Function):
    """ducc0's transforms around torch's threaded products, with a hand-written backward."""

    @staticmethod
    def transform(x: Tensor, dim: tuple[int, ...]) -> Tensor:
        array = x.detach().float().numpy()
        return torch.from_numpy(import_module("ducc0").fft.r2c(array, dim, nthreads=torch.get_num_threads()))

    @staticmethod
    def invert(spectrum: Tensor, like: Tensor, dim: tuple[int, ...]) -> Tensor:
        options = {"forward": False, "inorm": 2, "nthreads": torch.get_num_threads(), "allow_overwriting_input": True}
        array = import_module("ducc0").fft.c2r(spectrum.numpy(), dim, like.shape[dim[-1]], **options)
        return torch.from_numpy(array).to(like.dtype)

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, dim: tuple[int, ...], training: bool) -> Tensor:
        ctx.dim = dim = tuple(axis % x.ndim for axis in dim)
        spectrum, mask = _DuccFilter.transform(x, dim), torch.view_as_complex(mask.detach())
        ctx.save_for_backward(spectrum, mask)
        return _DuccFilter.invert(spectrum * mask if training else spectrum.mul_(mask), x, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (spectrum, mask), sizes = ctx.saved_tensors, [grad.shape[axis] for axis in ctx.dim]
        grad_spectrum = _DuccFilter.transform(grad, ctx.dim)
        mask_grad = (grad_spectrum * spectrum.conj()).sum_to_size(mask.shape) / math.prod(sizes)
        mask_grad.narrow(ctx.dim[-1] - grad.ndim, 1, (sizes[-1] - 1) // 2).mul_(2)
        return (
            _DuccFilter.invert(grad_spectrum.mul_(mask.conj()), grad, ctx.dim),
            torch.view_as_real(mask_grad),
            None,
            None,
        )


def svd_projection(x: Tensor, rank: int, driver: str | None = None) -> Tensor:
    u, s, vh = torch.linalg.svd(x.to(torch.promote_types(x.dtype, torch.float32)), full_matrices=False, driver=driver)
    return ((u[..., :rank] * s[..., None, :rank]) @ vh[..., :rank, :]).to(x.dtype)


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


def contenders(case: Case, device: torch.device, thorough: bool = True, compiled: bool = True) -> list[Contender]:
    """freqdg under `auto` first. Without `thorough`, eager PyTorch is the only other."""
    gpu, capturable = device.type == "cuda", not case.record.waits
    found = [Contender(OURS, case), Contender(EAGER, case.plain, capturable)]
    if not thorough:
        return found
    found.append(Contender("reference", Through("reference", case), capturable))
    found += [Contender(name, Through(name, case)) for name in kernels_for(device) if gpu]
    if case.op == "low_rank_project":
        svd = partial(svd_projection, **case.options)
        found.append(Contender("svd", svd, False))
        if gpu and case.shapes[0][1] >= case.shapes[0][2]:
            found.append(Contender("svd, gesvda", partial(svd, driver="gesvda"), False))
        if gpu and find_spec("cupy"):
            found.append(
                Contender("Gram + CuPy", partial(case.record.plain, eigh=ArrayEigh.apply, **case.options), False)
            )
    is_usual_filter = case.record.function is spectral_filter and not any(map(case.options.get, ("gain", "modes")))
    if is_usual_filter and not gpu and find_spec("ducc0"):
        dim = as_integers("dim", case.options["dim"])
        found.append(Contender("ducc0", lambda x, mask: _DuccFilter.apply(x, mask, dim, torch.is_grad_enabled())))
    if compiled:
        torch._dynamo.reset()
        plain = torch.compile(partial(case.record.plain, **case.options), dynamic=False)
        found.append(Contender("torch.compile", plain, capturable))
    return found
