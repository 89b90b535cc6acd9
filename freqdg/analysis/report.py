"""Gathering runs into tables: a row per variant, a column per target, mean and deviation over seeds."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from freqdg.errors import UserError
from freqdg.training.config import load_config, recipe_names
from freqdg.training.identity import METHOD_SETTINGS, Description, acting_settings, completed, key_of
from freqdg.training.plan import data_name
from freqdg.training.run_folder import CONFIG, RESULT, STATE, read_record
from freqdg.training.sweep import SWEEP


@dataclass(frozen=True)
class Cell:
    """Accuracies in percent, one per finished seed, of `planned` seeds."""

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


@dataclass(frozen=True)
class _Run:
    folder: Path
    description: Description
    accuracy: float | None

    @property
    def config(self) -> Mapping[str, Any]:
        return self.description["config"]


def _is_ours(path: Path) -> bool:
    """Other tools write a config.json too."""
    return path.with_name(STATE).exists() or any(
        key in path.read_bytes() for key in (b'"fingerprint"', b'"format_version"')
    )


def _with_digests(description: Description, others: Iterable[Description]) -> Description:
    """A run that stored no digests joins those on the same files, unless these disagree on their contents."""
    if description["data"].get("content"):
        return description
    options = {key_of(d := completed(description, other, moved=False)): d for other in others}
    options.pop(key_of(description), None)
    return options.popitem()[1] if len(options) == 1 else description


def _find_runs(folders: Sequence[Path], metric: str) -> list[_Run]:
    """Finished or not, including those that a sweep planned and never started."""
    descriptions: dict[Path, Any] = {}
    for root in folders:
        found: dict[Path, Any] = {}
        for path in sorted(root.rglob(SWEEP)):
            found |= {(path.parent / name).resolve(): run for name, run in (read_record(path) or {})["runs"].items()}
        for path in filter(_is_ours, sorted(root.rglob(CONFIG))):
            stored = read_record(path) or {}
            stored["varied"] = found.get(path.parent.resolve(), {}).get("varied", ())
            found[path.parent.resolve()] = stored
        if not found:
            raise UserError(f"there are no runs in {root}")
        descriptions |= found
    digested, runs = [run for run in descriptions.values() if run["data"].get("content")], []
    for folder, run in descriptions.items():
        result = read_record(folder / RESULT)
        runs.append(_Run(folder, _with_digests(run, digested), None if result is None else result[metric]))
    return runs


def _variant(run: _Run) -> str:
    return key_of(run.description, "target", "seed")


@cache
def _recipe_settings(method: str) -> list[dict[str, Any]]:
    recipes = [load_config(name, {}).model_dump() for name in recipe_names()]
    return [
        acting_settings(recipe | {"method": method})
        for recipe in recipes
        if method in (recipe["method"], "erm", "fact")
    ]


def _labels(rows: dict[str, list[_Run]]) -> dict[str, str]:
    """The method, and each setting that differs between rows, that a variant named, or that changes the method."""
    settings = {}
    for variant, (run, *_) in rows.items():
        own = acting_settings(run.config) | {"processes": run.description.get("processes", 1)}
        own["weights"] = (
            own["weights"] and f"{Path(own['weights']).name}@{run.description.get('weights_content') or own['weights']}"
        )
        settings[variant] = {key: value for key, value in own.items() if key not in ("target", "seed")}
    labels = {}
    for variant, own in settings.items():
        config, method = rows[variant][0].config, own["method"]
        shown = {
            key for key, value in own.items() if any(other.get(key, value) != value for other in settings.values())
        }
        shown |= {key for run in rows[variant] for key in run.description.get("varied", ())}
        for key in METHOD_SETTINGS & own.keys():
            if key.partition(".")[0] in config and all(r.get(key) != own[key] for r in _recipe_settings(method)):
                shown.add(key)
        values = [
            f"{key}={json.dumps(value, ensure_ascii=False).strip(chr(34))}"
            for key, value in own.items()
            if key in shown - {"method", "backbone"} and value is not None
        ]
        labels[variant] = " ".join([method, *[own["backbone"]] * ("backbone" in shown), *values])
    return labels


def _table(runs: list[_Run]) -> Table:
    domains = runs[0].description["data"]["domains"]
    targets = [domain for domain in domains if any(run.config["target"] == domain for run in runs)]
    grid: dict[str, dict[tuple[str, int], _Run]] = defaultdict(dict)
    for run in runs:
        cells, key = grid[_variant(run)], (run.config["target"], run.config["seed"])
        other = cells.setdefault(key, run)
        if other.accuracy is None:
            cells[key] = run
        elif run.accuracy not in (None, other.accuracy):
            raise UserError(f"{other.folder} and {run.folder} are the same run with different results; report on one")
    rows = {}
    labels = _labels({variant: list(cells.values()) for variant, cells in grid.items()})
    for variant, label in sorted(labels.items(), key=lambda item: item[1]):
        seeds = sorted({seed for _, seed in grid[variant]})
        scores = {key: run.accuracy for key, run in grid[variant].items() if run.accuracy is not None}
        row = [tuple(scores[t, seed] for seed in seeds if (t, seed) in scores) for t in targets]
        complete = [seed for seed in seeds if all((t, seed) in scores for t in targets)]
        row.append(tuple(statistics.mean(scores[t, seed] for t in targets) for seed in complete))
        rows[label] = [Cell(values, len(seeds)) for values in row]
    return Table(data_name(runs[0].config["data"]), [*targets, "mean"], rows)


def build_tables(folders: Sequence[Path], metric: str = "target_accuracy") -> list[Table]:
    """One table per data set. The mean counts only the seeds that have every target."""
    by_data = defaultdict(list)
    for run in _find_runs(folders, metric):
        by_data[run.description["data"]["fingerprint"], run.description["data"].get("content")].append(run)
    tables = [(_table(runs), names[:4] + (content or "")[:4]) for (names, content), runs in by_data.items()]
    titles = Counter(table.title for table, _ in tables)
    return [
        replace(table, title=f"{table.title} ({tag})") if titles[table.title] > 1 else table for table, tag in tables
    ]
