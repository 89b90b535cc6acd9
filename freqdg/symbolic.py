"""torch.fx cannot trace through checks on shapes, so it records each of our ops and modules as one call."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from torch import nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

F = TypeVar("F", bound=Callable[..., Any])


def fx_leaf(function: F) -> F:
    """For a function of tensors, or a module's `forward`."""

    def recorded(tracer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Proxy:
        if not (arguments and isinstance(module := arguments[0], nn.Module)):
            return tracer.create_proxy("call_function", leaf, arguments, options)
        if type(module).forward is not leaf or not (path := tracer.path_of_module(module)):
            raise TraceError(
                f"torch.fx cannot look inside a {type(module).__name__}; make it a leaf of a larger module"
            )
        return tracer.create_proxy("call_module", path, arguments[1:], options)

    @wraps(function)
    def leaf(*arguments: Any, **options: Any) -> Any:
        for x in (*arguments, *options.values()):
            if isinstance(x, Proxy):
                return recorded(x.tracer, arguments, options)
        return function(*arguments, **options)

    wrapper: Any = leaf
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)  # Dynamo limits each code object's graphs
    return wrapper
