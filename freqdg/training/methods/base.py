"""What a method is. On its own, this class is plain training: `erm`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from freqdg.data.store import Batch
from freqdg.models.factory import normalisation
from freqdg.training.config import Config
from freqdg.training.methods.code import code_digest
from freqdg.transforms import StandardAugmentation

Losses = dict[str, Tensor]  # "loss" is the one to minimise; all are logged
Picture = tuple[str, str, dict[str, Tensor]]  # a file's name, a title, and rows of images in [0, 1]


@dataclass(frozen=True)
class Task:
    """A batch's labels count through `classes`, and its domains through `sources`."""

    classes: tuple[str, ...]
    sources: tuple[str, ...]
    steps: int


class Method(nn.Module):
    """A way to train `model`. Its parameters and buffers are checkpointed; only `model` is kept for inference."""

    Settings: ClassVar[type[Config]] = Config
    recipes: ClassVar[str | None] = None  # whose recipes it starts from; without one, the backbone decides
    drawn: ClassVar[tuple[str, ...]] = ()  # the submodules, besides the model, whose weights `pictures` needs
    _code: ClassVar[str | None] = None

    mean: Tensor
    deviation: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._code = code_digest(cls)

    def __init__(self, model: Any, config: Any, task: Task) -> None:
        super().__init__()
        self.model, self.config, self.task = model, config, task
        self.augment = StandardAugmentation(flip=config.flip, jitter=config.jitter)
        for name, values in zip(("mean", "deviation"), normalisation(config.backbone), strict=True):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    @staticmethod
    def extend(model: Any, config: Any) -> nn.Module:
        """Changes the model itself, before training and again whenever its weights are loaded."""
        return model

    def views(self, batch: Batch, progress: float) -> tuple[Tensor, ...]:
        """What `forward` takes after the batch. It runs in float32, outside autocast and compilation."""
        return (self.normalise(self.augment(batch.images)),)

    def forward(self, batch: Batch, *views: Tensor) -> Losses:
        return {"loss": F.cross_entropy(self.model(views[0]), batch.labels)}

    def after_step(self, step: int) -> None:
        """Runs after the optimiser, without gradients. `step` counts from 0."""

    def augmentations(self, standard: Tensor) -> dict[str, Tensor]:
        """For `pictures`: what the method makes of images that have had the standard augmentation."""
        return {}

    def pictures(self, images: Tensor) -> Iterator[Picture]:
        """For `freqdg analyze`, which calls it in evaluation mode."""
        standard = self.augment(images)
        yield "augmentations", "Augmentations", {"image": images, "standard": standard} | self.augmentations(standard)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.deviation)

    @staticmethod
    def mean_over_processes(values: Tensor) -> Tensor:
        """For statistics of the whole batch, of which each process has a share. It passes no gradient."""
        values = values.detach().clone()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(values)
            values /= dist.get_world_size()
        return values
