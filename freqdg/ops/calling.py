"""The ways into a registered op through PyTorch's dispatcher, and the test for calls that need none of them."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from freqdg.ops import choice
from freqdg.ops.reference.pieces import is_transformed

_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
_OTHER_KEYS = ~reduce(or_, (torch._C.DispatchKeySet(torch._C._parse_dispatch_key(k)).raw_repr() for k in _PLAIN_KEYS))  # type: ignore


def is_plain(arguments: Sequence[Any]) -> bool:
    """No mode or transform is active, and every tensor is just its memory: no subclass, wrapper or lazy value."""
    if torch._C._len_torch_dispatch_stack() or torch._C._has_torch_function(arguments) or torch._C._is_tracing():
        return False
    keys = 0
    for x in arguments:
        if isinstance(x, Tensor):
            keys |= torch._C._dispatch_keys(x).raw_repr()
    return not (keys & _OTHER_KEYS or is_transformed())


def dispatched(op: Any, *arguments: Any) -> Any:
    if torch.compiler.is_compiling() or not torch.jit.is_tracing():  # which the op's own kernel cannot see
        return op(*arguments)
    with choice.without_probes():
        return op(*arguments)


def with_autograd(
    op: Any, library: torch.library.Library, setup: Callable[..., None], vjp: Any, jvp: Any
) -> Callable[..., Any]:
    torch.library.register_autograd(op, vjp, setup_context=setup, lib=library)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return op(*arguments)

        setup_context = staticmethod(setup)
        backward = staticmethod(vjp)

    Transformable.jvp = staticmethod(jvp)  # type: ignore[method-assign]

    def call(*arguments: Any) -> Any:
        # A transform cannot use a registered backward, and Dynamo cannot trace a function that has a jvp.
        if not torch.compiler.is_compiling() and is_transformed():
            return Transformable.apply(*arguments)
        return dispatched(op, *arguments)

    return call
