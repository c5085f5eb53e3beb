"""How a photo becomes a model's input: plain data that travels in a bundle and needs no torchvision."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

MAX_SIDE = 8192
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Level = Annotated[int, Field(ge=0, le=255)]


class Aspect(BaseModel):
    """A resize that keeps the photo's shape. Its shorter side becomes `size`, unless its longer would pass `longest`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    longest: Side
    # False for a model that resizes for itself, so that no more pixels are sent than there are.
    enlarge: bool = True
    rounding: Literal["nearest", "down"] = "nearest"  # of a side that `longest` limits: DETR's, R-CNN's
    multiple: Side = 1  # each side is then rounded down to a multiple of this


class Window(NamedTuple):
    """The part of the resized photo that the model sees. Each pair is vertical, then horizontal."""

    resized: tuple[int, int]
    start: tuple[int, int]  # negative where the photo is padded
    size: tuple[int, int]


class Preprocess(BaseModel):
    """Resize, crop or pad around the centre, then compute `(pixels / 255 - mean) / std` in float32.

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
    # The photo keeps its shape, and just covers or just fits inside a `resize` of (height, width).
    fit: Literal["cover", "inside"] | None = None
    fill: tuple[Level, Level, Level] | None = None  # the colour around a photo that is smaller than the crop
    antialias: bool = True
    bgr: bool = False  # the channels are reversed last, so `mean`, `std` and `fill` are in RGB order

    @model_validator(mode="after")
    def _check(self) -> Preprocess:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise ValueError("mean and std need one value each (grey) or three each (RGB)")
        if self.aspect and (self.resize or self.size[0] != self.size[1]):
            raise ValueError("aspect needs one size, for the shorter side, and no resize")
        height, width = (self.resize,) * 2 if isinstance(self.resize, int) else self.resize or self.size
        if not self.fill and (height < self.size[0] or width < self.size[1] or self.fit == "inside"):
            raise ValueError(
                f"resize {self.resize} is smaller than the crop {self.size}, and there is no fill"
            )
        if self.fit and not isinstance(self.resize, tuple):
            raise ValueError("fit needs a resize of (height, width)")
        if self.resampler != "pillow" and self.interpolation not in ("nearest", "bilinear", "bicubic"):
            raise ValueError(f"{self.interpolation} interpolation needs the pillow resampler")
        if not self.antialias and (self.resampler, self.interpolation) != ("torch_float", "bilinear"):
            raise ValueError("only a bilinear resize of floats can go without antialias")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """A photo's size before the crop."""
        if self.aspect:
            return _fitted(height, width, self.size[0], self.aspect)
        if self.fit and isinstance(self.resize, tuple):
            ratio = (min if self.fit == "cover" else max)(height / self.resize[0], width / self.resize[1])
            return max(round(height / ratio), 1), max(round(width / ratio), 1)
        if not isinstance(self.resize, int):
            return self.resize or self.size
        longer = int(self.resize * max(height, width) / min(height, width))
        return (self.resize, longer) if height <= width else (longer, self.resize)

    def window(self, height: int, width: int) -> Window:
        resized = self.resized(height, width)
        size = resized if self.aspect else self.size
        spare = (resized[0] - size[0]) / 2, (resized[1] - size[1]) / 2
        top, left = (
            round(half) if half > 0 and self.crop_rounding == "even" else int(half) for half in spare
        )
        return Window(resized, (top, left), size)


def _fitted(height: int, width: int, side: int, aspect: Aspect) -> tuple[int, int]:
    short, long = sorted((height, width))
    limited = long / short * side > aspect.longest
    wanted = aspect.longest * short / long if limited else side
    if aspect.enlarge or wanted < short:
        if limited and aspect.rounding == "down":
            short, long = int(wanted), aspect.longest
        elif round(wanted) != short:
            short, long = round(wanted), int(wanted * long / short)
    short, long = (max(length // aspect.multiple, 1) * aspect.multiple for length in (short, long))
    return (short, long) if height <= width else (long, short)
