"""Modules over the fused ops."""

from freqdg.nn.bilinear import BilinearClassifier, BilinearPool
from freqdg.nn.filters import AdaptiveFourierFilter, LowRankEnhancement, SpectralFilter

__all__ = ["AdaptiveFourierFilter", "BilinearClassifier", "BilinearPool", "LowRankEnhancement", "SpectralFilter"]
