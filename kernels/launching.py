"""Launching a kernel again without Triton's binding of its arguments, which takes longer than most kernels here."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

_MOST_LAUNCHES = 1024


class Launcher:
    """A decorator for a `triton.jit` kernel that takes a tensor first, and a grid of one axis."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.known: dict[tuple[Any, ...], Any] = {}

    def __getitem__(self, grid: tuple[int]) -> Any:
        return partial(self._launch, grid[0])

    def _launch(self, programs: int, *arguments: Any, **options: int) -> None:
        if (device := arguments[0].get_device()) < 0:  # the interpreter, or a compilation alone
            self.kernel[(programs,)](*arguments, **options)
            return
        values, form = list(arguments), list(arguments)
        for i, x in enumerate(arguments):
            if isinstance(x, Tensor):  # all that Triton specialises on
                values[i] = address = x.data_ptr()
                form[i] = x.dtype, address % 16
            elif type(x) is float:  # which an equal integer must not stand for
                form[i] = (x,)
        if run := self.known.get(key := (device, programs, *form, *options.items())):
            run(*values, stream=torch._C._cuda_getCurrentRawStream(device))
            return
        if len(self.known) >= _MOST_LAUNCHES:
            self.known.clear()
        self.known[key] = self.kernel[(programs,)](*arguments, **options)[programs, 1, 1]
