"""A configuration, resolved against its data and hardware."""

import hashlib
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freqdg.data import Catalog
from freqdg.data.names import find_name, split_named
from freqdg.data.splits import Partition, leave_one_out
from freqdg.errors import UserError
from freqdg.ops import dispatch
from freqdg.training.config import Config
from freqdg.training.hardware import World, fastest_precision
from freqdg.training.identity import differences, key_of
from freqdg.training.run_folder import CONFIG, read_record

DEMO_TARGET = "photo"


def slug(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", text).strip("._") or "_"


def data_name(data: str | None) -> str:
    return "demo" if data is None else Path(data).name


@dataclass(frozen=True)
class Plan:
    config: Config  # with its target, precision and back end spelt out
    catalog: Catalog
    partition: Partition
    batch_size: int  # over all processes
    steps: int
    description: dict[str, Any]  # what config.json holds

    def default_folder(self) -> Path:
        """The same command finds it again, and another configuration gets another."""
        config = self.config
        start = slug(f"{data_name(config.data)}-{config.method}-{config.target}-seed{config.seed}")
        for path in sorted(Path("runs").glob(f"{start}-{'?' * 6}/{CONFIG}")):
            with suppress(UserError):  # another run's damage is not this one's
                if not differences(read_record(path) or self.description, self.description):
                    return path.parent
        return Path("runs", f"{start}-{hashlib.sha256(key_of(self.description).encode()).hexdigest()[:6]}")


def _file_digest(path: str | None) -> str | None:
    """None without a file: a run that resumes no longer needs its starting weights."""
    if not path or not Path(path).is_file():
        return None
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def make_plan(config: Config, catalog: Catalog, world: World) -> Plan:
    wanted = config.target or (DEMO_TARGET if config.data is None else None)
    if wanted is None:
        raise UserError(f"name the domain to leave out with --target: {', '.join(catalog.domains)}")
    if len(catalog.domains) == 1 and (split := split_named(wanted)) and len(set(catalog.split)) > 1:
        catalog, wanted = catalog.with_splits_as_domains(), str(split.name)
    target = find_name(wanted, catalog.domains, "domain")
    if len(catalog.classes) < 2:
        raise UserError(f"the data has one class, {catalog.classes[0]}; training needs at least two")
    partition = leave_one_out(catalog, target, config.seed).without_copies(catalog)
    paths = {key: getattr(config, key) for key in ("data", "weights")}
    config = config.model_copy(
        update={
            "target": catalog.domains[target],
            "precision": fastest_precision(world.device) if config.precision == "auto" else config.precision,
            "backend": dispatch.requested() if config.backend == "auto" else config.backend,
            **{key: str(Path(p).expanduser().resolve()) for key, p in paths.items() if p and not p.startswith("hf:")},
        }
    )
    batch_size = config.batch_size or (config.domain_batch_size or 16) * len(partition.train)
    if batch_size % world.size or batch_size < 2 * world.size:
        raise UserError(
            f"the batch size is {batch_size}; it must give each of {world.size} process(es) an equal share of 2 or more"
        )
    images = sum(map(len, partition.train))
    steps = config.steps or math.ceil((config.epochs or 1) * images / batch_size)
    sizes = {"train": images, "validation": len(partition.validation), "target": len(partition.target)}
    digests = {"fingerprint": catalog.fingerprint(), "content": catalog.content()}
    data = {**digests, "domains": catalog.domains, "classes": catalog.classes, **sizes}
    description = {
        "config": config.model_dump(),
        "data": data,
        "weights_content": _file_digest(config.weights),
        "steps": steps,
        "batch_size": batch_size,
        "processes": world.size,
    }
    return Plan(config, catalog, partition, batch_size, steps, description)
