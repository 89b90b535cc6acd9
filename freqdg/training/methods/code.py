"""A digest of a user's class, so that other code is another run."""

import ast
import hashlib
import inspect
from types import CodeType, FunctionType


def _compiled(code: CodeType) -> str:
    constants = [_compiled(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _text(function: FunctionType) -> str:
    try:
        source = inspect.getsource(function)
        return ast.unparse(ast.parse("if 1:\n" * source[0].isspace() + source))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda within a line
        return _compiled(function.__code__)


def code_digest(method: type) -> str | None:
    """Of its functions and its own bases', whatever their comments and layout. None for ours.

    Call it as the class is defined, while its file still has what was loaded.
    """
    owners = [owner for owner in method.__mro__ if not owner.__module__.startswith(("freqdg.", "torch."))]
    members = (getattr(member, "__func__", member) for owner in owners for member in vars(owner).values())
    texts = sorted(_text(member) for member in members if inspect.isfunction(member))
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:8] if texts else None
