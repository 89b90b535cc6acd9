"""`freqdg train` and `freqdg sweep`."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from freqdg.analysis.render import render
from freqdg.analysis.report import build_tables
from freqdg.data import Catalog, open_dataset
from freqdg.data.names import listing
from freqdg.errors import UserError
from freqdg.training import loop
from freqdg.training.config import load_config, parse_setting
from freqdg.training.hardware import World, choose_device, join_world, keep_freed_memory
from freqdg.training.plan import data_name, make_plan, slug
from freqdg.training.sweep import Job, make_workers, run_sweep

_FLAGS = ("data", "backbone", "steps", "image_size", "batch_size", "backend")


def _settings(args: Namespace, flags: Sequence[str], extra: Sequence[str] = ()) -> dict[str, Any]:
    settings = {key: value for key in flags if (value := getattr(args, key)) is not None}
    for setting in map(parse_setting, [*args.set, *extra]):
        if isinstance(setting.get("rates"), dict):
            setting["rates"] = settings.get("rates", {}) | setting["rates"]
        settings |= setting
    return settings


def _introduce(data: str | None, catalog: Catalog) -> None:
    if data is None:
        print("No --data: using built-in digits. This is a demonstration, not Digits-DG.")
    ignored = f"; {len(catalog.ignored):,} ignored, which `freqdg data` lists" if catalog.ignored else ""
    print(
        f"{len(catalog):,} images of {len(catalog.classes)} classes in {', '.join(catalog.domains)}{ignored}",
        flush=True,
    )


def train(args: Namespace) -> int:
    config = load_config(args.recipe, _settings(args, (*_FLAGS, "target", "method", "seed")))
    keep_freed_memory()
    with join_world(choose_device(args.device)) as world:
        plan = make_plan(config, open_dataset(config.data), world)
        folder = args.out or plan.default_folder()
        if world.leads:
            _introduce(config.data, plan.catalog)
            print(
                f"{config.method} on {config.backbone}, leaving out {plan.config.target}: {plan.steps} steps of "
                f"{plan.batch_size} at {config.image_size} px, {plan.config.precision} on {world.device}, in {folder}",
                flush=True,
            )
        result = loop.train(plan, folder, world)
        if world.leads:
            print(loop.summary(result))
    return 0


def sweep(args: Namespace) -> int:
    first = load_config(args.recipe, _settings(args, _FLAGS))
    catalog, world = open_dataset(first.data), World(choose_device(args.device))
    _introduce(first.data, catalog)
    targets = args.target or ([first.target] if first.target else catalog.domains)
    jobs: dict[str, Job] = {}
    for seed, target, method, variant in product(
        args.seed or range(3), targets, args.method or [first.method], args.variant or [[]]
    ):
        config = load_config(
            args.recipe, {"method": method} | _settings(args, _FLAGS, variant) | {"target": target, "seed": seed}
        )
        if config.data != first.data:
            raise UserError("a sweep has one data set; a variant cannot change it")
        plan = make_plan(config, catalog, world)
        name = f"{slug('-'.join([config.method, *variant]))}/{slug(str(plan.config.target))}/seed{seed}"
        if jobs.setdefault(name, Job(name, plan)).plan.config != plan.config:
            raise UserError(f"two different runs would share the folder {name}; rename a domain or reword a variant")
    root = args.out or Path("runs", slug(f"{data_name(first.data)}-sweep"))
    failed = run_sweep(list(jobs.values()), root, make_workers(args.device, args.jobs))
    print(f"\n{render(build_tables([root]), 'terminal')}\nThe runs are in {root}")
    if failed:
        print(
            f"freqdg sweep: these runs failed, and the same command retries them:{listing(failed, 100)}",
            file=sys.stderr,
        )
    return int(bool(failed))
