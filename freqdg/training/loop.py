"""The one training loop: train on the sources, select on their validation images, then score the targets."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from freqdg.data.memory import spare_bytes
from freqdg.data.splits import Partition, training_batches
from freqdg.data.store import Batch, ImageStore
from freqdg.errors import UserError, blamed_on
from freqdg.ops import choice, dispatch
from freqdg.training import run_folder as files
from freqdg.training import seen
from freqdg.training.assembly import build_method
from freqdg.training.checkpoints import Checkpoints
from freqdg.training.inference import preprocess_for
from freqdg.training.memory import freed_memory_kept
from freqdg.training.methods import METHODS
from freqdg.training.methods.base import Losses
from freqdg.training.metrics import VALIDATION, MetricsLog
from freqdg.training.plan import Plan
from freqdg.training.progress import Display, Tally, say
from freqdg.training.result import make_result
from freqdg.training.scoring import Scorer, accuracy
from freqdg.training.stepper import Stepper
from freqdg.training.world import World

_GPU_STEPS_PER_READ = 20  # reading a loss waits for the GPU
_LEAST_COPIES_OF_A_BATCH = 16  # that augmentation and the smallest backbone hold at once


def open_store(plan: Plan, world: World) -> ImageStore:
    return ImageStore(plan.catalog, plan.partition.all(), plan.config.image_size, world.device, not world.leads)


Stores = Callable[[Plan, World], ImageStore]


def _check_batch_fits(plan: Plan, world: World) -> None:
    """A GPU refuses what it cannot hold, but a host swaps or kills the process."""
    size, batch = plan.config.image_size, plan.batch_size // world.size
    needed = _LEAST_COPIES_OF_A_BATCH * batch * 3 * size * size * 4
    if world.device.type == "cpu" and needed > (spare := spare_bytes()):
        raise UserError(
            f"a batch size of {batch:,} at an image size of {size} needs over {needed / 2**30:,.1f} GiB of memory, and "
            f"{spare / 2**30:,.1f} are free"
        )


def _readable(plan: Plan, store: ImageStore, world: World) -> Partition:
    if not plan.config.skip_unreadable:
        store.require_readable("Repair or remove them, or leave them out with --set skip_unreadable=true:")
    for note in (*plan.partition.notes, *(f"Left out {problem}" for problem in store.unreadable.values())):
        say(world, note)
    partition = plan.partition.without(list(store.unreadable))
    if lost := np.setdiff1d(*(plan.catalog.domain[part.target] for part in (plan.partition, partition))).tolist():
        raise UserError(f"no image of the target {plan.catalog.domains[lost[0]]} is readable")
    return partition


def _batches(
    plan: Plan, partition: Partition, store: ImageStore, world: World, first: int
) -> Generator[Batch, None, None]:
    """This process's share of each, with the domains numbered among the sources."""
    config, sources = plan.config, plan.task.sources
    pools = partition.train if config.domain_batch_size else [np.concatenate(partition.train)]
    drawn = islice(training_batches(pools, plan.batch_size, config.seed, first), plan.task.steps - first)
    number = torch.tensor([name in sources for name in plan.catalog.domains], device=world.device).cumsum(0) - 1
    for batch in store.batches(np.split(indices, world.size)[world.rank] for indices in drawn):
        yield batch._replace(domains=number[batch.domains])


