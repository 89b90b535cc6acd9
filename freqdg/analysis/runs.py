"""Finding runs, finished or not, and naming the variants that they are of."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from freqdg.errors import UserError
from freqdg.training.config import Config
from freqdg.training.identity import Description, acting_settings, completed, key_of
from freqdg.training.methods import METHODS
from freqdg.training.plan import data_name
from freqdg.training.run_folder import CONFIG, RESULT, STATE, read_record
from freqdg.training.settings import load_config, recipe_names
from freqdg.training.sweep import SWEEP


def targets_of(description: Description) -> list[str]:
    config, domains = description["config"], description["data"]["domains"]
    return [config["target"]] if config["target"] else [name for name in domains if name not in config["sources"]]


@dataclass(frozen=True)
class Run:
    folder: Path
    description: Description
    result: Mapping[str, Any] | None
    varied: Sequence[str]
    search: Mapping[str, Any]  # empty unless it is a trial of one

    @property
    def config(self) -> Mapping[str, Any]:
        return self.description["config"]

    @property
    def targets(self) -> list[str]:
        return targets_of(self.description)

    @property
    def data(self) -> tuple[str, str]:
        """The digests of its images' names and of their contents."""
        return self.description["data"]["fingerprint"], self.description["data"].get("content") or ""

    @property
    def base(self) -> Description:
        """Without what a search drew."""
        return self.search.get("base", self.description)

    @property
    def variant(self) -> str:
        return key_of(self.base, "target", "seed") + json.dumps(self.search.get("ranges"), sort_keys=True)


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


def _planned(root: Path) -> Iterator[tuple[Path, Any]]:
    """By the sweeps in `root`, and by one that it is part of."""
    above = [parent / SWEEP for parent in root.parents[:4] if (parent / SWEEP).is_file()]
    for path in filter(_is_ours, [*above, *sorted(root.rglob(SWEEP))]):
        for name, run in (read_record(path) or {})["runs"].items():
            if (path.parent / name).is_relative_to(root):
                yield (path.parent / name).resolve(), run


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Including those that a sweep planned and never started."""
    descriptions: dict[Path, Any] = {}
    plans: dict[Path, Any] = {}
    for root in folders:
        planned = dict(_planned(root.resolve()))
        stored = {path.parent.resolve(): read_record(path) for path in filter(_is_ours, sorted(root.rglob(CONFIG)))}
        if not planned | stored:
            raise UserError(f"there are no runs in {root}")
        descriptions |= planned | stored
        plans |= planned
    digested = [run for run in descriptions.values() if run["data"].get("content")]
    return [
        Run(
            folder,
            _with_digests(description, digested),
            read_record(folder / RESULT),
            plans.get(folder, {}).get("varied", ()),
            plans.get(folder, {}).get("search") or {},
        )
        for folder, description in descriptions.items()
    ]


@cache
def _usual_settings(method: str) -> list[dict[str, Any]]:
    """Those that each of the method's named recipes gives it."""
    names = [name for name in recipe_names() if name.startswith(METHODS[method].recipes or "")]
    configs = [load_config(name, {"method": method}) for name in names]
    return [acting_settings({"config": config.model_dump(), "idle": config.idle()}) for config in configs]


def _unusual(own: Mapping[str, Any]) -> set[str]:
    """The method's own settings in which it departs from every named recipe."""
    if own["method"] not in METHODS:
        return set()
    keys = own.keys() - {*Config.model_fields, "rates.classifier", "processes"}
    return {key for key in keys if all(usual.get(key) != own[key] for usual in _usual_settings(own["method"]))}


def by_data(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Under each data set's name, which has part of its digests if another has that name too."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.data].append(run)
    names = [data_name(group[0].config["data"]) for group in groups.values()]
    return {
        name + f" ({fingerprint[:4]}{content[:4]})" * (names.count(name) > 1): group
        for name, ((fingerprint, content), group) in zip(names, groups.items(), strict=True)
    }


def spelt(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "+".join(value)
    return json.dumps(value, ensure_ascii=False).strip('"')


def labels(variants: Mapping[str, Sequence[Run]]) -> dict[str, str]:
    """The method, and each setting that differs between variants, that one named, or that changes the method."""
    settings = {}
    for variant, (run, *_) in variants.items():
        own = acting_settings(run.base) | {"processes": run.base.get("processes", 1)}
        for key in ("weights", "init_from"):
            own[key] = own[key] and f"{Path(own[key]).name}@{run.base.get('weights_content') or own[key]}"
        settings[variant] = {key: value for key, value in own.items() if key not in ("target", "seed")}
    found, uses = {}, Counter[str]()
    for variant, own in settings.items():
        runs = variants[variant]
        shown = {key for key in own if any(other.get(key, own[key]) != own[key] for other in settings.values())}
        shown |= {"sources", *_unusual(own), *(key for run in runs for key in run.varied)}
        named = {key: spelt(value) for key, value in own.items() if key in shown and value is not None}
        named = {key: text for key, text in named.items() if text} | runs[0].search.get("ranges", {})
        words = [f"{key}={text}" for key, text in named.items() if key not in ("method", "backbone")]
        label = " ".join([own["method"], *filter(None, [named.get("backbone")]), *words])
        uses[label] += 1  # two searches may differ only in what they start from
        found[variant] = label + f" ({uses[label]})" * (uses[label] > 1)
    return found
