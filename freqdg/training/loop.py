"""The one training loop: leave a domain out, select on source validation, then score the target once."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from freqdg.data.memory import spare_bytes
from freqdg.data.splits import training_batches
from freqdg.data.store import ImageStore
from freqdg.errors import UserError, blamed_on, printable
from freqdg.models import build_model
from freqdg.ops import choice, dispatch
from freqdg.training import run_folder as files
from freqdg.training.hardware import World, autocast, environment
from freqdg.training.inference import classify, preprocess_for, save_model
from freqdg.training.methods import Losses, build_method
from freqdg.training.metrics import MetricsLog
from freqdg.training.plan import Plan
from freqdg.training.stepper import Stepper

_SECONDS_BETWEEN_CHECKPOINTS = 120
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


class _Run:
    """Every process trains and evaluates its share. Only the leader touches the folder."""

    def __init__(self, plan: Plan, folder: Path, world: World, stores: Stores) -> None:
        self.plan, self.folder, self.world, config = plan, folder, world, plan.config
        _check_batch_fits(plan, world)
        classes = len(plan.catalog.classes)
        self.spec = config.model_spec(classes)
        resuming = world.from_leader((folder / files.STATE).exists())
        torch.manual_seed(config.seed)
        weights = Path(config.weights) if config.weights and not resuming else None
        model = build_model(self.spec, config.pretrained and not resuming, weights)
        self.stepper = Stepper(build_method(model, config, classes), config, plan.steps, world)
        self.store = stores(plan, world)
        if not config.skip_unreadable:
            self.store.require_readable("Repair or remove them, or leave them out with --set skip_unreadable=true:")
        for note in (*plan.partition.notes, *(f"Left out {problem}" for problem in self.store.unreadable.values())):
            self.say(note)
        self.partition = plan.partition.without(list(self.store.unreadable))
        evaluations = config.evaluations
        self.validated_at = {math.ceil(plan.steps * (i + 1) / evaluations) for i in range(evaluations)}
        self.step, self.saved_step, self.best = 0, 0, -1.0
        self.backends: dict[str, set[str]] = defaultdict(set)
        stored = files.read_tensors(folder / files.STATE, prefixes=())[1] if resuming and world.leads else {}
        self.choices: dict[str, str] = world.from_leader(stored.get("choices", {}))  # `auto`'s, on a GPU
        self.unread: list[Losses] = []
        self.log: MetricsLog | None = None
        self.began = self.saved_at = time.monotonic()

    def say(self, message: str) -> None:
        if self.world.leads:
            tqdm.write(printable(message))

    def batches(self) -> Any:
        config, pools = self.plan.config, self.partition.train
        pools = pools if config.domain_batch_size else [np.concatenate(pools)]
        drawn = islice(
            training_batches(pools, self.plan.batch_size, config.seed, self.step), self.plan.steps - self.step
        )
        return self.store.batches(np.split(batch, self.world.size)[self.world.rank] for batch in drawn)

    def resume(self) -> int:
        """Returns the length of the metrics that the checkpoint covers."""
        record = None
        if self.world.leads and (self.folder / files.STATE).exists():
            tensors, record = files.read_tensors(self.folder / files.STATE)
            with blamed_on(f"{self.folder / files.STATE} is damaged"):
                self.stepper.restore(tensors, record["scaler"])
            if record["step"] >= min(self.validated_at) and not (self.folder / files.MODEL).exists():
                raise UserError(
                    f"{self.folder} has lost its {files.MODEL}, the best weights so far. Restore it, or delete "
                    f"{files.STATE} to train from the start"
                )
        if self.world.leads and (self.folder / files.MODEL).exists():  # it may be newer than the state
            self.best = files.read_tensors(self.folder / files.MODEL)[1]["validation_accuracy"]
        if (record := self.world.from_leader(record)) is None:
            return 0
        self.world.copy_from_leader(list(self.stepper.tensors().values()))
        self.stepper.scaler.load_state_dict(record["scaler"])
        self.step = self.saved_step = record["step"]
        self.began -= record["seconds"]
        self.backends.update({op: set(names) for op, names in record["backends"].items()})
        self.say(f"Resuming after step {self.step}")
        return record["metrics_bytes"]

    def diverged(self, what: str) -> UserError:
        kept = f"The checkpoint of step {self.saved_step} is kept in {self.folder}. " if self.saved_step else ""
        where = ", with another --out" if (self.folder / files.MODEL).exists() or self.saved_step else ""
        return UserError(f"{what}. {kept}Try a lower learning_rate, or precision=float32{where}")

    def read_losses(self) -> float:
        """Logs the steps since the last read, and returns the latest loss."""
        names, first = list(self.unread[0]), self.step - len(self.unread)
        table = self.world.total(torch.stack([torch.stack(list(losses.values())) for losses in self.unread]))
        self.unread = []
        for step, row in enumerate((table / self.world.size).tolist(), first):
            values = dict(zip(names, row, strict=True))
            if not math.isfinite(values["loss"]):
                raise self.diverged(f"the loss is {values['loss']} at step {step + 1}")
            if self.log:
                self.log.add(
                    step + 1, **values, learning_rate=self.plan.config.learning_rate * self.stepper.rate_factor(step)
                )
        return values["loss"]

    def confusion(self, indices: np.ndarray, precision: str) -> np.ndarray:
        """[true class, predicted class]"""
        model, catalog, world = self.stepper.method.model, self.plan.catalog, self.world
        world.copy_from_leader(list(model.buffers()))
        share = np.array_split(indices, world.size)[world.rank]
        with autocast(world.device, precision):
            predicted = classify(model.eval(), preprocess_for(self.spec), self.store, share)
        model.train()
        counts = np.zeros((len(catalog.classes),) * 2, np.int64)
        np.add.at(counts, (catalog.label[share], predicted), 1)
        return world.total(torch.from_numpy(counts).to(world.device)).cpu().numpy()

    def require_finite(self) -> None:
        if not torch.stack([x.isfinite().all() for x in self.stepper.tensors().values()]).all():
            raise self.diverged(f"the weights are not finite after step {self.step}")

    def validate(self) -> float:
        self.require_finite()
        accuracy = _accuracy(self.confusion(self.partition.validation, self.plan.config.precision))
        if self.log:
            self.log.add(self.step, validation_accuracy=accuracy)
            if accuracy >= self.best:  # a tie goes to the longer-trained weights
                self.best = accuracy
                model, classes = self.stepper.method.model, self.plan.catalog.classes
                save_model(
                    self.folder / files.MODEL, model, self.spec, classes, step=self.step, validation_accuracy=accuracy
                )
        return accuracy

    def checkpoint(self) -> None:
        if self.log:
            self.require_finite()
            record = {
                "step": self.step,
                "seconds": time.monotonic() - self.began,
                "metrics_bytes": self.log.commit(),
                "scaler": self.stepper.scaler.state_dict(),
                "backends": {op: sorted(names) for op, names in self.backends.items()},
                "choices": self.choices,
            }
            files.write_tensors(self.folder / files.STATE, self.stepper.tensors(), record)
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def train(self) -> None:
        steps, validated_at = self.plan.steps, self.validated_at
        per_read, shown = _GPU_STEPS_PER_READ if self.world.device.type == "cuda" else 1, {}
        with tqdm(
            desc="training", total=steps, initial=self.step, unit="step", disable=not self.world.leads, mininterval=1
        ) as bar:
            for images, labels in self.batches():
                self.unread.append(self.stepper.step(self.step, images, labels))
                self.step += 1
                if self.step in validated_at or self.step % per_read == 0:
                    shown["loss"] = f"{self.read_losses():.3f}"
                    if self.step in validated_at:
                        shown["validation"] = f"{self.validate():.1f}%"
                    if self.step in validated_at or time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
                        self.checkpoint()
                    bar.set_postfix(shown, refresh=False)
                bar.update()

    def finish(self) -> dict[str, Any]:
        model, selection = self.stepper.method.model, None
        if self.world.leads:
            tensors, selection = files.read_tensors(self.folder / files.MODEL)
            model.load_state_dict(tensors)
        self.world.copy_from_leader(list(model.state_dict().values()))
        selection = self.world.from_leader(selection)
        confusion = self.confusion(self.partition.target, "float32")  # as `freqdg eval` scores it
        result = {
            "target": self.plan.config.target,
            "target_accuracy": _accuracy(confusion),
            "target_images": len(self.partition.target),
            "validation_accuracy": selection["validation_accuracy"],
            "selected_step": selection["step"],
            "backends": {op: "+".join(sorted(names)) for op, names in sorted(self.backends.items())},
            "seconds": round(time.monotonic() - self.began, 1),
            "left_out": list(self.store.unreadable.values()),
            "environment": environment(self.world),
            "target_confusion": confusion.tolist(),
        }
        if self.world.leads:
            files.write_record(self.folder / files.RESULT, result)
        return result


def _accuracy(confusion: np.ndarray) -> float:
    return float(100 * confusion.trace() / confusion.sum())


def summary(result: dict[str, Any]) -> str:
    kernels = ", ".join(f"{op} {name}" for op, name in result["backends"].items())
    return printable(
        f"Selected step {result['selected_step']}: {result['validation_accuracy']:.1f}% on source validation, "
        f"{result['target_accuracy']:.1f}% on {result['target']} ({result['target_images']:,} images)"
    ) + (kernels and f"\nKernels: {kernels}")


def train(plan: Plan, folder: Path, world: World, stores: Stores = open_store) -> dict[str, Any]:
    """Starts, resumes or just reads the run in `folder`, and returns its result."""

    def finished() -> dict[str, Any] | None:
        if world.leads:
            files.check_same_run(folder, plan.description)
        result = files.read_record(folder / files.RESULT) if world.leads else None
        if result and (folder / files.MODEL).exists():
            files.read_tensors(folder / files.MODEL)  # for its checksums
        return world.from_leader(result)

    if result := finished():
        return result
    with dispatch.backend(plan.config.backend), ExitStack() as stack:
        # What can fail on bad settings comes before the folder, so that the corrected command is not "another run".
        run = _Run(plan, folder, world, stores)
        stack.enter_context(choice.remembered(run.choices))
        with closing(run.batches()) as batches:
            images, labels = next(batches)
        config = plan.config
        with blamed_on(f"{config.method} on {config.backbone} fails at an image size of {config.image_size}"):
            run.stepper.rehearse(images, labels)
        if world.leads:
            stack.enter_context(files.claimed(folder, plan.description))
        if result := finished():  # by a process that this one waited for
            return result
        run.began = time.monotonic()
        metrics_bytes = run.resume()
        if world.leads:
            run.log = stack.enter_context(closing(MetricsLog(folder, metrics_bytes, run.step)))
        stack.enter_context(dispatch.observe(lambda op, name, _: run.backends[op.removesuffix("_backward")].add(name)))
        run.train()
        return run.finish()
