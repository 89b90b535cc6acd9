"""FACT (Xu et al., CVPR 2021): agree with a running average of the model that sees other amplitudes."""

import math
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import field_validator
from torch import Tensor

from freqdg.data.store import Batch
from freqdg.training.config import Amount, Config, Fraction, Positive
from freqdg.training.methods.base import Losses, Method, Task
from freqdg.transforms import AmplitudeMix


def consistency_ramp(progress: float) -> float:
    """From exp(-5) to 1 over the first tenth of the run."""
    return math.exp(-5 * (1 - min(10 * progress, 1)) ** 2)


def softened_kl(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """KL(softmax(first / T) || softmax(second / T)), with no factor of T^2."""
    p, q = (F.log_softmax(logits.float() / temperature, 1) for logits in (first, second))
    return (p.exp() * (p - q)).sum(1).mean()


class TeacherSettings(Config):
    teacher: bool = True
    teacher_momentum: Fraction = 0.9995
    consistency_weight: Amount = 2.0
    temperature: Positive = 10.0
    mix_alpha: Fraction = 1.0


class _Settings(TeacherSettings):
    @field_validator("teacher")
    @classmethod
    def _is_needed(cls, teacher: bool) -> bool:
        if not teacher:
            raise ValueError("that would leave nothing of fact; use method erm, or famlp for its other parts")
        return teacher

    def idle(self) -> set[str]:
        return super().idle() | {"teacher"}


class Fact(Method):
    Settings: type[Config] = _Settings  # type: ignore[misc]

    def __init__(self, model: Any, config: Any, task: Task) -> None:
        super().__init__(model, config, task)
        self.teacher: Any = deepcopy(model).requires_grad_(False) if config.teacher else None
        self.mix = AmplitudeMix(config.mix_alpha)

    def views(self, batch: Batch, progress: float) -> tuple[Tensor, ...]:
        if self.teacher is None:
            return super().views(batch, progress)
        plain = self.augment(batch.images)
        weight = plain.new_full((), self.config.consistency_weight * consistency_ramp(progress))
        return self.normalise(plain), self.normalise(self.mix(plain)), weight

    def terms(self, labels: Tensor, plain: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        """The cross-entropy and the consistency. Both networks see both views."""
        student = self.model(torch.cat([plain, mixed]))
        error = F.cross_entropy(student, labels.repeat(2))
        return error, softened_kl(self.teacher(torch.cat([mixed, plain])), student, self.config.temperature)

    def forward(self, batch: Batch, *views: Tensor) -> Losses:
        if self.teacher is None:
            return super().forward(batch, *views)
        plain, mixed, weight = views
        error, consistency = self.terms(batch.labels, plain, mixed)
        return {"loss": error + weight * consistency, "cross_entropy": error, "consistency": consistency}

    def after_step(self, step: int) -> None:
        if self.teacher is not None:
            # Batch norm needs no average: the teacher normalises as the student does, by its batch or as frozen.
            momentum = min(1 - 1 / (step + 1), self.config.teacher_momentum)
            torch._foreach_lerp_(list(self.teacher.parameters()), list(self.model.parameters()), 1 - momentum)

    def augmentations(self, standard: Tensor) -> dict[str, Tensor]:
        return {} if self.teacher is None else {"+ amplitude mix": self.mix(standard, standard.roll(1, 0))}
