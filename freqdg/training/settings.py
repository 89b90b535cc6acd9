"""From a recipe and overriding settings to a run's configuration."""

import difflib
import inspect
import tomllib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from freqdg.data.text import read_text
from freqdg.errors import UserError
from freqdg.models.factory import is_convolutional
from freqdg.models.registry import belongs_to
from freqdg.training.config import MODEL_GROUPS, PATHS, Config
from freqdg.training.methods import METHODS, Method, default_settings, find_method, import_users, name_of
from freqdg.training.origin import read_origin

_RECIPES = Path(str(files("freqdg.training"))) / "recipes"
_TABLES = ("rates", "columns")

Settings = dict[str, Any]


class _Layer(NamedTuple):
    source: str
    settings: Settings
    shipped: bool = False


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.toml"))


def _validated(kind: type[Config], settings: Mapping[str, Any], source: str, whole: bool = True) -> Any:
    """Unless the settings are `whole`, only each value is checked, and not how they go together."""
    try:
        return kind.from_plain(settings)
    except PydanticSerializationError as error:
        raise UserError(f"{source}: a setting must be a plain value, as a recipe could hold it ({error})") from None
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
            message = problem["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
            if key and problem["type"] != "missing":
                problems.append(f"{key} is {problem['input']!r}: {message}")
            elif whole:
                problems.append(f"{key} needs a value" if key else message)
        if problems:
            raise UserError(f"{source}: {'; '.join(problems)}") from None


def _only(kind: type[Config], settings: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in settings.items() if key in kind.model_fields}


def _own_part(layer: _Layer, own: type[Config], others: Sequence[type[Config]]) -> Settings:
    """The layer's settings that the method has. The rest must be right for another method."""
    kinds, rates = [own, *others], layer.settings.get("rates", {})
    groups = dict.fromkeys([*MODEL_GROUPS, *(group for kind in kinds for group in kind.parts)])
    if unknown := [group for group in rates if group not in groups]:
        raise UserError(f"{layer.source}: rates.{unknown[0]} names no group; they are {', '.join(groups)}")
    kept: Settings = {}
    for key, value in layer.settings.items():
        if not (owners := [kind for kind in kinds if key in kind.model_fields]):
            close = difflib.get_close_matches(key, [name for kind in kinds for name in kind.model_fields], 1)
            raise UserError(f"{layer.source}: unknown key {key!r}" + (f" (is it {close[0]!r}?)" if close else ""))
        if layer.shipped:  # a user's setting may share a name with one of ours and mean something else
            ours = any(key in getattr(k, "model_fields", ()) for k in own.__mro__ if k.__module__.startswith("freqdg."))
            kept |= {key: value} if ours else {}
        elif owners[0] is own:
            kept[key] = value
        else:
            _validated(max(owners, key=lambda kind: len(kind.model_fields)), {key: value}, layer.source, whole=False)
    _validated(own, kept, layer.source, whole=False)
    return kept


def combined(base: Settings, top: Settings) -> Settings:
    """`top` over `base`, entry by entry within a table."""
    both = [key for key in _TABLES if isinstance(base.get(key), dict) and isinstance(top.get(key), dict)]
    return base | top | {key: base[key] | top[key] for key in both}


def _overlay(base: Settings, top: Settings, source: str) -> Settings:
    for first, second in (("steps", "epochs"), ("weights", "init_from")):
        if top.get(first) and top.get(second):
            raise UserError(f"{source}: give {first} or {second}, not both")
    if empty := [key for key, value in top.items() if isinstance(value, str) and not value.strip()]:
        raise UserError(f"{source}: {empty[0]} is empty; give it a value, or leave it out")
    merged = combined(base, top)
    rivals = ("steps", "epochs"), ("epochs", "steps"), ("weights", "init_from"), ("init_from", "weights")
    for given, replaced in (*rivals, ("domain_batch_size", "batch_size")):
        if top.get(given) and replaced not in top:
            merged.pop(replaced, None)
    # A published schedule squeezed into a short run would spend most of it at a negligible rate.
    # Steps and epochs cannot be compared without the data, so a change of unit counts as shortening.
    for unit, other in rivals[:2]:
        if top.get(unit) and (base.get(other) or top[unit] < (base.get(unit) or 0)) and "drops" not in top:
            merged.pop("drops", None)
    return merged


def _read_recipe(recipe: str, folder: Path = Path(), chain: tuple[Path, ...] = ()) -> tuple[list[_Layer], bool]:
    """The recipes that this one extends, outermost first, then itself. And whether they stand alone."""
    path = _RECIPES / f"{recipe}.toml" if recipe in recipe_names() else folder / Path(recipe).expanduser()
    if not path.is_file():
        raise UserError(f"there is no recipe {recipe!r}; name a TOML file or one of: {', '.join(recipe_names())}")
    if path.resolve() in chain:
        raise UserError(f"{path} extends itself")
    try:
        settings = tomllib.loads("\n".join(read_text(path).splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: {error}") from error
    parent = settings.pop("extends", None)
    if parent is not None and parent is not False and not (isinstance(parent, str) and parent):
        raise UserError(f"{path}: extends is {parent!r}; it must be a recipe's name, a file or false")
    for key in PATHS:  # a recipe's paths start from its own folder
        if isinstance(value := settings.get(key), str) and value.strip() and not value.startswith("hf:"):
            settings[key] = str(path.parent / Path(value).expanduser())
    above, alone = _read_recipe(str(parent), path.parent, (*chain, path.resolve())) if parent else ([], parent is False)
    return [*above, _Layer(str(path), settings, path.parent == _RECIPES)], alone


def _general(layers: Sequence[_Layer]) -> Config:
    """What the layers say of the settings that every method has."""
    settings: Settings = {}
    for source, layer, _ in layers:
        _validated(Config, own := _only(Config, layer), source)
        settings = _overlay(settings, own, source)
    return Config(**settings)


def _default_recipe(config: Config, method: type[Method] | None) -> str:
    """The method's own. For one that has none, that of the method which the backbone belongs to."""
    family = (method and method.recipes) or ("ffdi" if is_convolutional(config.backbone) else "famlp")
    return (
        f"{family}-{'demo' if config.data is None else 'digits' if belongs_to(config.backbone, 'digits') else 'pacs'}"
    )


def load_config(recipe: str | None, overrides: Settings, beside: Sequence[str] = ()) -> Config:
    """From the bottom up: the default recipe, the method's own defaults, the run to start from, `recipe`, `overrides`.

    `overrides["method"]` may be a class. Settings of our other methods, and of those `beside` it, are passed over.
    """
    if "extends" in overrides:
        raise UserError("extends belongs in a recipe file; name a recipe with --recipe")
    method = find_method(overrides["method"]) if isinstance(overrides.get("method"), type) else None
    layers, alone = _read_recipe(recipe) if recipe else ([], False)
    layers.append(_Layer("settings", overrides | ({"method": name_of(method)} if method else {})))
    for module in (given := _general(layers)).imports:
        import_users(module)
    if "method" in given.model_fields_set:
        method = method or find_method(given.method)
    if given.init_from:
        origin = read_origin(given.init_from)
        method = method or origin.method()
        layers.insert(0, _Layer(given.init_from, origin.settings(), shipped=not origin.extension))
    defaults = [] if alone else _read_recipe(_default_recipe(_general(layers), method))[0]
    method = method or find_method(_general(defaults).method)
    kind, others = method.Settings, [other.Settings for other in (*METHODS.values(), *map(find_method, beside))]
    declared = {key for owner in kind.__mro__[: kind.__mro__.index(Config)] for key in inspect.get_annotations(owner)}
    general = Config().model_dump(include=declared)
    redefined = {key: kind.model_fields[key].get_default(call_default_factory=True) for key in general}
    settings: Settings = {}
    for layer in (*defaults, _Layer(name_of(method), redefined), *layers):
        settings = _overlay(settings, _own_part(layer, kind, others), layer.source)
    config = _validated(kind, general | settings | {"method": name_of(method)}, "settings")
    config._method = method
    return config


def keys_of(settings: Mapping[str, Any]) -> set[str]:
    """With `rates.GROUP` for a rate."""
    return settings.keys() - {"rates"} | {f"rates.{group}" for group in settings.get("rates", {})}


def own_settings(recipe: str | None, overrides: Settings) -> set[str]:
    """The keys that the user gave. A recipe's count if they are not the defaults."""
    layers = [layer.settings for layer in (_read_recipe(recipe)[0] if recipe else []) if not layer.shipped]
    defaults = default_settings()
    changed = [{key: value for key, value in layer.items() if value != defaults.get(key)} for layer in layers]
    return set().union(*map(keys_of, (*changed, overrides)))


def parse_value(text: str) -> Any:
    """TOML, or a bare word."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        return text


def as_settings(key: str, value: Any) -> Settings:
    table, dot, inner = key.strip().replace("-", "_").partition(".")
    return {table: {inner: value} if dot else value}


def parse_setting(text: str) -> Settings:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"a setting is written key=value, not {text!r}")
    return as_settings(key, parse_value(value))
