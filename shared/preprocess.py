"""How a photo becomes a model's input: plain data that travels in a bundle and needs no torchvision."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from shared.errors import BadInput

if TYPE_CHECKING:
    import torch

MAX_SIDE = 8192
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class Preprocess(BaseModel):
    """Resize, crop the centre, then compute `(pixels / 255 - mean) / std` in float32.

    Libraries differ by a pixel's offset or a grey level, which changes top-1 on close calls. The last
    three fields say whose arithmetic to follow.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: tuple[Side, Side]  # the final (height, width)
    # Before the crop: the shorter side, or (height, width). None stretches the whole photo to `size`.
    resize: Side | tuple[Side, Side] | None = None
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[FiniteFloat, ...] = (0.0, 0.0, 0.0)
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = (1.0, 1.0, 1.0)
    resampler: Literal["pillow", "torch_uint8", "torch_float"] = "pillow"
    crop_rounding: Literal["even", "down"] = "even"  # of half a pixel: torchvision's, Hugging Face's
    grey: Literal["before_resize", "after_resize"] | None = None  # one channel alone implies the former

    @model_validator(mode="after")
    def _check(self) -> Preprocess:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise ValueError("mean and std need one value each (grey) or three each (RGB)")
        height, width = self._resized(1, 1)
        if height < self.size[0] or width < self.size[1]:
            raise ValueError(f"resize {self.resize} is smaller than the crop {self.size}")
        if self.resampler != "pillow" and self.interpolation not in ("bilinear", "bicubic"):
            raise ValueError(f"{self.interpolation} interpolation needs the pillow resampler")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    def apply(self, image: Image.Image) -> torch.Tensor:
        """A contiguous float32 tensor of shape (1, channels, *size)."""
        import torch
        from torch.nn.functional import interpolate

        height, width = self._resized(image.height, image.width)
        if height * width > 2 * MAX_SIDE**2:
            raise BadInput(f"A photo of {image.width}x{image.height} is too narrow to resize. Crop it first.")
        grey = self.grey or ("before_resize" if self.channels == 1 else None)
        image = image.convert("L" if grey == "before_resize" else "RGB")
        if self.resampler == "pillow":
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if grey == "after_resize":
            image = image.convert("L")

        pixels = torch.from_numpy(np.atleast_3d(np.array(image)))[None].permute(0, 3, 1, 2)
        if self.resampler == "torch_float":
            pixels = pixels.float()
        if pixels.shape[2:] != (height, width):
            pixels = interpolate(pixels, (height, width), mode=self.interpolation, antialias=True)

        to_int = round if self.crop_rounding == "even" else int
        top, left = to_int((height - self.size[0]) / 2), to_int((width - self.size[1]) / 2)
        pixels = pixels[:, :, top : top + self.size[0], left : left + self.size[1]].contiguous()
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float32)[:, :, None, None]
        return ((pixels.float() / 255 - mean) / std).contiguous()

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize or self.size
        longer = int(self.resize * max(height, width) / min(height, width))
        return (self.resize, longer) if height <= width else (longer, self.resize)
