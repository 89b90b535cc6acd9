"""`freqdg train` and `freqdg sweep`."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from freqdg.analysis.render import render
from freqdg.analysis.report import build_tables
from freqdg.data.names import listing
from freqdg.errors import UserError
from freqdg.training.api import introduce, train_with
from freqdg.training.device import choose_device
from freqdg.training.jobs import Grid, make_jobs
from freqdg.training.plan import data_name, slug
from freqdg.training.progress import say
from freqdg.training.search import Range
from freqdg.training.settings import combined, parse_setting
from freqdg.training.sweep import make_workers, run_sweep
from freqdg.training.world import World

_FLAGS = (
    "data",
    "layout",
    "lists",
    "sources",
    "backbone",
    "imports",
    "init_from",
    "steps",
    "image_size",
    "batch_size",
    "backend",
)
_TRIALS = 20  # as in DomainBed


def _settings(args: Namespace, flags: Sequence[str]) -> dict[str, Any]:
    settings = {key: value for key in flags if (value := getattr(args, key)) is not None}
    settings |= {"columns": dict(args.columns)} if args.columns else {}
    return reduce(combined, map(parse_setting, args.set), settings)


def train(args: Namespace) -> int:
    train_with(_settings(args, (*_FLAGS, "method", "target", "seed")), args.recipe, args.out, args.device)
    return 0


def sweep(args: Namespace) -> int:
    if args.trials is not None and not args.search:
        raise UserError("--trials needs --search, which names the settings to draw")
    axes = {f"{name}s": getattr(args, name) or () for name in ("method", "target", "seed", "variant")}
    trials = (_TRIALS if args.search else 1) if args.trials is None else args.trials
    grid = Grid(args.recipe, _settings(args, _FLAGS), **axes, ranges=list(map(Range.parse, args.search)), trials=trials)
    first = grid.first()
    catalog, world = first.open_data(), World(choose_device(args.device))
    introduce(world, first.data, catalog)
    jobs, notes = make_jobs(grid, first, catalog, world)
    for note in notes:
        say(world, note)
    root = args.out or Path("runs", slug(f"{data_name(first.data)}-sweep"))
    failed = run_sweep(jobs, root, make_workers(args.device, args.jobs))
    say(world, f"\n{render(build_tables([root]), 'terminal')}\nThe runs are in {root}")
    if failed:
        print(
            f"freqdg sweep: these runs failed, and the same command retries them:{listing(failed, 100)}",
            file=sys.stderr,
        )
    return int(bool(failed))
