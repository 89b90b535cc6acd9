"""Gathering runs into tables: a row per variant, a column per target, mean and deviation over seeds."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freqdg.analysis.runs import Run, by_data, find_runs, labels, spelt
from freqdg.errors import UserError


@dataclass(frozen=True)
class Cell:
    """Accuracies in percent, one per finished seed, of `planned` seeds. None are planned for a row's own sources."""

    values: tuple[float, ...]
    planned: int

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]  # the targets, then "mean"
    rows: dict[str, list[Cell]]
    picks: list[list[str]]  # of each search: its row, target, seed, finished trials, and the settings that won


def _score(run: Run, target: str, metric: str) -> float | None:
    if run.result is None:
        return None
    if metric == "validation_accuracy":
        return run.result[metric]
    return run.result["targets"][target][metric] if target else None


def _trials(runs: list[Run], target: str) -> list[Run]:
    """One run for each trial, in order. Without a search there is one trial."""
    trials: dict[int, Run] = {}
    for run in runs:
        other = trials.setdefault(trial := run.search.get("trial", 0), run)
        if other.result is None:
            trials[trial] = run
        elif _score(run, target, "accuracy") not in (None, _score(other, target, "accuracy")):
            raise UserError(f"{other.folder} and {run.folder} are the same run with different results; report on one")
    return [trials[trial] for trial in sorted(trials)]


def _drawn(run: Run) -> str:
    def value(table: str, _: str, inner: str) -> Any:
        return run.config[table].get(inner) if inner else run.config[table]

    return " ".join(f"{key}={spelt(value(*key.partition('.')))}" for key in run.search["ranges"])


def _row(runs: list[Run], columns: list[str], own: Sequence[str], metric: str) -> tuple[list[Cell], list[list[str]]]:
    """The cells, and what its search picked. `own` are the targets that it should have; "" stands for none."""
    places: dict[tuple[str, int], list[Run]] = defaultdict(list)
    scores, picks = {}, []
    for run in runs:
        for target in run.targets or [""]:
            places[target, run.config["seed"]].append(run)
    for (target, seed), found in sorted(places.items()):
        trials = _trials(found, target)
        if finished := [run for run in trials if run.result]:
            best = max(finished, key=lambda run: _score(run, target, "validation_accuracy") or 0)
            scores[target, seed] = _score(best, target, metric)
            picks += (
                [[target or "–", str(seed), f"{len(finished)} of {len(trials)}", _drawn(best)]] if best.search else []
            )
    seeds = sorted({seed for _, seed in places})

    def cell(targets: Sequence[str]) -> Cell:
        if not set(targets) <= set(own) or ("" in targets and metric != "validation_accuracy"):
            return Cell((), 0)
        each: list[list[Any]] = [[scores.get((target, seed)) for target in targets] for seed in seeds]
        return Cell(tuple(statistics.mean(values) for values in each if None not in values), len(seeds))

    return [*(cell([target]) for target in columns), cell(own)], picks


def _table(title: str, runs: list[Run], metric: str) -> Table:
    def targets_of(some: list[Run]) -> list[str]:
        return [name for name in runs[0].description["data"]["domains"] if any(name in run.targets for run in some)]

    variants, columns = defaultdict(list), targets_of(runs)
    for run in runs:
        variants[run.variant].append(run)
    left_out, rows, picks = targets_of([run for run in runs if not run.config.get("sources")]), {}, []
    for variant, label in sorted(labels(variants).items(), key=lambda item: item[1]):
        own = targets_of(variants[variant]) if variants[variant][0].config.get("sources") else left_out
        rows[label], picked = _row(variants[variant], columns, own or [""], metric)
        picks += [[label, *pick] for pick in picked]
    return Table(title, [*columns, "mean"], rows, picks)


def build_tables(folders: Sequence[Path], metric: str = "accuracy") -> list[Table]:
    """One table per data set. The mean counts only the seeds that have every target.

    `metric` is a target's `accuracy` or `last_accuracy`, or `validation_accuracy`. Whichever it is, a search's trial is
    picked by the last, for each target and seed.
    """
    return [_table(title, runs, metric) for title, runs in by_data(find_runs(folders)).items()]
