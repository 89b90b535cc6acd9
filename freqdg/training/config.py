"""A run's settings: a recipe, overridden by flags."""

import difflib
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from freqdg.data import Catalog, open_dataset
from freqdg.data.text import read_text
from freqdg.errors import UserError
from freqdg.models import ModelSpec
from freqdg.models.factory import GFNET_WIDTHS, is_convolutional

_RECIPES = Path(str(files("freqdg.training"))) / "recipes"

READING = ("layout", "lists", "columns")  # how to read the data
_TABLES = ("rates", "columns")

# The upper bounds refuse a slip of the finger at once, where it would stall the machine.
Count = Annotated[int, Field(gt=0, le=10**9)]
Size = Annotated[int, Field(gt=0, le=1 << 15)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Group = Literal["classifier", "auxiliary", "disentangler", "decoder", "filter", "enhancement"]


class Config(BaseModel):
    """docs/training.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    data: str | None = None
    target: str | None = None
    layout: Literal["auto", "folders"] = "auto"
    lists: str | list[str] = []
    columns: dict[str, str] = {}
    skip_unreadable: bool = False
    method: Literal["erm", "fact", "famlp", "ffdi"] = "ffdi"
    backbone: str = "resnet18.tv_in1k"
    pretrained: bool = True
    weights: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0

    steps: Count | None = None
    epochs: Count | None = None
    evaluations: Size = 10
    batch_size: Size | None = None
    domain_batch_size: Size | None = None
    image_size: Annotated[int, Field(ge=16, le=4096)] = 224
    flip: bool = True
    jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.4

    learning_rate: Amount = 0.001
    rates: dict[Group, Amount] = {}
    drops: list[Fraction] = [0.8]
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    nesterov: bool = False
    weight_decay: Amount = 5e-4

    lff: bool = True
    lre: bool = True
    lre_width: Annotated[int, Field(gt=0, le=4096)] = 32
    lre_rank: Count = 8
    teacher: bool = True
    both_views: bool = False
    teacher_momentum: Fraction = 0.9995
    consistency_weight: Amount = 2.0
    temperature: Annotated[float, Field(gt=0)] = 10.0
    mix_alpha: Fraction = 1.0

    high: bool = True
    low: bool = True
    noise: bool = True
    auxiliary_weight: Amount = 1.0
    radius: Amount = 25.0
    radius_at: Count = 224

    backend: Literal["auto", "reference", "native", "triton"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: bool = False

    def open_data(self, path: str | None = None) -> Catalog:
        """The run's data, or a copy of it at `path`."""
        lists = [self.lists] if isinstance(self.lists, str) else self.lists
        return open_dataset(path or self.data, self.layout, lists, self.columns)

    def model_spec(self, num_classes: int) -> ModelSpec:
        famlp, ffdi = self.method == "famlp", self.method == "ffdi"
        bands = tuple(band for band in ("high", "low") if ffdi and getattr(self, band))
        filters = famlp and self.lff, famlp and self.lre, self.lre_width, self.lre_rank
        return ModelSpec(self.backbone, num_classes, self.image_size, *filters, bands)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.toml"))


def _validated(settings: dict[str, Any], source: str) -> Config:
    try:
        return Config(**settings)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
            if problem["type"] == "extra_forbidden":
                close = difflib.get_close_matches(key, list(Config.model_fields), 1)
                problems.append(f"unknown key {key!r}" + (f" (is it {close[0]!r}?)" if close else ""))
            else:
                problems.append(f"{key} is {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}")
        raise UserError(f"{source}: {'; '.join(problems)}") from None


def combined(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """`top` over `base`, entry by entry within a table."""
    both = [key for key in _TABLES if isinstance(base.get(key), dict) and isinstance(top.get(key), dict)]
    return base | top | {key: base[key] | top[key] for key in both}


def _overlay(base: dict[str, Any], top: dict[str, Any], source: str) -> dict[str, Any]:
    _validated(top, source)
    if top.get("steps") and top.get("epochs"):
        raise UserError(f"{source}: give steps or epochs, not both")
    if empty := [key for key, value in top.items() if isinstance(value, str) and not value.strip()]:
        raise UserError(f"{source}: {empty[0]} is empty; give it a value, or leave it out")
    merged = combined(base, top)
    for given, replaced in (("steps", "epochs"), ("epochs", "steps"), ("domain_batch_size", "batch_size")):
        if top.get(given) and replaced not in top:
            merged.pop(replaced, None)
    # A published schedule squeezed into a short run would spend most of it at a negligible rate.
    # Steps and epochs cannot be compared without the data, so a change of unit counts as shortening.
    for unit, other in (("steps", "epochs"), ("epochs", "steps")):
        if top.get(unit) and (base.get(other) or top[unit] < (base.get(unit) or 0)) and "drops" not in top:
            merged.pop("drops", None)
    return merged


def _recipe_layers(
    recipe: str, folder: Path = Path(), chain: tuple[Path, ...] = ()
) -> list[tuple[Path, dict[str, Any]]]:
    """The recipes that this one extends, outermost first, then itself."""
    path = _RECIPES / f"{recipe}.toml" if recipe in recipe_names() else folder / Path(recipe).expanduser()
    if not path.is_file():
        raise UserError(f"there is no recipe {recipe!r}; name a TOML file or one of: {', '.join(recipe_names())}")
    if path.resolve() in chain:
        raise UserError(f"{path} extends itself")
    try:
        settings = tomllib.loads("\n".join(read_text(path).splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: {error}") from error
    parent = settings.get("extends")
    if parent is not None and parent is not False and not (isinstance(parent, str) and parent):
        raise UserError(f"{path}: extends is {parent!r}; it must be a recipe's name, a file or false")
    for key in ("data", "weights"):  # a recipe's paths start from its own folder
        if isinstance(value := settings.get(key), str) and value.strip() and not value.startswith("hf:"):
            settings[key] = str(path.parent / Path(value).expanduser())
    return [*(_recipe_layers(str(parent), path.parent, (*chain, path.resolve())) if parent else []), (path, settings)]


def _merged(layers: list[tuple[Path, dict[str, Any]]], overrides: dict[str, Any]) -> Config:
    settings: dict[str, Any] = {}
    for source, layer in [*layers, ("settings", overrides)]:
        settings = _overlay(settings, {key: layer[key] for key in layer if key != "extends"}, str(source))
    return Config(**settings)


def _default_recipe(config: Config) -> str:
    """The method's own. For a baseline, or no method, that of the method which the backbone belongs to."""
    family: str = config.method
    if family in ("erm", "fact") or "method" not in config.model_fields_set:
        family = "ffdi" if is_convolutional(config.backbone) else "famlp"
    digits = config.backbone in ("digits_cnn", "famlp_digits")
    return f"{family}-{'demo' if config.data is None else 'digits' if digits else 'pacs'}"


def load_config(recipe: str | None, overrides: dict[str, Any]) -> Config:
    """Unless it says otherwise, a recipe extends the default one for its method, data and backbone."""
    if "extends" in overrides:
        raise UserError("extends belongs in a recipe file; name a recipe with --recipe")
    layers = _recipe_layers(recipe) if recipe else []
    if not layers or layers[0][1].get("extends") is not False:
        layers = _recipe_layers(_default_recipe(_merged(layers, overrides))) + layers
    config = _merged(layers, overrides)
    if config.method == "fact" and not config.teacher:
        raise UserError("teacher=false would leave nothing of fact; use method erm, or famlp for its other parts")
    if config.method == "famlp" and not config.lff and config.backbone in GFNET_WIDTHS:
        raise UserError(f"lff=false cannot act on {config.backbone}: its filter is all that mixes its tokens")
    return config


def own_settings(recipe: str | None, overrides: dict[str, Any]) -> set[str]:
    """The keys that the user gave, with `rates.GROUP` for a rate. A recipe's count if they are not the defaults."""
    layers = [layer for path, layer in (_recipe_layers(recipe) if recipe else []) if path.parent != _RECIPES]
    defaults = Config().model_dump()
    changed = [{key: value for key, value in layer.items() if value != defaults.get(key)} for layer in layers]
    keys = {key for layer in (*changed, overrides) for key in layer}
    return keys - {"rates"} | {f"rates.{group}" for layer in (*layers, overrides) for group in layer.get("rates", {})}


def parse_setting(text: str) -> dict[str, Any]:
    """`key=value`, where the value is TOML or a bare word."""
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"a setting is written key=value, not {text!r}")
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except ValueError:
        parsed = value
    table, dot, inner = key.strip().replace("-", "_").partition(".")
    return {table: {inner: parsed} if dot else parsed}
