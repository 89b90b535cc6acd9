"""The methods, one to a file, and finding one by its name."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from freqdg.errors import UserError
from freqdg.training.config import Config
from freqdg.training.methods.base import Method
from freqdg.training.methods.fact import Fact
from freqdg.training.methods.famlp import Famlp
from freqdg.training.methods.ffdi import Ffdi
from freqdg.training.methods.groupdro import GroupDro

METHODS: dict[str, type[Method]] = {"erm": Method, "fact": Fact, "famlp": Famlp, "ffdi": Ffdi, "groupdro": GroupDro}


def import_users(module: str) -> ModuleType:
    """An installed module, or one in the current folder."""
    if (here := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(here)
    if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
        raise UserError(f"{module!r} is not a module's name; write it as you would import it, such as package.module")
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"could not import {module}: {error}") from error


def name_of(method: type[Method]) -> str:
    return next((name for name, ours in METHODS.items() if ours is method), f"{method.__module__}:{method.__name__}")


def find_method(given: Any) -> type[Method]:
    """One of ours by its name, `package.module:Class`, or the class itself."""
    found = given
    if isinstance(given, str):
        module, colon, name = given.partition(":")
        found = getattr(import_users(module), name, None) if colon else METHODS.get(given)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise UserError(
            f"method is {given!r}; it must be {', '.join(METHODS)}, or package.module:Class for a subclass of "
            "freqdg.Method"
        )
    if not (isinstance(found.Settings, type) and issubclass(found.Settings, Config)):
        raise UserError(f"{name_of(found)}.Settings must be a subclass of freqdg.Method.Settings")
    return found


def _descendants(parent: type[Method]) -> Iterator[type[Method]]:
    for child in parent.__subclasses__():
        yield from (child, *_descendants(child))


def known_method(name: str) -> type[Method]:
    """For a name from a stored file, which must not get a module run: the latest such class that is defined already."""
    alike = [method for method in _descendants(Method) if method.__name__ == name.partition(":")[2]]
    if found := [METHODS[name]] if name in METHODS else [m for m in alike if name_of(m) == name] or alike:
        return found[-1]
    raise UserError(f"this needs the class {name}: import the module that defines it first (--import MODULE)")


def default_settings() -> dict[str, Any]:
    """Of all our methods."""
    return {key: field.default for method in METHODS.values() for key, field in method.Settings.model_fields.items()}
