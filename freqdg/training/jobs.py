"""The runs that a sweep is made of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, product
from typing import Any

from freqdg.data import Catalog
from freqdg.errors import UserError
from freqdg.training.api import idle_note
from freqdg.training.config import MODEL_GROUPS, READING, Config
from freqdg.training.identity import acts, key_of
from freqdg.training.plan import Plan, make_plan, slug
from freqdg.training.search import Range
from freqdg.training.settings import as_settings, combined, keys_of, load_config, parse_setting
from freqdg.training.world import World


@dataclass(frozen=True)
class Job:
    name: str  # its folder, relative to the sweep's
    plan: Plan
    varied: tuple[str, ...] = ()  # the settings that its variant names
    search: dict[str, Any] | None = None  # the ranges, its trial, and the description that the trials start from


@dataclass(frozen=True)
class Grid:
    """An axis that is empty has its default."""

    recipe: str | None
    settings: dict[str, Any]
    methods: Sequence[str] = ()
    targets: Sequence[str] = ()
    seeds: Sequence[int] = ()
    variants: Sequence[Sequence[str]] = ()  # each a list of KEY=VALUE
    ranges: Sequence[Range] = ()
    trials: int = 1

    def load(self, *layers: dict[str, Any]) -> Config:
        named = [parse_setting(word).get("method") for word in chain(*self.variants)]
        beside = [*self.methods, *(name for name in named if isinstance(name, str))]
        return load_config(self.recipe, reduce(combined, layers, self.settings), beside)

    def first(self) -> Config:
        """For what all the runs share. A setting that an axis would overrule is refused."""
        for key, axis in {"method": self.methods, "target": self.targets, "seed": self.seeds}.items():
            if axis and key in self.settings:
                raise UserError(f"{key} is given both by --{key}s and by --set; use --{key}s")
        changed = [("variant", key) for word in chain(*self.variants) for key in parse_setting(word)]
        for what, key in changed + [("search", drawn.key.partition(".")[0]) for drawn in self.ranges]:
            if key in ("data", *READING):
                raise UserError(f"a sweep has one data set; a {what} cannot change {key}")
            # Another choice of sources has other validation images, so a search could not compare the two.
            if key in ("target", "seed") or (key in ("method", "sources") and what == "search"):
                raise UserError(f"a {what} cannot change {key}; use --{key.removesuffix('s')}s")
            if key == "method" and len(self.methods) > 1:
                raise UserError("a variant cannot change method, which the sweep goes through; use --methods")
        if not 1 <= self.trials <= 10_000:
            raise UserError(f"--trials is {self.trials}; it must be from 1 to 10,000")
        for drawn in self.ranges:
            self.load(as_settings(drawn.key, drawn.values[0]))
        return self.load()


def _has(config: Config, key: str) -> bool:
    table, dot, group = key.partition(".")
    return group in (*MODEL_GROUPS, *config.parts) if dot and table == "rates" else table in type(config).model_fields


def _is_whole(config: Config, key: str) -> bool:
    if (field := type(config).model_json_schema()["properties"].get(key)) is None:
        return False
    return any(option.get("type") == "integer" for option in field.get("anyOf", [field]))


def _trials(grid: Grid, settings: dict[str, Any], config: Config) -> Iterator[Config]:
    """The first has the settings as they are given."""
    yield config
    ranges = [drawn for drawn in grid.ranges if _has(config, drawn.key)]
    whole = {drawn.key: _is_whole(config, drawn.key) for drawn in ranges}
    for trial in range(1, grid.trials if ranges else 1):
        yield grid.load(settings, *(as_settings(r.key, r.draw(config.seed, trial, whole[r.key])) for r in ranges))


def _jobs_of(grid: Grid, settings: dict[str, Any], variant: Sequence[str], catalog: Catalog, world: World) -> list[Job]:
    """For one method, variant, target and seed. A setting that does not act on the method makes no other run."""
    config = grid.load(settings)
    acting = {w: keys for w in variant if (keys := [k for k in keys_of(parse_setting(w)) if acts(config, k)])}
    varied = tuple(sorted(chain(*acting.values())))
    plans: dict[str, tuple[int, Plan]] = {}
    for trial, drawn in enumerate(_trials(grid, settings, config)):
        plan = make_plan(drawn, catalog, world)
        plans.setdefault(key_of(plan.description), (trial, plan))
    base = next(iter(plans.values()))[1]
    ranges = {drawn.key: str(drawn) for drawn in grid.ranges if _has(config, drawn.key)}
    row = slug("-".join([config.method, *acting, *["search"] * bool(ranges)]))
    name = f"{row}/{slug(base.protocol)}/seed{config.seed}"
    if not ranges:
        return [Job(name, base, varied)]
    search = {"ranges": ranges, "base": base.description}
    return [Job(f"{name}/trial{trial}", plan, varied, search | {"trial": trial}) for trial, plan in plans.values()]


def make_jobs(grid: Grid, first: Config, catalog: Catalog, world: World) -> tuple[list[Job], list[str]]:
    """One for each different run, and notes on the settings that some method has no use for."""
    seeds = grid.seeds or ([first.seed] if "seed" in first.model_fields_set else range(3))
    jobs: dict[str, Job] = {}
    notes = {}
    for seed, method, variant in product(seeds, grid.methods or [first.method], grid.variants or [[]]):
        settings = reduce(combined, map(parse_setting, variant), {"method": method, "seed": seed})
        config = grid.load(settings)
        notes[idle_note(config, grid.recipe, combined(grid.settings, settings))] = True
        usual: Sequence[str | None] = [config.target] if config.target or config.sources else catalog.domains
        for target in grid.targets or usual:
            found = _jobs_of(grid, settings | {"target": target}, variant, catalog, world)
            base = key_of(found[0].plan.description)
            for job in found:
                jobs.setdefault(base + key_of(job.plan.description), job)
    for name, count in Counter(job.name for job in jobs.values()).items():
        if count > 1:
            raise UserError(f"two different runs would share the folder {name}; rename a domain or reword a variant")
    return list(jobs.values()), [note for note in notes if note]
