"""Triton kernels and their launchers. They get checked, contiguous, non-empty tensors, and allocate the results.

No launcher reads a tensor on the host, or keeps one but for constant tables, so all are safe on any stream and in a
CUDA graph. Grids have one axis, whose limit is 2^31, and offsets that grow with the batch are 64-bit.
"""
