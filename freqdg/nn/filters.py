import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from freqdg.nn.resample import resample_grid, resample_tokens
from freqdg.ops import adaptive_filter, low_rank_enhance, spectral_filter


def _identity_(mask: Tensor) -> None:
    with torch.no_grad():
        mask[..., 0], mask[..., 1] = 1, 0


class SpectralFilter(nn.Module):
    """A learnable complex mask on the 2-D spectrum. It starts as the identity.

    Args:
        size: the lengths of the two transformed axes. Other lengths get a resampled mask.
        channels: None filters `[..., H, W]` with one mask. A number filters `[..., H, W, channels]` with one each.
        channels_first: with `channels`, filter `[..., channels, H, W]` instead.
    """

    def __init__(
        self,
        size: Sequence[int],
        channels: int | None = None,
        channels_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(size, Sequence) or len(size) != 2 or min(size) < 1:
            raise ValueError(f"size is {size!r}; it must be two positive lengths")
        self.size = (size[0], size[1])
        shape, self.dim = [size[0], size[1] // 2 + 1], (-2, -1)
        if channels is not None and channels_first:
            shape.insert(0, channels)
        elif channels is not None:
            shape, self.dim = [*shape, channels], (-3, -2)
        self.weight = nn.Parameter(torch.empty(*shape, 2, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _identity_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < -self.dim[0]:
            raise ValueError(f"x has shape {list(x.shape)}; it must have at least {-self.dim[0]} dimensions")
        size = (x.shape[self.dim[0]], x.shape[self.dim[1]])
        mask = resample_grid(self.weight, self.weight.ndim - 1 + self.dim[0], self.size, size)
        return spectral_filter(x, mask, self.dim)

    def extra_repr(self) -> str:
        return f"size={self.size}, mask={list(self.weight.shape[:-1])}"


class LowRankEnhancement(nn.Module):
    """`irfft2(SVD_rank(rfft2(x) @ down) @ up)` for `x` of `[..., tokens, channels]`, with orthonormal transforms.

    Truncation commutes with the token transform and the channel transform folds into the weights, so activations
    are never transformed. It starts at zero. With `spectral=False` it is the real `SVD_rank(x @ down) @ up`.
    """

    def __init__(
        self,
        channels: int,
        width: int = 32,
        rank: int = 8,
        spectral: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.rank, self.spectral = channels, rank, spectral
        features = channels // 2 + 1 if spectral else channels
        self.down = nn.Parameter(torch.empty(features, width, device=device, dtype=dtype))
        self.up = nn.Parameter(torch.empty(width, features, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(len(self.down))
        nn.init.uniform_(self.down, -bound, bound)
        nn.init.zeros_(self.up)

    def forward(self, x: Tensor, prefix: int = 0) -> Tensor:
        return low_rank_enhance(x, self.down, self.up, self.rank, self.spectral, prefix)

    def beside(self, mask: Tensor, x: Tensor, prefix: int = 0) -> Tensor:
        """The sum of this branch and a filter, as one op."""
        return adaptive_filter(x, self.down, self.up, mask, self.rank, self.spectral, prefix)

    def extra_repr(self) -> str:
        return f"channels={self.channels}, width={len(self.up)}, rank={self.rank}, spectral={self.spectral}"


class AdaptiveFourierFilter(nn.Module):
    """FAMLP's layer for `[..., tokens, channels]`: a learnable filter (LFF) plus low-rank enhancement (LRE).

    It starts as the identity. Another number of tokens gets a resampled filter.

    Args:
        width, rank: of the enhancement, which keeps `rank` of `width` directions.
        lff, lre: switch either part off; without the filter, `x` itself takes its place.
    """

    def __init__(
        self,
        tokens: int,
        channels: int,
        width: int = 32,
        rank: int = 8,
        lff: bool = True,
        lre: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.tokens, self.channels = tokens, channels
        shape = (tokens, channels // 2 + 1, 2)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if lff else None
        self.enhancement = LowRankEnhancement(channels, width, rank, device=device, dtype=dtype) if lre else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            _identity_(self.weight)
        if self.enhancement is not None:
            self.enhancement.reset_parameters()

    def filter(self, x: Tensor) -> Tensor:
        """The LFF alone."""
        return x if self.weight is None else spectral_filter(x, resample_tokens(self.weight, x.shape[-2]))

    def forward(self, x: Tensor, prefix: int = 0) -> Tensor:
        """The first `prefix` tokens, such as a class token, pass unchanged."""
        if x.ndim < 2 or x.shape[-1] != self.channels:
            raise ValueError(f"x has shape {list(x.shape)}; it must be [..., tokens, {self.channels}]")
        if not 0 <= prefix < x.shape[-2]:
            raise ValueError(f"x is {list(x.shape)} and prefix {prefix}; there must be tokens past the prefix")
        if self.enhancement is None:
            return torch.cat([x[..., :prefix, :], self.filter(x[..., prefix:, :])], -2) if prefix else self.filter(x)
        x = x.contiguous()  # once, for the backward too
        if self.weight is None:
            return x + self.enhancement(x, prefix)
        return self.enhancement.beside(resample_tokens(self.weight, x.shape[-2] - prefix), x, prefix)

    def extra_repr(self) -> str:
        return f"tokens={self.tokens}, channels={self.channels}, lff={self.weight is not None}"
