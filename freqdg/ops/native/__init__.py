"""Launchers of the compiled kernels. They get checked, contiguous, non-empty tensors, and allocate the results."""
