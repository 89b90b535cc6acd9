"""A process that trains one run after another, and so imports PyTorch and decodes the images only once."""

import gc
import multiprocessing
import os
import sys
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from freqdg.data import open_dataset
from freqdg.data.store import ImageStore
from freqdg.errors import UserError
from freqdg.ops import BackendError
from freqdg.training import loop
from freqdg.training.config import load_config
from freqdg.training.hardware import World, choose_device, keep_freed_memory
from freqdg.training.plan import Plan, make_plan

RECIPE, LOG = "recipe.toml", "log.txt"


class _LastStore:
    """Hands out the same store for as long as runs need the same images at the same size."""

    def __init__(self) -> None:
        self.key: Any = None
        self.store: ImageStore | None = None

    def __call__(self, plan: Plan, world: World) -> ImageStore:
        key = plan.config.data, plan.config.image_size, np.unique(plan.partition.all()).tobytes()
        if self.store is None or key != self.key:
            self.store = None  # two at once might not fit
            self.key, self.store = key, loop.open_store(plan, world)
        return self.store


def _send_output_to(path: Path) -> None:
    with path.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())


def _serve(pipe: Connection, device: str | None, threads: int, quiet: bool) -> None:
    """Answers each folder once its run is finished. Any failure ends the process, so none outlives its run."""
    torch.set_num_threads(threads)
    keep_freed_memory()
    catalogs, stores = cache(open_dataset), _LastStore()
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            folder = pipe.recv()
            try:
                if quiet:
                    _send_output_to(folder / LOG)
                config, world = load_config(str(folder / RECIPE), {}), World(choose_device(device))
                result = loop.train(make_plan(config, catalogs(config.data), world), folder, world, stores)
                print(loop.summary(result), flush=True)
                pipe.send(True)
            except (UserError, BackendError, OSError) as error:
                sys.exit(f"{folder}: {error}")
            if config.compile:
                torch.compiler.reset()
            gc.collect()


class Worker:
    """Starts its process when first needed, and again after a failure. `quiet` sends output to each run's folder."""

    def __init__(self, device: str | None, threads: int, quiet: bool) -> None:
        self.device, self.threads, self.quiet = device, threads, quiet
        self.running: tuple[Any, Connection] | None = None

    def train(self, folder: Path) -> bool:
        """Trains the recipe in `folder`, and returns whether it finished."""
        if self.running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self.device, self.threads, self.quiet))
            process.start()
            theirs.close()
            self.running = process, ours
        try:
            self.running[1].send(folder)
            return self.running[1].recv()
        except (EOFError, ConnectionError):
            self.close()
            return False

    def close(self) -> None:
        if self.running is not None:
            (process, pipe), self.running = self.running, None
            pipe.close()
            process.join()
