"""Many runs, each in a process of its own: one at a time, or one per GPU."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from threading import Event

import torch

from freqdg.errors import UserError
from freqdg.training import run_folder as files
from freqdg.training.plan import Plan

SWEEP = "sweep.json"


@dataclass(frozen=True)
class Job:
    name: str  # its folder, relative to the sweep's
    plan: Plan


def device_slots(device: str | None) -> list[str | None]:
    """One entry per job that can run at once: the `--device` that it gets."""
    if device in (None, "cuda") and torch.cuda.device_count() > 1:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [device]


def _recipe(plan: Plan) -> str:
    """The resolved configuration as TOML. JSON spells its strings, numbers and lists the same way."""
    settings = plan.config.model_dump(exclude_none=True)
    settings |= {f"rates.{group}": rate for group, rate in settings.pop("rates").items()}
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return "\n".join(["extends = false", *lines, ""])


def _launch(job: Job, folder: Path, device: str | None, quiet: bool) -> int:
    recipe = folder / "recipe.toml"
    folder.mkdir(parents=True, exist_ok=True)
    files.write_atomically(recipe, _recipe(job.plan).encode())
    command = [sys.executable, "-P", "-m", "freqdg", "train", "--recipe", str(recipe), "--out", str(folder)]
    command += ["--device", device] if device else []
    if not quiet:
        return subprocess.call(command)
    with (folder / "log.txt").open("ab") as log:
        return subprocess.call(command, stdout=log, stderr=log)


def run_sweep(jobs: Sequence[Job], root: Path, slots: Sequence[str | None]) -> list[str]:
    """Runs what is not finished, and returns the names of the jobs that failed."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("a sweep starts its own processes; run it without torchrun")
    for job in jobs:
        files.check_same_run(root / job.name, job.plan.description)
    root.mkdir(parents=True, exist_ok=True)
    planned = (files.read_record(root / SWEEP) or {}).get("runs", {})
    files.write_record(root / SWEEP, {"runs": planned | {job.name: job.plan.description for job in jobs}})
    waiting = [job for job in jobs if not (root / job.name / files.RESULT).exists()]
    print(f"{len(jobs) - len(waiting)} of {len(jobs)} runs are finished already", flush=True)
    free: SimpleQueue[str | None] = SimpleQueue()
    for slot in slots:
        free.put(slot)
    stopping = Event()

    def attempt(number: int, job: Job) -> bool:
        device = free.get()
        try:
            if stopping.is_set():
                return False
            print(f"[{number}/{len(waiting)}] {job.name}", flush=True)
            status = _launch(job, root / job.name, device, quiet=len(slots) > 1)
        except (OSError, UserError) as error:
            print(f"{job.name} could not start: {error}", file=sys.stderr)
            return False
        finally:
            free.put(device)
        return status == 0

    with ThreadPoolExecutor(len(slots)) as pool:
        try:
            outcomes = list(pool.map(attempt, range(1, len(waiting) + 1), waiting))
        finally:
            stopping.set()
    return [job.name for job, succeeded in zip(waiting, outcomes, strict=True) if not succeeded]
