from . import low_rank_project, spectral_filter, thin_products
from .layer import Layer

_layer = Layer(spectral_filter, low_rank_project, thin_products)
forward, backward, declines = _layer.forward, _layer.backward, _layer.declines
