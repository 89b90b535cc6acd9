"""FFDI: each band's feature must also classify alone, and redraw its band of the image."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freqdg.data.store import Batch
from freqdg.models.ffdi import FFDI, Decoder, PooledClassifier
from freqdg.ops import frequency_split
from freqdg.training.config import Amount, Config, Count
from freqdg.training.methods.base import Losses, Method, Picture, Task
from freqdg.transforms import FrequencyNoise

_OF_THE_BANDS = ("auxiliary_weight", "reconstruction_weight", "relative_reconstruction")
_LEAST_POWER = 1e-6  # of a band: a blank batch has none


class Ffdi(Method):
    recipes, drawn = "ffdi", ("decoders",)

    class Settings(Config):
        parts: ClassVar = {"auxiliary": "auxiliary", "disentangler": "model.disentanglers", "decoder": "decoders"}

        high: bool = True
        low: bool = True
        noise: bool = True
        auxiliary_weight: Amount = 1.0
        reconstruction_weight: Amount = 1.0
        relative_reconstruction: bool = False
        radius: Amount = 25.0
        radius_at: Count = 224

        def architecture(self) -> dict[str, Any]:
            return {"bands": tuple(band for band in ("high", "low") if getattr(self, band))}

        def idle(self) -> set[str]:
            if self.high or self.low:
                return super().idle()
            idle = super().idle() | {*_OF_THE_BANDS, *(f"rates.{group}" for group in self.parts)}
            return idle if self.noise else idle | {"radius", "radius_at"}

    def __init__(self, model: Any, config: Any, task: Task) -> None:
        super().__init__(model, config, task)
        self.radius = config.radius * config.image_size / config.radius_at
        self.noise = FrequencyNoise(self.radius, p=1) if config.noise else None
        bands = dict.fromkeys(model.disentanglers, model.channels) if isinstance(model, FFDI) else {}
        self.auxiliary = nn.ModuleDict({band: PooledClassifier(n, len(task.classes)) for band, n in bands.items()})
        self.decoders = nn.ModuleDict({band: Decoder(n) for band, n in bands.items()})

    def views(self, batch: Batch, progress: float) -> tuple[Tensor, ...]:
        images = self.augment(batch.images)
        if self.noise is not None:
            half = torch.randperm(len(images), device=images.device)[: (len(images) + 1) // 2]
            images[half] = self.noise(images[half])
        images = self.normalise(images)
        return (images, *frequency_split(images, self.radius)) if self.decoders else (images,)

    def _drawing_error(self, band: str, feature: Tensor, images: Tensor) -> Tensor:
        """A relative error puts the faint high band level with the low one. A flat drawing then scores about 1."""
        drawn = self.decoders[band](feature).float()
        target = F.interpolate(images, drawn.shape[2:], mode="bilinear", antialias=True)
        error = F.mse_loss(drawn, target)
        return error / target.square().mean().clamp(min=_LEAST_POWER) if self.config.relative_reconstruction else error

    def forward(self, batch: Batch, *views: Tensor) -> Losses:
        if not self.decoders:
            return super().forward(batch, *views)
        features, targets = self.model.disentangle(views[0]), {"low": views[1], "high": views[2]}
        error, parts = F.cross_entropy(self.model.classifier(*features.values()), batch.labels), {}
        extra: Any = 0
        for band, feature in features.items():
            parts[f"auxiliary_{band}"] = alone = F.cross_entropy(self.auxiliary[band](feature), batch.labels)
            parts[f"reconstruction_{band}"] = redrawn = self._drawing_error(band, feature, targets[band])
            extra = extra + alone + self.config.reconstruction_weight * redrawn
        return {"loss": error + self.config.auxiliary_weight * extra, "cross_entropy": error, **parts}

    def augmentations(self, standard: Tensor) -> dict[str, Tensor]:
        return {} if self.noise is None else {"+ frequency noise": self.noise(standard)}

    def pictures(self, images: Tensor) -> Iterator[Picture]:
        """Each band beside what its decoder draws, in the images' own colours. The high band is centred on grey."""
        yield from super().pictures(images)
        if not self.decoders:
            return
        inputs, rows = self.normalise(images), {"image": images}
        bands = dict(zip(("low", "high"), frequency_split(inputs, self.radius), strict=True))
        for band, feature in self.model.disentangle(inputs).items():
            centre = self.mean if band == "low" else 0.5
            rows[f"{band}-pass"] = bands[band] * self.deviation + centre
            rows[f"{band}, redrawn"] = self.decoders[band](feature) * self.deviation + centre
        yield "reconstructions", "The two bands, and what the decoders draw", rows
