"""The fused ops. Each is a registered PyTorch op with its own backward."""

from freqdg.errors import BackendError
from freqdg.ops import augment, convolution  # noqa: F401  (they register the transforms' and the backbones' ops)
from freqdg.ops.adaptive_filter import adaptive_filter, low_rank_enhance
from freqdg.ops.bilinear import bilinear_classify, bilinear_pool
from freqdg.ops.frequency_split import frequency_split
from freqdg.ops.low_rank_project import low_rank_project
from freqdg.ops.spectral_filter import spectral_filter

__all__ = [
    "BackendError",
    "adaptive_filter",
    "bilinear_classify",
    "bilinear_pool",
    "frequency_split",
    "low_rank_enhance",
    "low_rank_project",
    "spectral_filter",
]
