from . import spectral_filter
from .volumes import Volumes

_volumes = Volumes(spectral_filter)
forward, backward, declines = _volumes.forward, _volumes.backward, _volumes.declines
