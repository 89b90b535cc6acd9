import math

import torch
from torch import Tensor, nn

from freqdg.ops import bilinear_classify, bilinear_pool


class BilinearPool(nn.Module):
    """`freqdg.ops.bilinear_pool`. With one argument, it pools that with itself."""

    def __init__(self, eps: float = 1e-6, *, sign_root: bool = False) -> None:
        super().__init__()
        self.eps, self.sign_root = eps, sign_root

    def forward(self, a: Tensor, b: Tensor | None = None) -> Tensor:
        return bilinear_pool(a, a if b is None else b, self.eps, self.sign_root)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, sign_root={self.sign_root}"


class BilinearClassifier(nn.Module):
    """`nn.Linear` on `scale` times the bilinear feature, which is never kept. It has `nn.Linear`'s parameters."""

    def __init__(
        self,
        channels_a: int,
        channels_b: int,
        num_classes: int,
        bias: bool = True,
        eps: float = 1e-6,
        scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        sign_root: bool = False,
    ) -> None:
        super().__init__()
        self.sign_root = sign_root
        self.channels_a, self.channels_b, self.eps, self.scale = channels_a, channels_b, eps, scale
        self.weight = nn.Parameter(torch.empty(num_classes, channels_a * channels_b, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(num_classes, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[1])
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, a: Tensor, b: Tensor | None = None) -> Tensor:
        b = a if b is None else b
        if self.scale == 1:
            return bilinear_classify(a, b, self.weight, self.bias, self.eps, self.sign_root)
        logits = bilinear_classify(a, b, self.weight, None, self.eps, self.sign_root) * self.scale
        return logits if self.bias is None else (logits + self.bias).to(logits.dtype)

    def extra_repr(self) -> str:
        sizes = f"{self.channels_a} x {self.channels_b} -> {len(self.weight)}"
        return f"{sizes}, eps={self.eps}, scale={self.scale}, sign_root={self.sign_root}"
