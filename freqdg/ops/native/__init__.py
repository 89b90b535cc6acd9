"""Launchers of the compiled CPU kernels. They get checked, contiguous, non-empty tensors, and allocate the results."""
