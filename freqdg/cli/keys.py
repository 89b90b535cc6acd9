"""The part of `--help` that lists the methods, the recipes and their keys."""

import json
import textwrap
from collections.abc import Iterable
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from freqdg.training.config import MODEL_GROUPS, Config
from freqdg.training.methods import METHODS
from freqdg.training.settings import recipe_names


def _section(title: str, words: Iterable[str]) -> str:
    lines = textwrap.fill(", ".join(words), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    return f"\n{title}:\n{lines}\n"


def _key(name: str, field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return f"{name}={'|'.join(get_args(field.annotation))}"
    return name if field.default in (None, [], {}) else f"{name}={json.dumps(field.default).strip(chr(34))}"


def listed_keys() -> str:
    sections = [_section("methods", [*METHODS, "package.module:Class"]), _section("recipes", recipe_names())]
    general = [_key(*item) for item in Config.model_fields.items() if item[0] != "rates"]
    sections.append(
        _section("keys, with their values without a recipe", [*general, *(f"rates.{g}" for g in MODEL_GROUPS)])
    )
    for name, method in METHODS.items():
        own = [_key(*item) for item in method.Settings.model_fields.items() if item[0] not in Config.model_fields]
        sections += [_section(f"keys of {name}", [*own, *(f"rates.{g}" for g in method.Settings.parts)])] if own else []
    return "".join(sections)
