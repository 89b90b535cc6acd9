import math

import torch
import torch.nn.functional as F
from torch import Tensor

from freqdg.ops.reference import working_dtype
from freqdg.ops.reference.augment import clipped_
from freqdg.transforms.images import Transform

_RGB_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


class StandardAugmentation(Transform):
    """Random resized crop, horizontal flip and colour jitter, drawn per image, for RGB.

    Crop and flip are one resampling. Brightness, contrast, saturation and hue (a turn of the chroma plane) are one
    affine map of the colours, clipped once: to [0, 1], widened to hold the image.
    """

    moves = True
    to_yiq: Tensor
    to_rgb: Tensor

    def __init__(self, least_area: float = 0.8, flip: bool = True, jitter: float = 0.4) -> None:
        super().__init__()
        self.least_area, self.flip, self.jitter = least_area, flip, jitter
        self.register_buffer("to_yiq", _RGB_TO_YIQ.clone(), persistent=False)
        self.register_buffer("to_rgb", _RGB_TO_YIQ.inverse(), persistent=False)

    def apply_to(self, batch: Tensor) -> Tensor:
        if batch.shape[1] != 3:
            raise ValueError(f"images has shape {list(batch.shape)}; it must have 3 channels, for red, green and blue")
        draws = torch.rand(9, len(batch), device=batch.device, dtype=torch.float32) * 2 - 1
        draws = draws.to(dtype := working_dtype(batch.dtype))
        changed = self._recolour(self._crop(batch.to(dtype), *draws[:5]), *draws[5:] * self.jitter)
        return clipped_(changed, batch).to(batch.dtype)

    def _crop(self, images: Tensor, size: Tensor, shape: Tensor, x: Tensor, y: Tensor, side: Tensor) -> Tensor:
        area = 1 - (1 - self.least_area) * (size + 1) / 2
        stretch = (shape * (-area.log()).clamp(max=math.log(4 / 3)) / 2).exp()  # no further than the image allows
        width, height = area.sqrt() * stretch, area.sqrt() / stretch
        rows, columns = (
            (torch.arange(n, device=images.device) + 0.5) * (2 / n) - 1 for n in images.shape[-2:]
        )  # pixel centres
        across = torch.where(side < 0, -width, width) if self.flip else width
        xs, ys = (
            (x * (1 - width))[:, None] + across[:, None] * columns,
            (y * (1 - height))[:, None] + height[:, None] * rows,
        )
        grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), -1)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _recolour(
        self, images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor
    ) -> Tensor:
        angle, zero = 2 * math.pi * hue, torch.zeros_like(hue)
        cos, sin = (1 + saturation) * angle.cos(), (1 + saturation) * angle.sin()
        chroma = torch.stack([zero + 1, zero, zero, zero, cos, -sin, zero, sin, cos], 1).view(-1, 3, 3)
        matrix = (
            self.to_rgb.to(images)
            @ chroma
            @ self.to_yiq.to(images)
            * ((1 + brightness) * (1 + contrast))[:, None, None]
        )
        pixels = images.flatten(2)
        grey = pixels.mean(2) @ self.to_yiq[0].to(images)
        offset = (-contrast * (1 + brightness) * grey)[:, None, None]
        return torch.baddbmm(offset, matrix, pixels).view_as(images)
