"""Modules over the fused ops."""

from freqdg.nn.bilinear import BilinearClassifier, BilinearPool
from freqdg.nn.filters import AdaptiveFourierFilter, LowRankEnhancement, SpectralFilter
from freqdg.nn.noise import AmplitudeNoise

__all__ = [
    "AdaptiveFourierFilter",
    "AmplitudeNoise",
    "BilinearClassifier",
    "BilinearPool",
    "LowRankEnhancement",
    "SpectralFilter",
]
