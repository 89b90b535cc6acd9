"""Batched augmentations that run on the images' own device. They return the kind of image that they get."""

from freqdg.transforms.frequency import AmplitudeMix, FrequencyNoise
from freqdg.transforms.standard import StandardAugmentation

__all__ = ["AmplitudeMix", "FrequencyNoise", "StandardAugmentation"]
