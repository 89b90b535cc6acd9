"""A process that trains one run after another, and so imports PyTorch and decodes the images only once."""

import gc
import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from freqdg.data import Catalog
from freqdg.data.store import ImageStore
from freqdg.errors import explanation, printable
from freqdg.training import loop
from freqdg.training.device import choose_device
from freqdg.training.plan import Plan, make_plan
from freqdg.training.result import summary
from freqdg.training.settings import load_config
from freqdg.training.world import World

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


def _die_with_parent() -> None:
    """However that ends. A run can be killed at any moment."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(pipe: Connection, device: str | None, threads: int, quiet: bool, workers: int) -> None:
    """Answers each folder once its run is finished. Any failure ends the process, so none outlives its run."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ["LOCAL_WORLD_SIZE"] = str(workers)  # they share the memory
    torch.set_num_threads(threads)
    catalog: Catalog | None = None  # a sweep has one data set
    stores = _LastStore()
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            folder = pipe.recv()
            try:
                if quiet:
                    _send_output_to(folder / LOG)
                config, world = load_config(str(folder / RECIPE), {}), World(choose_device(device))
                catalog = catalog or config.open_data()
                result = loop.train(make_plan(config, catalog, world), folder, world, stores)
                print(summary(result), flush=True)
                pipe.send(True)
            except Exception as error:
                sys.exit(f"{printable(str(folder))}: {explanation(error)}")
            if config.compile:
                torch.compiler.reset()
            gc.collect()


class Worker:
    """Starts its process when first needed, and again after a failure. `quiet` sends output to each run's folder."""

    def __init__(self, device: str | None, threads: int, quiet: bool, workers: int = 1) -> None:
        self.device, self.threads, self.quiet, self.workers = device, threads, quiet, workers
        self.running: tuple[Any, Connection] | None = None

    def train(self, folder: Path) -> bool:
        """Trains the recipe in `folder`, and returns whether it finished."""
        if self.running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self.device, self.threads, self.quiet, self.workers))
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
