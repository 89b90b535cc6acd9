"""GroupDRO (Sagawa, Koh, Hashimoto and Liang, ICLR 2020): the sources with the highest loss count the most."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from freqdg.data.store import Batch
from freqdg.training.config import Amount, Config
from freqdg.training.methods.base import Losses, Method, Task


class GroupDro(Method):
    class Settings(Config):
        group_rate: Amount = 0.01

    log_weights: Tensor

    def __init__(self, model: Any, config: Any, task: Task) -> None:
        super().__init__(model, config, task)
        self.register_buffer("log_weights", torch.zeros(len(task.sources)))

    def forward(self, batch: Batch, *views: Tensor) -> Losses:
        each = F.cross_entropy(self.model(views[0]), batch.labels, reduction="none")
        members = F.one_hot(batch.domains, len(self.log_weights)).float()  # [images, sources]
        # A source that is absent from the batch has a loss of 0, and keeps its weight.
        losses = (each[:, None] * members).sum(0) / self.mean_over_processes(members.sum(0)).clamp_min(1e-6)
        self.log_weights += self.config.group_rate * self.mean_over_processes(losses)
        return {"loss": (self.log_weights.softmax(0) * losses).sum(), "cross_entropy": each.mean()}
