"""What a run in progress stores: the best model so far, and the state to resume from. Only the leader writes."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from freqdg.errors import UserError, blamed_on
from freqdg.training import run_folder as files
from freqdg.training.inference import save_model
from freqdg.training.plan import Plan
from freqdg.training.stepper import Stepper

_SECONDS_BETWEEN_CHECKPOINTS = 120


class Checkpoints:
    def __init__(self, folder: Path, plan: Plan, stepper: Stepper) -> None:
        self.folder, self.plan, self.stepper, self.world = folder, plan, stepper, stepper.world
        self.best, self.saved_step, self.saved_at = -1.0, 0, time.monotonic()

    def resume(self) -> dict[str, Any]:
        """Restores the stepper, and returns the checkpoint's record. Without a checkpoint that is empty."""
        state, model = self.folder / files.STATE, self.folder / files.MODEL
        stored = files.read_tensors(state) if self.world.leads and state.exists() else None
        if self.world.leads and model.exists():  # it may be newer than the state
            self.best = files.read_tensors(model)[1]["validation_accuracy"]
        elif stored and stored[1]["step"] >= min(self.plan.validated_at):
            raise UserError(
                f"{self.folder} has lost its {files.MODEL}, the best weights so far. Restore it, or delete "
                f"{files.STATE} to train from the start"
            )
        if (stored := self.world.from_leader(stored)) is None:
            return {}
        tensors, record = stored
        with blamed_on(f"{state} is damaged"):
            self.stepper.restore(record["step"], tensors, record["scaler"])
        self.saved_step = record["step"]
        return record

    def diverged(self, what: str) -> UserError:
        kept = f"The checkpoint of step {self.saved_step} is kept in {self.folder}. " if self.saved_step else ""
        where = ", with another --out" if (self.folder / files.MODEL).exists() or self.saved_step else ""
        return UserError(f"{what}. {kept}Try a lower learning_rate, or precision=float32{where}")

    def require_finite(self, step: int) -> None:
        if not torch.stack([x.isfinite().all().to(self.world.device) for x in self.stepper.tensors().values()]).all():
            raise self.diverged(f"the weights are not finite after step {step}")

    def _drawn(self, *others: str) -> dict[str, Tensor]:
        prefixes = tuple(f"{name}." for name in self.stepper.method.drawn)
        state = self.stepper.method.state_dict(prefix="method.")
        found = {name: x for name, x in state.items() if name.removeprefix("method.").startswith(prefixes)}
        return found and found | {name: x for name, x in state.items() if name.startswith(others)}

    def offer(self, step: int, accuracy: float, by_source: dict[str, float]) -> None:
        """Keeps the model if it is the best so far. A tie goes to the longer-trained weights."""
        if not self.world.leads or accuracy < self.best:
            return
        self.best, plan = accuracy, self.plan
        if drawn := self._drawn():
            files.write_tensors(self.folder / files.PARTS, drawn, {"step": step})
        selection = {"step": step, "validation_accuracy": accuracy, "sources": by_source}
        save_model(
            self.folder / files.MODEL, self.stepper.model, plan.spec, plan.task.classes, plan.config, **selection
        )

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def save(self, record: dict[str, Any]) -> None:
        if self.world.leads:
            record = record | {"scaler": self.stepper.scaler.state_dict()}
            files.write_tensors(self.folder / files.STATE, self.stepper.tensors(), record)
        self.saved_step, self.saved_at = record["step"], time.monotonic()

    def load_selected(self) -> dict[str, Any]:
        """Puts the selected weights into the stepper's model, and returns their record."""
        if self.world.leads and not (self.folder / files.PARTS).exists() and (last := self._drawn("method.model.")):
            # The selected model was stored without its parts, so the figures need the last model beside the last parts.
            files.write_tensors(self.folder / files.PARTS, last, {"step": self.saved_step})
        tensors, record = self.world.from_leader(self.world.leads and files.read_tensors(self.folder / files.MODEL))
        self.stepper.model.load_state_dict(tensors)
        return record

    def finish(self, result: dict[str, Any]) -> None:
        if self.world.leads:
            files.write_record(self.folder / files.RESULT, result)
            (self.folder / files.STATE).unlink()
