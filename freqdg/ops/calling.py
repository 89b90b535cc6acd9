"""The ways into a registered op.

Through PyTorch's dispatcher, an op that is written in Python costs more than a small kernel does. So a call that
nothing traces, transforms or intercepts goes straight to the same kernel and the same backward.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from freqdg.ops import choice
from freqdg.ops.reference.pieces import is_transformed

_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_OTHER_KEYS = ~reduce(or_, (torch._C.DispatchKeySet(torch._C._parse_dispatch_key(k)).raw_repr() for k in _PLAIN_KEYS))  # type: ignore


def _is_plain(arguments: tuple[Any, ...]) -> bool:
    """No mode is active, and every tensor is just its memory: no subclass, wrapper, lazy conjugate or lazy zero."""
    if torch._C._len_torch_dispatch_stack() or torch._C._has_torch_function(arguments) or torch._C._is_tracing():
        return False
    for x in arguments:
        if not isinstance(x, Tensor):  # the tensors come first
            break
        if torch._C._dispatch_keys(x).raw_repr() & _OTHER_KEYS:
            return False
    return True


@dataclass(frozen=True)
class Operator:
    op: Any
    kernel: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        """For a call that needs no gradient."""
        if not torch.compiler.is_compiling() and _is_plain(arguments):
            return self.direct(arguments)
        return self.dispatched(arguments)

    def direct(self, arguments: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.kernel(*arguments)

    def dispatched(self, arguments: tuple[Any, ...]) -> Any:
        if not torch.jit.is_tracing():  # which the op's own kernel cannot see
            return self.op(*arguments)
        with choice.without_probes():
            return self.op(*arguments)


def with_autograd(
    operator: Operator, library: torch.library.Library, setup: Callable[..., None], vjp: Any, jvp: Any
) -> Callable[..., Any]:
    torch.library.register_autograd(operator.op, vjp, setup_context=setup, lib=library)

    def forward(ctx: Any, *arguments: Any) -> Any:
        setup(ctx, arguments, output := operator.direct(arguments))
        return output

    # Named for profiles and error messages. Function.apply only prepares for torch.func, so it is passed over.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(vjp)}
    direct: Any = super(torch.autograd.Function, type(operator.op.name(), (torch.autograd.Function,), methods))

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return operator.op(*arguments)

        setup_context = staticmethod(setup)
        backward = staticmethod(vjp)

    Transformable.jvp = staticmethod(jvp)  # type: ignore[method-assign]

    def call(*arguments: Any) -> Any:
        # A transform cannot use a registered backward, and Dynamo cannot trace a function that has a jvp.
        if torch.compiler.is_compiling():
            return operator.op(*arguments)
        if is_transformed():
            return Transformable.apply(*arguments)
        if not _is_plain(arguments):
            return operator.dispatched(arguments)
        return direct.apply(*arguments) if torch.is_grad_enabled() else operator.direct(arguments)

    return call
