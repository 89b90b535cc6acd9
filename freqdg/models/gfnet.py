"""GFNet (Rao, Zhao, Zhu, Lu and Zhou, NeurIPS 2021), with FAMLP's low-rank enhancement beside each filter.

Parameters have the names that the public checkpoints use, but for the masks, which `adapted` renames.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from timm.layers import Mlp, PatchEmbed, resample_abs_pos_embed
from torch import Tensor, nn

from freqdg.errors import UserError
from freqdg.models.registry import register
from freqdg.nn import LowRankEnhancement, SpectralFilter
from freqdg.nn.resample import resample_grid


class Block(nn.Module):
    """With a `scale`, the branch has a gain for each channel that starts there."""

    def __init__(self, side: int, channels: int, scale: float | None = None) -> None:
        super().__init__()
        self.side, self.channels = side, channels
        self.norm1, self.norm2 = nn.LayerNorm(channels, eps=1e-6), nn.LayerNorm(channels, eps=1e-6)
        self.filter = SpectralFilter((side, side), channels)
        self.enhancement: LowRankEnhancement | None = None
        self.mlp = Mlp(channels, 4 * channels)
        self.gamma = None if scale is None else nn.Parameter(torch.full((channels,), scale))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm1(x)
        if self.enhancement is None:
            mixed = self.filter(tokens.unflatten(1, (self.side, self.side))).flatten(1, 2)
        else:
            mixed = self.enhancement.beside(self.filter.weight, tokens)
        branch = self.mlp(self.norm2(mixed))
        return x + branch if self.gamma is None else torch.addcmul(x, branch, self.gamma)


class _Halve(nn.Module):
    """From one stage's tokens to the next's."""

    def __init__(self, side: int, channels: int, wider: int) -> None:
        super().__init__()
        self.side, self.proj = side, nn.Conv2d(channels, wider, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x.mT.unflatten(2, (self.side, self.side))).flatten(2).mT


def _positions(side: int, channels: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(1, side**2, channels), std=0.02))


class GlobalFilterNet(nn.Module):
    """What the two kinds share. `side` is the first grid's."""

    side: int

    def add_head(self, channels: int, num_classes: int) -> None:
        self.num_features = channels
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.head = nn.Linear(channels, num_classes) if num_classes else nn.Identity()

    def forward_features(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        return tokens.mean(1) if pre_logits else self.head(tokens.mean(1))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def get_classifier(self) -> nn.Module:
        return self.head

    def named_blocks(self) -> dict[str, Block]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Block)}

    def no_weight_decay(self) -> set[str]:
        return {"pos_embed", *(f"{name}.filter.weight" for name in self.named_blocks())}

    def add_enhancement(self, width: int, rank: int) -> None:
        for block in self.named_blocks().values():
            block.enhancement = LowRankEnhancement(block.channels, width, rank, spectral=False)

    def adapted(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint in GFNet's own format or in this one, resampled to this image size."""
        state = {name.replace("complex_weight", "weight"): value for name, value in state.items()}
        if "pos_embed" in state:
            sides = [self.side] * 2, [math.isqrt(state["pos_embed"].shape[1])] * 2
            state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], *sides, num_prefix_tokens=0)
        for name, block in self.named_blocks().items():
            if (mask := state.get(key := f"{name}.filter.weight")) is not None:
                state[key] = resample_grid(mask, 0, (len(mask),) * 2, (block.side,) * 2)
        return state


class GFNet(GlobalFilterNet):
    def __init__(self, num_classes: int, image_size: int, channels: int, depth: int = 19) -> None:
        super().__init__()
        self.side = image_size // 16
        self.patch_embed = PatchEmbed(image_size, 16, embed_dim=channels)
        self.pos_embed = _positions(self.side, channels)
        self.blocks = nn.Sequential(*(Block(self.side, channels) for _ in range(depth)))
        self.add_head(channels, num_classes)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.norm(self.blocks(self.patch_embed(images) + self.pos_embed))


class HierarchicalGFNet(GlobalFilterNet):
    """Patches of 4 pixels. Each later stage has half the side and twice the channels."""

    def __init__(self, num_classes: int, image_size: int, channels: int, depths: Sequence[int], scale: float) -> None:
        super().__init__()
        self.side = image_size // 4
        stages = [(self.side >> index, channels << index) for index in range(len(depths))]
        halvings = (_Halve(side, width, 2 * width) for side, width in stages[:-1])
        self.patch_embed = nn.ModuleList([PatchEmbed(image_size, 4, embed_dim=channels), *halvings])
        self.pos_embed = _positions(self.side, channels)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(Block(*stage, scale) for _ in range(depth)))
            for stage, depth in zip(stages, depths, strict=True)
        )
        self.add_head(stages[-1][1], num_classes)

    def forward_features(self, images: Tensor) -> Tensor:
        x = self.blocks[0](self.patch_embed[0](images) + self.pos_embed)
        for halve, stage in list(zip(self.patch_embed, self.blocks, strict=True))[1:]:
            x = stage(halve(x))
        return self.norm(x)


_SIZES: dict[str, Callable[[int, int], nn.Module]] = {
    "famlp_gf_ti": partial(GFNet, channels=256, depth=12),
    "famlp_gf_xs": partial(GFNet, channels=384, depth=12),
    "famlp_gf_s": partial(GFNet, channels=384),
    "famlp_gf_b": partial(GFNet, channels=512),
    "famlp_gf_h_ti": partial(HierarchicalGFNet, channels=64, depths=(3, 3, 10, 3), scale=1e-3),
    "famlp_gf_h_s": partial(HierarchicalGFNet, channels=96, depths=(3, 3, 10, 3), scale=1e-5),
    "famlp_gf_h_b": partial(HierarchicalGFNet, channels=96, depths=(3, 3, 27, 3), scale=1e-6),
}


def _build(name: str, pretrained: bool, num_classes: int, img_size: int) -> nn.Module:
    if pretrained:
        raise UserError(f"{name} needs a GFNet checkpoint: name it with `weights`, or set `pretrained` to false")
    return _SIZES[name](num_classes, img_size)


for _name in _SIZES:
    register(__name__, _name, partial(_build, _name), {"input_size": (3, 224, 224), "fixed_input_size": True})
