"""A configuration, resolved against its data and hardware."""

import hashlib
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from freqdg.data import Catalog
from freqdg.data.names import find_name, split_named
from freqdg.data.splits import Partition, divide
from freqdg.errors import UserError
from freqdg.models import ModelSpec
from freqdg.ops import dispatch
from freqdg.training.assembly import model_spec
from freqdg.training.config import FROM_PYTHON, PATHS, Config
from freqdg.training.device import fastest_precision
from freqdg.training.identity import differences, key_of
from freqdg.training.inference import model_path
from freqdg.training.methods.base import Task
from freqdg.training.run_folder import CONFIG, read_record
from freqdg.training.world import World

DEMO_TARGET = "photo"


def slug(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", text).strip("._") or "_"


def data_name(data: str | None) -> str:
    return "demo" if data is None else Path(data.removeprefix("python:")).name


@dataclass(frozen=True)
class Plan:
    config: Config  # with its target, precision and back end spelt out
    catalog: Catalog
    partition: Partition
    batch_size: int  # over all processes
    task: Task
    targets: tuple[str, ...]
    spec: ModelSpec
    description: dict[str, Any]  # what config.json holds

    @property
    def validated_at(self) -> set[int]:
        evaluations = self.config.evaluations
        return {math.ceil(self.task.steps * (i + 1) / evaluations) for i in range(evaluations)}

    @property
    def protocol(self) -> str:
        """For a folder's name."""
        return self.config.target or (f"from-{'+'.join(self.config.sources)}"[:100] if self.targets else "no-target")

    def default_folder(self) -> Path:
        """The same command finds it again, and another configuration gets another."""
        config = self.config
        start = slug(f"{data_name(config.data)}-{config.method}-{self.protocol}-seed{config.seed}")
        for path in sorted(Path("runs").glob(f"{start}-{'?' * 6}/{CONFIG}")):
            with suppress(UserError):  # another run's damage is not this one's
                if not differences(read_record(path) or self.description, self.description):
                    return path.parent
        return Path("runs", f"{start}-{hashlib.sha256(key_of(self.description).encode()).hexdigest()[:6]}")


@lru_cache(maxsize=4)
def _digest(path: Path, _size_and_time: tuple[int, int]) -> str:
    """A sweep asks once for each of its runs."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _file_digest(path: str | Path | None) -> str | None:
    """None without a file: a run that resumes no longer needs its starting weights."""
    if not path or not Path(path).is_file():
        return None
    status = Path(path).stat()
    return _digest(Path(path), (status.st_size, status.st_ctime_ns))


def _protocol(config: Config, catalog: Catalog) -> tuple[Catalog, list[int], list[int]]:
    """The catalog, in which the splits may have become the domains, and the sources and targets."""
    wanted = config.target or (DEMO_TARGET if config.data is None and not config.sources else None)
    if wanted is None and not config.sources:
        raise UserError(
            "name the domain to leave out with --target, or those to train on with --sources: "
            + ", ".join(catalog.domains)
        )
    named = [*config.sources, *filter(None, [wanted])]
    if len(catalog.domains) == 1 and all(map(split_named, named)) and len(set(catalog.split)) > 1:
        catalog, named = (
            catalog.with_splits_as_domains(),
            [str(split.name) for split in map(split_named, named) if split is not None],
        )
    found, everything = [find_name(name, catalog.domains, "domain") for name in named], set(range(len(catalog.domains)))
    targets = {found.pop()} if wanted else everything - set(found)
    sources = set(found) or everything - targets
    if both := sources & targets:
        raise UserError(f"{catalog.domains[both.pop()]} is both a source and the target")
    if not sources:
        raise UserError(
            f"the data has one domain, {catalog.domains[0]}; training needs a source and a target. To train with no "
            "target, name it with --sources"
        )
    return catalog, sorted(sources), sorted(targets)


def make_plan(config: Config, catalog: Catalog, world: World) -> Plan:
    catalog, sources, targets = _protocol(config, catalog)
    if len(catalog.classes) < 2:
        raise UserError(f"the data has one class, {catalog.classes[0]}; training needs at least two")
    partition, names = divide(catalog, sources, targets, config.seed).without_copies(catalog), catalog.domains
    paths = {key: p for key in PATHS if (p := getattr(config, key)) and not p.startswith(("hf:", FROM_PYTHON))}
    # Each protocol has one spelling, however it was asked for.
    leaves_one_out = len(targets) == 1 and len(sources) == len(names) - 1
    config = config.model_copy(
        update={
            "target": names[targets[0]] if len(targets) == 1 else None,
            "sources": [] if leaves_one_out else [names[i] for i in sources],
            "precision": fastest_precision(world.device) if config.precision == "auto" else config.precision,
            "backend": dispatch.requested() if config.backend == "auto" else config.backend,
            **{key: str(Path(path).expanduser().resolve()) for key, path in paths.items()},
        }
    )
    batch_size = config.batch_size or (config.domain_batch_size or 16) * len(partition.train)
    if batch_size % world.size or batch_size < 2 * world.size:
        raise UserError(
            f"the batch size is {batch_size}; it must give each of {world.size} process(es) an equal share of 2 or more"
        )
    images = sum(map(len, partition.train))
    steps = config.steps or math.ceil((config.epochs or 1) * images / batch_size)
    task = Task(catalog.classes, tuple(names[catalog.domain[pool[0]]] for pool in partition.train), steps)
    sizes = {"train": images, "validation": len(partition.validation), "target": len(partition.target)}
    digests = {"fingerprint": catalog.fingerprint(), "content": catalog.content()}
    description = {
        "config": config.model_dump(mode="json"),
        "idle": sorted(config.idle()),
        "data": {**digests, "domains": names, "sources": task.sources, "classes": catalog.classes, **sizes},
        "weights_content": _file_digest(model_path(config.init_from) if config.init_from else config.weights),
        "method_code": config._method._code,
        "steps": steps,
        "batch_size": batch_size,
        "processes": world.size,
    }
    spec = model_spec(config, len(catalog.classes))
    return Plan(config, catalog, partition, batch_size, task, tuple(names[i] for i in targets), spec, description)
