"""Training one run, for `freqdg.train` and for the command."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from freqdg.data import Catalog
from freqdg.data.torch_datasets import read_datasets
from freqdg.training import loop
from freqdg.training.config import FROM_PYTHON, Config
from freqdg.training.device import choose_device
from freqdg.training.half_size import small_steps
from freqdg.training.identity import acts
from freqdg.training.plan import make_plan
from freqdg.training.progress import say
from freqdg.training.result import summary
from freqdg.training.settings import load_config, own_settings
from freqdg.training.world import World, join_world


def idle_note(config: Config, recipe: str | None, settings: dict[str, Any]) -> str | None:
    idle = sorted(key for key in own_settings(recipe, settings) if not acts(config, key))
    return f"No effect on this {config.method} run: {', '.join(idle)}" if idle else None


def introduce(world: World, data: str | None, catalog: Catalog) -> None:
    if data is None:
        say(world, "No --data: using built-in digits. This is a demonstration, not Digits-DG.")
    ignored = f"; {len(catalog.ignored):,} ignored, which `freqdg data` lists" if catalog.ignored else ""
    say(world, f"{len(catalog):,} images of {len(catalog.classes)} classes in {', '.join(catalog.domains)}{ignored}")


def _plain(value: Any) -> Any:
    """As a recipe would hold it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    return value.item() if hasattr(value, "dtype") and value.ndim == 0 else value


def train_with(settings: dict[str, Any], recipe: str | None, out: Path | None, device: str | None) -> dict[str, Any]:
    datasets = settings["data"] if isinstance(settings.get("data"), Mapping) else None
    settings = _plain(settings if datasets is None else settings | {"data": FROM_PYTHON})
    config, chosen = load_config(recipe, settings), choose_device(device)
    with join_world(chosen) as world, torch.random.fork_rng([chosen] if chosen.type == "cuda" else []):
        catalog = config.open_data() if datasets is None else read_datasets(datasets, config.image_size)
        plan = make_plan(config, catalog, world)
        folder = world.from_leader(out or plan.default_folder())
        introduce(world, config.data, plan.catalog)
        if note := idle_note(config, recipe, settings):
            say(world, note)
        protocol = f"leaving out {', '.join(plan.targets)}" if plan.targets else "with no target"
        count, size = small_steps(config, plan.task.steps)
        small = f"the first {count} at {size}, " if count else ""
        say(
            world,
            f"{config.method} on {config.backbone}, {protocol}: {plan.task.steps} steps of {plan.batch_size} at "
            f"{config.image_size} px, {small}{plan.config.precision} on {world.device}, in {folder}",
        )
        with torch.enable_grad():
            result = loop.train(plan, folder, world)
        say(world, summary(result))
    return {key: value for key, value in result.items() if key != "format_version"} | {"folder": str(folder)}


def train(
    *,
    recipe: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Starts, resumes or just reads a run, as `freqdg train` does. Returns its `result.json`, with its `folder`.

    Args:
        recipe: a name or a TOML file.
        out: the run's folder; by default one under `runs/`.
        settings: any key of a recipe. `data` may also map domain names to torch data sets of (image, label), and
            `method` may be a subclass of `freqdg.Method`.
    """
    folder = None if out is None else Path(out).expanduser()
    return train_with(settings, _plain(recipe), folder, None if device is None else str(device))
