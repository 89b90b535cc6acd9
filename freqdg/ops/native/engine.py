"""Loads the compiled modules, and picks the instruction set."""

import ctypes
import os
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

ISAS = ("baseline", "avx2", "avx512")
DTYPE_CODES = {torch.float32: 0, torch.complex64: 0, torch.bfloat16: 1, torch.float16: 2, torch.complex32: 2}


@cache
def load(name: str) -> ModuleType | str:
    """The compiled module `_cpu` or `_cuda`, or why there is none."""
    try:
        return import_module(f"freqdg.{name}")
    except ModuleNotFoundError:
        return f"freqdg was installed without {'a C++ compiler' if name == '_cpu' else 'nvcc'}"
    except ImportError as error:
        return f"freqdg.{name} does not load ({error})"


def unavailable() -> str | None:
    module = load("_cpu")
    return module if isinstance(module, str) else None


@cache
def warn_unaccelerated() -> None:
    warnings.warn(f"freqdg runs unaccelerated on the CPU: {unavailable()}", RuntimeWarning, stacklevel=2)


@cache
def engines() -> list[Any]:
    """One engine per instruction set that this processor runs, narrowest first, all on torch's own threads."""
    module = load("_cpu")
    if isinstance(module, str):
        return []
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # found among that module's dependencies
    return module.engines(ctypes.cast(parallel_for, ctypes.c_void_p).value)


def current() -> Any:
    return _capped(os.environ.get("FREQDG_CPU_ISA") or ISAS[-1])


@cache
def _capped(cap: str) -> Any:
    if cap not in ISAS:
        raise ValueError(f"FREQDG_CPU_ISA is {cap!r}; it must be one of {', '.join(ISAS)}")
    return engines()[: ISAS.index(cap) + 1][-1]


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]
