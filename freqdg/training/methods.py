"""The methods. Each makes its views of a batch, turns them into losses, and may act after the optimiser's step."""

import math
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freqdg.models.factory import normalisation
from freqdg.models.ffdi import FFDI, Decoder, PooledClassifier
from freqdg.ops import frequency_split
from freqdg.training.config import Config
from freqdg.transforms import AmplitudeMix, FrequencyNoise, StandardAugmentation

Losses = dict[str, Tensor]  # "loss" is the one to minimise


class Erm(nn.Module):
    """Plain training. Only `model` is kept for inference."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, model: Any, config: Config) -> None:
        super().__init__()
        self.model, self.config = model, config
        self.augment = StandardAugmentation(flip=config.flip, jitter=config.jitter)
        for name, values in zip(("mean", "deviation"), normalisation(config.backbone), strict=True):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.deviation)

    def views(self, images: Tensor, progress: float) -> tuple[Tensor, ...]:
        """What `forward` takes after the labels. It runs in float32, outside autocast and compilation."""
        return (self.normalise(self.augment(images)),)

    def forward(self, labels: Tensor, *views: Tensor) -> Losses:
        return {"loss": F.cross_entropy(self.model(views[0]), labels)}

    def after_step(self, step: int) -> None:
        """`step` counts from 0."""


def consistency_ramp(progress: float) -> float:
    """From exp(-5) to 1 over the first tenth of the run."""
    return math.exp(-5 * (1 - min(10 * progress, 1)) ** 2)


def softened_kl(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """KL(softmax(first / T) || softmax(second / T)), with no factor of T^2."""
    p, q = (F.log_softmax(logits.float() / temperature, 1) for logits in (first, second))
    return (p.exp() * (p - q)).sum(1).mean()


class MomentumTeacher(Erm):
    """FAMLP's and FACT's training: agree with a running average of the model that sees other amplitudes."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__(model, config)
        self.teacher = deepcopy(model).requires_grad_(False)
        self.mix = AmplitudeMix(config.mix_alpha)
        self.both_views = config.method == "fact" or config.both_views

    def views(self, images: Tensor, progress: float) -> tuple[Tensor, ...]:
        plain = self.augment(images)
        weight = images.new_full((), self.config.consistency_weight * consistency_ramp(progress))
        return self.normalise(plain), self.normalise(self.mix(plain)), weight

    def forward(self, labels: Tensor, *views: Tensor) -> Losses:
        plain, mixed, weight = views
        temperature = self.config.temperature
        if self.both_views:
            student = self.model(torch.cat([plain, mixed]))
            error = F.cross_entropy(student, labels.repeat(2))
            consistency = softened_kl(self.teacher(torch.cat([mixed, plain])), student, temperature)
        else:
            student = self.model(plain)
            error = F.cross_entropy(student, labels)
            consistency = softened_kl(student, self.teacher(mixed), temperature)
        return {"loss": error + weight * consistency, "cross_entropy": error, "consistency": consistency}

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        # Batch norm needs no average: in training the teacher normalises by the batch that it sees.
        momentum = min(1 - 1 / (step + 1), self.config.teacher_momentum)
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.model.parameters()), 1 - momentum)


class Disentangle(Erm):
    """FFDI's training: each band's feature must also classify alone, and redraw its band of the image."""

    def __init__(self, model: nn.Module, config: Config, num_classes: int) -> None:
        super().__init__(model, config)
        self.radius = config.radius * config.image_size / config.radius_at
        self.noise = FrequencyNoise(self.radius, p=1) if config.noise else None
        bands = dict.fromkeys(model.disentanglers, model.channels) if isinstance(model, FFDI) else {}
        self.auxiliary = nn.ModuleDict({band: PooledClassifier(n, num_classes) for band, n in bands.items()})
        self.decoders = nn.ModuleDict({band: Decoder(n) for band, n in bands.items()})

    def views(self, images: Tensor, progress: float) -> tuple[Tensor, ...]:
        images = self.augment(images)
        if self.noise is not None:
            half = torch.randperm(len(images), device=images.device)[: (len(images) + 1) // 2]
            images[half] = self.noise(images[half])
        images = self.normalise(images)
        return (images, *frequency_split(images, self.radius)) if self.decoders else (images,)

    def forward(self, labels: Tensor, *views: Tensor) -> Losses:
        if not self.decoders:
            return super().forward(labels, *views)
        features, targets = self.model.disentangle(views[0]), {"low": views[1], "high": views[2]}
        error, parts = F.cross_entropy(self.model.classifier(*features.values()), labels), {}
        for band, feature in features.items():
            drawn = self.decoders[band](feature)
            target = F.interpolate(targets[band], drawn.shape[2:], mode="bilinear", antialias=True)
            parts[f"auxiliary_{band}"] = F.cross_entropy(self.auxiliary[band](feature), labels)
            parts[f"reconstruction_{band}"] = F.mse_loss(drawn.float(), target)
        return {"loss": error + self.config.auxiliary_weight * sum(parts.values()), "cross_entropy": error, **parts}


def build_method(model: nn.Module, config: Config, num_classes: int) -> Erm:
    if config.method == "ffdi":
        return Disentangle(model, config, num_classes)
    if config.method == "fact" or (config.method == "famlp" and config.teacher):
        return MomentumTeacher(model, config)
    return Erm(model, config)
