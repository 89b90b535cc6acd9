"""Small backbones for 32 x 32 digits. They always start from scratch."""

from timm.models import MlpMixer
from torch import Tensor, nn

from freqdg.models.registry import register


class DigitsCnn(nn.Module):
    """The usual Digits-DG network."""

    num_features = 64

    def __init__(self, num_classes: int, image_size: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for channels in (3, 64, 64, 64):
            convolution = nn.Conv2d(channels, 64, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
            layers += [convolution, nn.MaxPool2d(2), nn.ReLU()]  # they commute, and this order is cheaper
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(64 * (image_size // 16) ** 2, num_classes) if num_classes else nn.Identity()

    def forward_features(self, images: Tensor) -> Tensor:
        return self.features(images)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return features.flatten(1) if pre_logits else self.head(features.flatten(1))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.features(images))

    def get_classifier(self) -> nn.Module:
        return self.head


def _cnn(pretrained: bool, num_classes: int, img_size: int) -> DigitsCnn:
    return DigitsCnn(num_classes, img_size)


def _mixer(pretrained: bool, num_classes: int, img_size: int) -> MlpMixer:
    return MlpMixer(num_classes=num_classes, img_size=img_size, patch_size=4, num_blocks=4, embed_dim=128)


_CONFIG = {"input_size": (3, 32, 32), "mean": (0.5,) * 3, "std": (0.5,) * 3, "num_classes": 10, "crop_pct": 1.0}
register(__name__, "digits_cnn", _cnn, _CONFIG | {"pool_size": (2, 2)})
register(__name__, "famlp_digits", _mixer, _CONFIG | {"fixed_input_size": True})