@dataclass
class _Loop:
    """Every process trains and scores its share. Only the leader has a `log`."""

    plan: Plan
    partition: Partition
    stepper: Stepper
    scorer: Scorer
    checkpoints: Checkpoints
    tally: Tally
    log: MetricsLog | None
    choices: dict[str, str]  # `auto`'s, on a GPU
    unread: list[Losses] = field(default_factory=list)

    def read_losses(self) -> float:
        """Logs the steps since the last read, and returns the latest loss."""
        world, unread, self.unread = self.stepper.world, self.unread, []
        if (names := [list(losses) for losses in unread]) != world.from_leader(names):
            raise UserError(f"{self.plan.config.method}'s forward must return the same keys in every process")
        totals = world.total(torch.stack([loss for losses in unread for loss in losses.values()]))
        numbers = iter((totals / world.size).tolist())
        for step, losses in enumerate(unread, self.tally.step - len(unread)):
            values = {name: next(numbers) for name in losses}
            if not math.isfinite(values["loss"]):
                raise self.checkpoints.diverged(f"the loss is {values['loss']} at step {step + 1}")
            if self.log:
                rate = self.plan.config.learning_rate * self.stepper.rate_factor(step)
                self.log.add(step + 1, values | {"learning_rate": rate})
        return values["loss"]

    def validate(self) -> float:
        self.checkpoints.require_finite(self.tally.step)
        tables = self.scorer.confusions(self.stepper.model, self.partition.validation, self.plan.config.precision)
        self.stepper.train_mode()
        pooled, each = accuracy(np.sum(list(tables.values()), 0)), {name: accuracy(t) for name, t in tables.items()}
        if self.log:
            self.log.add(self.tally.step, {VALIDATION: pooled} | {f"{VALIDATION}/{n}": a for n, a in each.items()})
        self.checkpoints.offer(self.tally.step, pooled, each)
        return pooled

    def checkpoint(self) -> None:
        if self.log:
            self.checkpoints.require_finite(self.tally.step)
        length = self.log.commit() if self.log else 0
        self.checkpoints.save(self.tally.record() | {"metrics_bytes": length, "choices": self.choices})

    def train(self, display: Display) -> None:
        tally, world, validated_at = self.tally, self.stepper.world, self.plan.validated_at
        per_read = _GPU_STEPS_PER_READ if world.device.type == "cuda" else 1
        began, warm = time.monotonic(), False
        for batch in _batches(self.plan, self.partition, self.scorer.store, world, tally.step):
            self.unread.append(self.stepper.step(tally.step, batch))
            tally.step += 1
            if tally.step in validated_at or tally.step % per_read == 0:
                count, loss = len(self.unread), self.read_losses()
                if warm or tally.step == self.plan.task.steps:  # the first steps also compile and allocate
                    tally.time(count, time.monotonic() - began)
                validation = self.validate() if tally.step in validated_at else None
                tally.weigh()
                if validation is not None or self.checkpoints.is_due():
                    self.checkpoint()
                display.update(loss, validation)
                began, warm = time.monotonic(), True

    def finish(self) -> dict[str, Any]:
        def on_targets() -> dict[str, np.ndarray]:  # as `freqdg eval` scores them
            return self.scorer.confusions(self.stepper.model, self.partition.target, "float32")

        last, selection = on_targets(), self.checkpoints.load_selected()
        selected = last if selection["step"] == self.tally.step else on_targets()
        left_out = list(self.scorer.store.unreadable.values())
        self.checkpoints.finish(
            result := make_result(selected, last, selection, self.tally, left_out, self.stepper.world)
        )
        return result


def _finished(plan: Plan, folder: Path, world: World) -> dict[str, Any] | None:
    if world.leads:
        files.check_same_run(folder, plan.description)
    result = files.read_record(folder / files.RESULT) if world.leads else None
    if result and (folder / files.MODEL).exists():
        files.read_tensors(folder / files.MODEL)  # for its checksums
    return world.from_leader(result)


def train(plan: Plan, folder: Path, world: World, stores: Stores = open_store) -> dict[str, Any]:
    """Starts, resumes or just reads the run in `folder`, and returns its result."""
    if result := _finished(plan, folder, world):
        return result
    config, state = plan.config, folder / files.STATE
    with dispatch.backend(config.backend), freed_memory_kept(), ExitStack() as stack:
        # What can fail on bad settings comes before the folder, so that the corrected command is not "another run".
        _check_batch_fits(plan, world)
        stored = world.from_leader(files.read_tensors(state, prefixes=())[1] if world.leads and state.exists() else {})
        torch.manual_seed(config.seed)
        stepper = Stepper(build_method(config, plan.task, with_weights=not stored), world)
        store = stores(plan, world)
        partition = _readable(plan, store, world)
        stack.enter_context(choice.remembered(choices := stored.get("choices", {})))
        with closing(_batches(plan, partition, store, world, 0)) as batches, ExitStack() as blame:
            batch, size = next(batches), f"an image size of {config.image_size}"
            if config.method in METHODS:  # the author of another needs the traceback
                blame.enter_context(blamed_on(f"{config.method} on {config.backbone} fails at {size}"))
            stepper.rehearse(batch)
        if world.leads:
            stack.enter_context(files.claimed(folder, plan.description))
        if result := _finished(plan, folder, world):  # by a process that this one waited for
            return result

        checkpoints, log = Checkpoints(folder, plan, stepper), None
        if record := checkpoints.resume():
            say(world, f"Resuming after step {record['step']}")
        tally = Tally(record, plan.batch_size, world)
        if world.leads:
            if note := seen.store_marks(folder, store, partition, config.init_from):
                say(world, note)
            log = stack.enter_context(closing(MetricsLog(folder, record["metrics_bytes"] if record else 0, tally.step)))
        stack.enter_context(dispatch.observe(tally.observe))
        scorer = Scorer(store, preprocess_for(plan.spec), world)
        loop = _Loop(plan, partition, stepper, scorer, checkpoints, tally, log, choices)
        with closing(Display(tally, plan.task.steps, world)) as display:
            loop.train(display)
        return loop.finish()
