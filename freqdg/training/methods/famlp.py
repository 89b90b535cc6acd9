"""FAMLP: an adaptive Fourier filter before each block, trained with FACT's teacher."""

from typing import Annotated, Any, Self

import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from freqdg.models.noise import add_amplitude_noise
from freqdg.models.registry import belongs_to
from freqdg.training.config import Amount, Config, Count
from freqdg.training.methods.base import Task
from freqdg.training.methods.fact import Fact, TeacherSettings, softened_kl

_OF_THE_TEACHER = {*TeacherSettings.model_fields, "both_views"} - {*Config.model_fields, "teacher"}


class Famlp(Fact):
    recipes = "famlp"

    class Settings(TeacherSettings):
        lff: bool = True
        lre: bool = True
        lre_width: Annotated[int, Field(gt=0, le=4096)] = 32
        lre_rank: Count = 8
        both_views: bool = False
        filter_noise: Amount = 0.0

        @model_validator(mode="after")
        def _keeps_its_mixing(self) -> Self:
            if not self.lff and belongs_to(self.backbone, "gfnet"):
                raise ValueError(f"lff=false cannot act on {self.backbone}: its filter is all that mixes its tokens")
            return self

        def architecture(self) -> dict[str, Any]:
            return self.model_dump(include={"lff", "lre", "lre_width", "lre_rank"})

        def idle(self) -> set[str]:
            idle = super().idle() | (set() if self.teacher else _OF_THE_TEACHER)
            return idle if self.lre else idle | {"lre_width", "lre_rank"}

    def __init__(self, model: Any, config: Any, task: Task) -> None:
        super().__init__(model, config, task)
        if config.filter_noise:  # after the teacher is copied, which gets none
            add_amplitude_noise(model, config.filter_noise)

    def terms(self, labels: Tensor, plain: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        if self.config.both_views:
            return super().terms(labels, plain, mixed)
        student = self.model(plain)
        return F.cross_entropy(student, labels), softened_kl(student, self.teacher(mixed), self.config.temperature)
