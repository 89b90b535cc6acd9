"""Gathering runs into tables: a row per variant, a column per target, mean and deviation over seeds."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freqdg.errors import UserError
from freqdg.training.plan import data_name
from freqdg.training.run_folder import CONFIG, RESULT, read_record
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
    config: dict[str, Any]
    data: dict[str, Any]
    accuracy: float | None


def _find_runs(folders: Sequence[Path], metric: str) -> list[_Run]:
    """Finished or not, including those that a sweep planned and never started."""
    descriptions: dict[Path, Any] = {}
    for root in folders:
        found: dict[Path, Any] = {}
        for path in sorted(root.rglob(SWEEP)):
            found |= {(path.parent / name).resolve(): run for name, run in (read_record(path) or {})["runs"].items()}
        for path in sorted(root.rglob(CONFIG)):
            if b'"fingerprint"' in path.read_bytes():  # other tools write a config.json too
                found[path.parent.resolve()] = read_record(path)
        if not found:
            raise UserError(f"there are no runs in {root}")
        descriptions |= found
    return [
        _Run(folder, run["config"], run["data"], (read_record(folder / RESULT) or {}).get(metric))
        for folder, run in descriptions.items()
    ]


def _variant(run: _Run) -> str:
    return json.dumps({key: value for key, value in run.config.items() if key not in ("data", "target", "seed")})


def _labels(variants: list[str]) -> dict[str, str]:
    """The method and backbone, and the settings that tell apart the variants which share those."""
    configs, labels = {variant: json.loads(variant) for variant in variants}, {}
    several_backbones = len({config["backbone"] for config in configs.values()}) > 1
    for variant, config in configs.items():
        kin = [c for c in configs.values() if (c["method"], c["backbone"]) == (config["method"], config["backbone"])]
        differences = [
            f"{key}={json.dumps(value).strip(chr(34))}"
            for key, value in config.items()
            if any(c.get(key) != value for c in kin)
        ]
        labels[variant] = " ".join([config["method"], *[config["backbone"]] * several_backbones, *differences])
    return labels


def _table(runs: list[_Run]) -> Table:
    targets = [domain for domain in runs[0].data["domains"] if any(run.config["target"] == domain for run in runs)]
    grid: dict[str, dict[tuple[str, int], _Run]] = defaultdict(dict)
    for run in runs:
        cells, key = grid[_variant(run)], (run.config["target"], run.config["seed"])
        other = cells.setdefault(key, run)
        if other.accuracy is None:
            cells[key] = run
        elif run.accuracy not in (None, other.accuracy):
            raise UserError(f"{other.folder} and {run.folder} are the same run with different results; report on one")
    rows = {}
    for variant, label in sorted(_labels(list(grid)).items(), key=lambda item: item[1]):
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
        by_data[run.data["fingerprint"]].append(run)
    return [_table(runs) for runs in by_data.values()]
