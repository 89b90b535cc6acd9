"""One record for each kind of hardware. A row names the run that measured it, which has the limits and versions."""

import json
import re
from pathlib import Path
from typing import Any

from freqdg.benchmark.peers import KERNELS, OURS

Record = dict[str, Any]
Times = dict[str, list[float]]  # each contender's 10th, 50th and 90th percentiles


def fastest_peer(times: Times) -> str:
    return min(sorted(times.keys() - {OURS, *KERNELS}), key=lambda name: times[name][1])


def speed_up(times: Times, peer: str | None = None) -> float:
    """Over the fastest peer, unless one is named."""
    return times[peer or fastest_peer(times)][1] / times[OURS][1]


def read(path: Path) -> Record:
    return json.loads(path.read_bytes())


def merge(folder: Path, new: Record) -> Record:
    """Adds `new`'s rows to its hardware's record, in place of those with the same names."""
    path = folder / f"{re.sub(r'[^a-z0-9]+', '-', new['hardware'].lower())}.json"
    record: Record = read(path) if path.exists() else {"hardware": new["hardware"]}
    for part, entries in new.items():
        if part != "hardware":
            record[part] = record.get(part, {}) | entries
    used = {row["run"] for stage in record.keys() - {"hardware", "runs"} for row in record[stage].values()}
    record["runs"] = {name: run for name, run in record["runs"].items() if name in used}
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # so that a kill cannot leave half a record
    partial.write_text(json.dumps(record, indent=1) + "\n")
    partial.replace(path)
    return record
