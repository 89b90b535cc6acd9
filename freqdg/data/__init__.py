"""Finding, splitting and decoding multi-domain images."""

from freqdg.data.catalog import Catalog, Split
from freqdg.data.discover import open_dataset

__all__ = ["Catalog", "Split", "open_dataset"]
