from freqdg.kernels.volumes import Volumes
from freqdg.ops.cuda import spectral_filter

_volumes = Volumes(spectral_filter)
forward, backward, declines = _volumes.forward, _volumes.backward, _volumes.declines
