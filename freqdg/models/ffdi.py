"""FFDI's network: an extractor, two disentanglers and a bilinear classifier. Its training-only heads are apart."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from freqdg.nn import BilinearClassifier

# A unit-norm feature barely learns at the published rate. This changes the effective rate, not the model.
FEATURE_SCALE = 16.0


class PooledClassifier(nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.mean((2, 3)))


class Decoder(nn.Sequential):
    """Paints 16 x 16 pixels from each position's neighbourhood: half the image's size for a ResNet."""

    def __init__(self, channels: int, hidden: int = 128) -> None:
        super().__init__(
            nn.Conv2d(channels, hidden, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(hidden, 3 * 16 * 16, 3, padding=1),
            nn.PixelShuffle(16),
        )


class FFDI(nn.Module):
    """`extractor` has timm's `forward_features` and `num_features`. With one band, the classifier pools by average."""

    def __init__(self, extractor: Any, num_classes: int, bands: Sequence[str] = ("high", "low")) -> None:
        super().__init__()
        self.extractor = extractor
        self.channels = channels = extractor.num_features
        self.disentanglers = nn.ModuleDict(
            {
                band: nn.Sequential(
                    nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.ReLU(True)
                )
                for band in bands
            }
        )
        self.classifier = (
            BilinearClassifier(channels, channels, num_classes, scale=FEATURE_SCALE)
            if len(bands) == 2
            else PooledClassifier(channels, num_classes)
        )

    def disentangle(self, images: Tensor) -> dict[str, Tensor]:
        features = self.extractor.forward_features(images)
        if getattr(self.extractor, "output_fmt", None) == "NHWC":
            features = features.permute(0, 3, 1, 2)
        return {band: layer(features) for band, layer in self.disentanglers.items()}

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(*self.disentangle(images).values())

    def get_classifier(self) -> nn.Module:
        return self.classifier
