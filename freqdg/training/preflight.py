"""Before the first step: each kernel that the run will use, at the run's shapes, against the reference."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from freqdg.errors import UserError
from freqdg.ops import dispatch
from freqdg.ops.verify import Case, compare
from freqdg.training.hardware import autocast
from freqdg.training.methods import Erm


def check_kernels(method: Erm, images: Tensor, labels: Tensor, precision: str) -> None:
    calls: dict[Case, str] = {}

    def note(op: str, backend: str, arguments: tuple[Any, ...]) -> None:
        if backend != "reference":
            calls[Case.observed(op, arguments)] = backend

    trial = deepcopy(method)  # a forward moves batch norm's statistics
    with torch.no_grad(), dispatch.observe(note):
        views = trial.views(images, 0)
        with autocast(images.device, precision):
            trial(labels, *views)
    for case, backend in calls.items():
        result = compare(case, backend, images.device)
        if not result.passed:
            raise UserError(
                f"the {backend} kernel for {case.label} in {case.dtype} disagrees with the reference on this machine: "
                f"errors of {result.output_error:.1e} (output) and {result.gradient_error:.1e} (gradients), where "
                f"{result.tolerances[0]:.0e} and {result.tolerances[1]:.0e} are allowed. Please report this; "
                "--backend reference trains without the kernels"
            )
