import torch
from torch import Tensor


def low_band(height: int, width: int, radius: float, device: torch.device) -> Tensor:
    """Which entries of the half spectrum, `[height, width // 2 + 1]`, have `|u| <= radius` and `|v| <= radius`."""
    rows, columns = torch.arange(height, device=device), torch.arange(width // 2 + 1, device=device)
    return (torch.minimum(rows, height - rows) <= radius)[:, None] & (columns <= radius)
