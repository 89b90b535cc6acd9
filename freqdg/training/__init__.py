"""The methods, the one training loop, run folders and sweeps."""
