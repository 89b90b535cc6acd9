"""The native back end on a GPU: launchers of the CUDA module, which makes all of an op's launches in one call."""
