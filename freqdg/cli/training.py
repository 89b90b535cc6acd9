"""`freqdg train` and `freqdg sweep`."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import chain, product
from pathlib import Path
from typing import Any

from freqdg.analysis.render import render
from freqdg.analysis.report import build_tables
from freqdg.data import Catalog
from freqdg.data.names import listing
from freqdg.errors import UserError, printable
from freqdg.training import loop
from freqdg.training.config import READING, Config, combined, load_config, own_settings, parse_setting
from freqdg.training.hardware import World, choose_device, join_world, keep_freed_memory
from freqdg.training.identity import idle_settings, key_of
from freqdg.training.plan import data_name, make_plan, slug
from freqdg.training.sweep import Job, make_workers, run_sweep

_FLAGS = ("data", "layout", "lists", "backbone", "steps", "image_size", "batch_size", "backend")
_AXES = ("method", "target", "seed")


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _settings(args: Namespace, flags: Sequence[str], extra: Sequence[str] = ()) -> dict[str, Any]:
    settings = {key: value for key in flags if (value := getattr(args, key)) is not None}
    settings |= {"columns": dict(args.columns)} if args.columns else {}
    return reduce(combined, map(parse_setting, [*args.set, *extra]), settings)


def _idle_note(config: Config, recipe: str | None, settings: dict[str, Any]) -> str | None:
    idle = sorted(own_settings(recipe, settings) & idle_settings(config.model_dump()))
    return f"No effect on this {config.method} run: {', '.join(idle)}" if idle else None


def _introduce(data: str | None, catalog: Catalog) -> None:
    if data is None:
        print("No --data: using built-in digits. This is a demonstration, not Digits-DG.")
    ignored = f"; {len(catalog.ignored):,} ignored, which `freqdg data` lists" if catalog.ignored else ""
    _say(f"{len(catalog):,} images of {len(catalog.classes)} classes in {', '.join(catalog.domains)}{ignored}")


def train(args: Namespace) -> int:
    settings = _settings(args, (*_FLAGS, *_AXES))
    config = load_config(args.recipe, settings)
    keep_freed_memory()
    with join_world(choose_device(args.device)) as world:
        plan = make_plan(config, config.open_data(), world)
        folder = world.from_leader(args.out or plan.default_folder())
        if world.leads:
            _introduce(config.data, plan.catalog)
            if note := _idle_note(config, args.recipe, settings):
                _say(note)
            _say(
                f"{config.method} on {config.backbone}, leaving out {plan.config.target}: {plan.steps} steps of "
                f"{plan.batch_size} at {config.image_size} px, {plan.config.precision} on {world.device}, in {folder}"
            )
        result = loop.train(plan, folder, world)
        if world.leads:
            print(loop.summary(result))
    return 0


def _check_axes(args: Namespace) -> None:
    """A setting that an axis would overrule is refused."""
    for key in _AXES:
        if getattr(args, key) and key in _settings(args, ()):
            raise UserError(f"{key} is given both by --{key}s and by --set; use --{key}s")
    for word in chain(*args.variant or ()):
        (key,) = parse_setting(word)
        if key in ("data", *READING):
            raise UserError(f"a sweep has one data set; a variant cannot change {key}")
        if key in ("target", "seed") or (key == "method" and len(args.method or ()) > 1):
            raise UserError(f"a variant cannot change {key}, which the sweep goes through; use --{key}s")


def _jobs(args: Namespace, first: Config, catalog: Catalog, world: World) -> list[Job]:
    """One for each different run. A setting that does not act on a method makes no other."""
    seeds = args.seed or ([first.seed] if "seed" in first.model_fields_set else range(3))
    targets = args.target or ([first.target] if first.target else catalog.domains)
    jobs: dict[str, Job] = {}
    notes = {}
    for seed, target, method, variant in product(seeds, targets, args.method or [first.method], args.variant or [[]]):
        settings = {"method": method} | _settings(args, _FLAGS, variant) | {"target": target, "seed": seed}
        config = load_config(args.recipe, settings)
        notes[_idle_note(config, args.recipe, settings)] = True
        idle, plan = idle_settings(config.model_dump()), make_plan(config, catalog, world)
        acting = {word: keys for word in variant if (keys := own_settings(None, parse_setting(word)) - idle)}
        name = f"{slug('-'.join([config.method, *acting]))}/{slug(str(plan.config.target))}/seed{seed}"
        jobs.setdefault(key_of(plan.description), Job(name, plan, tuple(sorted(chain(*acting.values())))))
    for name, count in Counter(job.name for job in jobs.values()).items():
        if count > 1:
            raise UserError(f"two different runs would share the folder {name}; rename a domain or reword a variant")
    for note in filter(None, notes):
        _say(note)
    return list(jobs.values())


def sweep(args: Namespace) -> int:
    first = load_config(args.recipe, _settings(args, _FLAGS))
    _check_axes(args)
    catalog, world = first.open_data(), World(choose_device(args.device))
    _introduce(first.data, catalog)
    root = args.out or Path("runs", slug(f"{data_name(first.data)}-sweep"))
    failed = run_sweep(_jobs(args, first, catalog, world), root, make_workers(args.device, args.jobs))
    _say(f"\n{render(build_tables([root]), 'terminal')}\nThe runs are in {root}")
    if failed:
        print(
            f"freqdg sweep: these runs failed, and the same command retries them:{listing(failed, 100)}",
            file=sys.stderr,
        )
    return int(bool(failed))
