"""Batched augmentations that run on the images' own device. Images are floating point, in [0, 1]."""

from freqdg.transforms.frequency import AmplitudeMix, FrequencyNoise
from freqdg.transforms.standard import StandardAugmentation

__all__ = ["AmplitudeMix", "FrequencyNoise", "StandardAugmentation"]
