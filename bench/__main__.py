"""Measures freqdg beside its fastest alternatives, saves one record per hardware, and rewrites docs/performance.md.

Every row is saved as soon as it is measured, and leaves the record's other rows as they are.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from bench import RESULTS, ROOT, records, targets
from bench.cases import op_cases, step_cases
from bench.fresh import fresh_jobs
from freqdg.benchmark.measure import machine_limits
from freqdg.benchmark.ops import Row, measure_case
from freqdg.benchmark.transforms import TRANSFORMS, measure_transform
from freqdg.ops.native import engine
from freqdg.training.device import device_name

STAGES = ("ops", "transforms", "fresh", "steps", "docs")
# Every contender keeps its pages. Page faults would make the ones that allocate most look several times slower.
# One arena, because only the first can give its pages back before memory is gauged.
_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def _hardware(device: torch.device) -> str:
    return device_name(device) + f", {engine.current().isa}, {torch.get_num_threads()} threads" * (device.type == "cpu")


def _commit() -> str:
    """`-dirty` if code has changed. An earlier stage's record and page do not count."""
    command = "git describe --always && (git diff --quiet HEAD -- . :!bench/results :!docs || echo -dirty)"
    result = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return os.environ.get("FREQDG_COMMIT") or "".join(result.stdout.split()) or "unknown"


def _jobs(stage: str, device: torch.device, args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Row]]]:
    if stage == "ops":
        for case in (case for rows, cases in op_cases(device).items() if args.rows in ("all", rows) for case in cases):
            yield f"{case.label} {case.dtype}", partial(measure_case, case, device, True)
    elif stage == "transforms":
        for name in TRANSFORMS:
            yield name, partial(measure_transform, name, device)
    elif stage == "fresh":
        for name, job in fresh_jobs(args.seed, args.each):
            yield name, partial(job, device)
    elif stage == "steps":
        from freqdg.benchmark.steps import measure_step  # the only stage that needs timm

        for label, step in step_cases(device).items():
            yield label, partial(measure_step, label, *step, device)


def _measure(args: argparse.Namespace) -> None:
    device, started = torch.device(args.device), datetime.now(UTC).isoformat(timespec="seconds")
    versions = {name: version(name) for name in ("torch", "triton", "ducc0") if find_spec(name)}
    run = {"commit": _commit(), "versions": versions, "limits": machine_limits(device), "seed": args.seed}
    about = {"hardware": _hardware(device), "runs": {started: run}}
    jobs = [(stage, *job) for stage in args.stages for job in _jobs(stage, device, args)]
    for number, (stage, name, job) in enumerate(jobs):
        if number <= args.failed or not re.search(args.only, name):
            continue
        try:
            row: Row = job() | {"run": started}
        except Exception:
            # The other rows are still worth having. A fault can leave CUDA unusable, so they get a new process.
            print(f"{name} failed:", traceback.format_exc(), sep="\n", flush=True)
            os.execv(sys.executable, [*sys.orig_argv, "--seed", str(args.seed), "--failed", str(number)])
        records.merge(args.results, about | {stage: {name: row}})
        times = ", ".join(f"{who} {ms[1]:.3g}" for who, ms in row["both"]["ms"].items())
        print(f"{row['case']}: {times} ms", *row.get("excluded", {}).items(), flush=True)
    print("", *targets.report(records.merge(args.results, about), device.type), sep="\n")
    if args.failed >= 0:
        sys.exit("Some rows failed; their errors are above")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--only", default="", metavar="REGEX", help="only the rows whose name matches")
    parser.add_argument("--rows", choices=["all", "headline", "others"], default="all", help="of the ops stage")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="of the fresh shapes (default: new)")
    parser.add_argument("--each", type=int, default=8, metavar="N", help="fresh shapes of each kind")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="DIR", help="where the record goes")
    parser.add_argument("--merge", type=Path, nargs="+", metavar="FILE", help="measure nothing; add these records")
    parser.add_argument("--failed", type=int, default=-1, help=argparse.SUPPRESS)  # go on after this row
    args = parser.parse_args()
    if any(os.environ.get(name) != value for name, value in _ALLOCATOR.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | _ALLOCATOR)

    for path in args.merge or ():
        records.merge(args.results, records.read(path))
    if not args.merge and set(args.stages) != {"docs"}:
        _measure(args)
    if "docs" in args.stages:
        from bench.document import write_page

        write_page()


main()
