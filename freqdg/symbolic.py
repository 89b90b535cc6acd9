"""torch.fx cannot trace through checks on shapes, so it records each of our ops and modules as one call."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from torch import nn
from torch.fx import Proxy

F = TypeVar("F", bound=Callable[..., Any])


def fx_leaf(function: F) -> F:
    """For a function of tensors, or a module's `forward`."""

    @wraps(function)
    def leaf(*arguments: Any, **options: Any) -> Any:
        for x in (*arguments, *options.values()):
            if isinstance(x, Proxy):
                tracer: Any = x.tracer
                if arguments and isinstance(arguments[0], nn.Module):
                    return tracer.create_proxy(
                        "call_module", tracer.path_of_module(arguments[0]), arguments[1:], options
                    )
                return tracer.create_proxy("call_function", leaf, arguments, options)
        return function(*arguments, **options)

    return leaf  # type: ignore[return-value]
