"""How a photo becomes a model's input: plain data that travels in a bundle and needs no torchvision."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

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
        height, width = self.resized(1, 1)
        if height < self.size[0] or width < self.size[1]:
            raise ValueError(f"resize {self.resize} is smaller than the crop {self.size}")
        if self.resampler != "pillow" and self.interpolation not in ("bilinear", "bicubic"):
            raise ValueError(f"{self.interpolation} interpolation needs the pillow resampler")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """A photo's size before the crop."""
        if not isinstance(self.resize, int):
            return self.resize or self.size
        longer = int(self.resize * max(height, width) / min(height, width))
        return (self.resize, longer) if height <= width else (longer, self.resize)
