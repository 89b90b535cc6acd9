from freqdg.ops.native.spectral_filter import backward, forward

__all__ = ["backward", "forward"]
