from freqdg.ops.reference.spectral_filter import backward, forward

__all__ = ["backward", "forward"]
