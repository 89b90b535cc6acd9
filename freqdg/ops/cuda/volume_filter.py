from freqdg.ops.cuda.spectral_filter import backward, bind, declines, forward

__all__ = ["backward", "bind", "declines", "forward"]
