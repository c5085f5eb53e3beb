"""How a photo becomes a model's input: plain data that travels in a bundle and needs no torchvision."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

MAX_SIDE = 8192
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class Aspect(BaseModel):
    """The whole photo in its own shape. Its shorter side becomes `size`, unless its longer would pass `longest`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    longest: Side
    enlarge: bool = (
        True  # false for a model that resizes for itself, so that no more pixels are sent than there are
    )


class Window(NamedTuple):
    """The part of the resized photo that the model sees. Each pair is vertical, then horizontal."""

    resized: tuple[int, int]
    start: tuple[int, int]
    size: tuple[int, int]


class Preprocess(BaseModel):
    """Resize, crop the centre, then compute `(pixels / 255 - mean) / std` in float32.

    Libraries differ by a pixel's offset or a grey level, which changes top-1 on close calls. `resampler`,
    `crop_rounding` and `grey` say whose arithmetic to follow.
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
    aspect: Aspect | None = None  # in place of `resize` and the crop

    @model_validator(mode="after")
    def _check(self) -> Preprocess:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise ValueError("mean and std need one value each (grey) or three each (RGB)")
        height, width = self.resized(1, 1)
        if self.aspect and (self.resize or self.size[0] != self.size[1]):
            raise ValueError("aspect needs one size, for the shorter side, and no resize")
        if not self.aspect and (height < self.size[0] or width < self.size[1]):
            raise ValueError(f"resize {self.resize} is smaller than the crop {self.size}")
        if self.resampler != "pillow" and self.interpolation not in ("bilinear", "bicubic"):
            raise ValueError(f"{self.interpolation} interpolation needs the pillow resampler")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """A photo's size before the crop."""
        if self.aspect:
            return _fitted(height, width, self.size[0], self.aspect)
        if not isinstance(self.resize, int):
            return self.resize or self.size
        longer = int(self.resize * max(height, width) / min(height, width))
        return (self.resize, longer) if height <= width else (longer, self.resize)

    def window(self, height: int, width: int) -> Window:
        resized = self.resized(height, width)
        size, to_int = resized if self.aspect else self.size, round if self.crop_rounding == "even" else int
        return Window(resized, (to_int((resized[0] - size[0]) / 2), to_int((resized[1] - size[1]) / 2)), size)


def _fitted(height: int, width: int, side: int, aspect: Aspect) -> tuple[int, int]:
    """Rounded as DETR's processor and torchvision do."""
    short, long = sorted((height, width))
    wanted = aspect.longest * short / long if long / short * side > aspect.longest else side
    if round(wanted) == short or (wanted > short and not aspect.enlarge):
        return height, width
    sides = max(round(wanted), 1), int(wanted * long / short)
    return sides if height <= width else (sides[1], sides[0])
