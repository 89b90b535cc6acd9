"""Small backbones for 32 x 32 digits, trained from scratch."""

from timm.models import MlpMixer
from torch import Tensor, nn


class DigitsCnn(nn.Module):
    """The usual Digits-DG network, with the parts of timm's interface that the methods use."""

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

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images).flatten(1))

    def get_classifier(self) -> nn.Module:
        return self.head


def digits_mixer(num_classes: int, image_size: int) -> MlpMixer:
    return MlpMixer(num_classes=num_classes, img_size=image_size, patch_size=4, num_blocks=4, embed_dim=128)
