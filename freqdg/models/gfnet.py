"""GFNet (Rao, Zhao, Zhu, Lu and Zhou, NeurIPS 2021), with FAMLP's low-rank enhancement beside each filter."""

import math

import torch
from timm.layers import Mlp, PatchEmbed, resample_abs_pos_embed
from torch import Tensor, nn

from freqdg.nn import LowRankEnhancement, SpectralFilter
from freqdg.nn.resample import resample_grid


class Block(nn.Module):
    def __init__(self, side: int, channels: int) -> None:
        super().__init__()
        self.side = side
        self.norm1, self.norm2 = nn.LayerNorm(channels, eps=1e-6), nn.LayerNorm(channels, eps=1e-6)
        self.filter = SpectralFilter((side, side), channels)
        self.enhancement: LowRankEnhancement | None = None
        self.mlp = Mlp(channels, 4 * channels)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm1(x)
        if self.enhancement is None:
            mixed = self.filter(tokens.unflatten(1, (self.side, self.side))).flatten(1, 2)
        else:
            mixed = self.enhancement.beside(self.filter.weight, tokens)
        return x + self.mlp(self.norm2(mixed))


class GFNet(nn.Module):
    def __init__(self, num_classes: int, image_size: int, channels: int, depth: int = 19) -> None:
        super().__init__()
        self.side, self.channels = image_size // 16, channels
        self.patch_embed = PatchEmbed(image_size, 16, embed_dim=channels)
        self.pos_embed = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, self.side**2, channels), std=0.02))
        self.blocks = nn.Sequential(*(Block(self.side, channels) for _ in range(depth)))
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.head = nn.Linear(channels, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.patch_embed(images) + self.pos_embed)).mean(1))

    def get_classifier(self) -> nn.Module:
        return self.head

    def add_enhancement(self, width: int, rank: int) -> None:
        for block in self.blocks:
            block.enhancement = LowRankEnhancement(self.channels, width, rank, spectral=False)

    def adapted(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint in GFNet's own format or in this one, resampled to this image size."""
        state = {name.replace("complex_weight", "weight"): value for name, value in state.items()}
        if "pos_embed" not in state:
            return state
        old, new = (math.isqrt(state["pos_embed"].shape[1]),) * 2, (self.side, self.side)
        state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], list(new), list(old), num_prefix_tokens=0)
        return state | {name: resample_grid(value, 0, old, new) for name, value in state.items() if ".filter." in name}
