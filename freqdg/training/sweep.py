"""Many runs, shared among worker processes."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from threading import Event

import tomli_w
import torch

from freqdg.errors import UserError, explanation
from freqdg.training import run_folder as files
from freqdg.training.config import MODEL_GROUPS
from freqdg.training.jobs import Job
from freqdg.training.plan import Plan
from freqdg.training.worker import RECIPE, Worker

SWEEP = "sweep.json"


def make_workers(device: str | None, jobs: int) -> list[Worker]:
    """`jobs` for each device. They share out the processor's threads."""
    if not 1 <= jobs <= 1024:
        raise UserError(f"--jobs is {jobs}; it must be from 1 to 1,024")
    gpus = torch.cuda.device_count()
    devices = ([f"cuda:{index}" for index in range(gpus)] if device in (None, "cuda") and gpus > 1 else [device]) * jobs
    threads = max(torch.get_num_threads() // len(devices), 1)
    return [Worker(name, threads, len(devices) > 1, len(devices)) for name in devices]


def _recipe(plan: Plan) -> str:
    """Without the rates of other methods' parts, which its worker would not know."""
    config = plan.config
    rates = {group: rate for group, rate in config.rates.items() if group in (*MODEL_GROUPS, *config.parts)}
    return tomli_w.dumps({"extends": False} | config.model_dump(mode="json", exclude_none=True) | {"rates": rates})


def run_sweep(jobs: Sequence[Job], root: Path, workers: Sequence[Worker]) -> list[str]:
    """Runs what is not finished, and returns the names of the jobs that failed."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("a sweep starts its own processes; run it without torchrun")
    for job in jobs:
        files.check_same_run(root / job.name, job.plan.description)
    root.mkdir(parents=True, exist_ok=True)
    planned = (files.read_record(root / SWEEP) or {}).get("runs", {})
    runs = {job.name: job.plan.description | {"varied": job.varied, "search": job.search} for job in jobs}
    files.write_record(root / SWEEP, {"runs": planned | runs})
    waiting = [job for job in jobs if not (root / job.name / files.RESULT).exists()]
    print(f"{len(jobs) - len(waiting)} of {len(jobs)} runs are finished already", flush=True)
    free: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        free.put(worker)
    stopping = Event()

    def attempt(number: int, job: Job) -> bool:
        worker, folder = free.get(), root / job.name
        try:
            if stopping.is_set():
                return False
            print(f"[{number}/{len(waiting)}] {job.name}", flush=True)
            folder.mkdir(parents=True, exist_ok=True)
            files.write_atomically(folder / RECIPE, _recipe(job.plan).encode())
            return worker.train(folder)
        except (OSError, UserError) as error:
            print(f"{job.name} could not start: {explanation(error)}", file=sys.stderr)
            return False
        finally:
            free.put(worker)

    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
        pool = stack.enter_context(ThreadPoolExecutor(len(workers)))
        try:
            outcomes = list(pool.map(attempt, range(1, len(waiting) + 1), waiting))
        finally:
            stopping.set()
    return [job.name for job, succeeded in zip(waiting, outcomes, strict=True) if not succeeded]
