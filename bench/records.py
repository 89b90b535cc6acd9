"""One record for each kind of hardware. A row names the run that measured it, which has the limits and versions."""

import json
import re
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read(path: Path) -> Record:
    return json.loads(path.read_bytes())


def merge(folder: Path, new: Record) -> None:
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
