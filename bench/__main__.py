"""Measures freqdg beside its fastest alternatives, saves one record per hardware, and rewrites docs/performance.md.

Every row is saved as soon as it is measured.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from bench import RESULTS, ROOT
from bench.cases import op_cases, scaling_cases
from bench.measure import machine_limits
from bench.ops import measure_case
from bench.transforms import TRANSFORMS, measure_transform
from freqdg.ops.native import engine

STAGES = ("ops", "transforms", "scaling", "steps", "docs")
# Every contender keeps its pages. Page faults would make the ones that allocate most look several times slower.
# One arena, because only the first can give its pages back before memory is gauged.
_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = f"{info.get('model name', os.uname().machine)} (family {info.get('cpu family', 'unknown')})"
    return f"{name}, {engine.current().isa}, {torch.get_num_threads()} threads"


def _commit() -> str:
    result = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    return result.stdout.strip() or os.environ.get("FREQDG_COMMIT", "unknown")


def _jobs(stage: str, device: torch.device) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    if stage == "ops":
        for case in op_cases(device):
            yield f"{case.label} {case.dtype}", partial(measure_case, case, device, True)
    elif stage == "transforms":
        for name in TRANSFORMS:
            yield name, partial(measure_transform, name, device)
    elif stage == "scaling":
        for series, cases in scaling_cases().items():
            for case in cases:
                yield f"{series} / {case.label}", partial(measure_case, case, device, False)
    elif stage == "steps":
        from bench.steps import measure_step, step_cases  # the only stage that needs timm

        for label in step_cases(device):
            yield label, partial(measure_step, label, device)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--only", default="", metavar="REGEX", help="only the rows whose name matches")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="DIR", help="where the record goes")
    args = parser.parse_args()
    if any(os.environ.get(name) != value for name, value in _ALLOCATOR.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | _ALLOCATOR)

    device, commit = torch.device(args.device), _commit()
    if set(args.stages) != {"docs"}:
        hardware = _hardware(device)
        path = args.results / f"{re.sub(r'[^a-z0-9]+', '-', hardware.lower())}.json"
        record: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"hardware": hardware}
        record["versions"] = {name: version(name) for name in ("torch", "triton", "ducc0") if find_spec(name)}
        record["limits"] = machine_limits(device)
        args.results.mkdir(parents=True, exist_ok=True)
        for stage in args.stages:
            for name, job in _jobs(stage, device):
                if re.search(args.only, name):
                    row: dict[str, Any] = job() | {"commit": commit}
                    record.setdefault(stage, {})[name] = row
                    path.write_text(json.dumps(record, indent=1) + "\n")
                    times = ", ".join(f"{who} {ms[1]:.3g}" for who, ms in row.get("both", row)["ms"].items())
                    print(f"{name}: {times} ms", *row.get("excluded", {}).items(), flush=True)
    if "docs" in args.stages:
        from bench.document import write_page

        write_page()


main()
