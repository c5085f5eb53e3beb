"""Turns other libraries' image transforms, and the command line's flags, into a `Preprocess`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from pydantic import ValidationError

from shared.errors import BadOption, one_line, suggest
from shared.media.photos import preprocessed
from shared.media.preprocess import MAX_SIDE, Preprocess

_TO_UINT8 = {"ToImage", "PILToTensor", "MaybePILToTensor"}
_TO_FLOAT = {"ToTensor", "MaybeToTensor", "ToDtype", "ConvertImageDtype"}
_NO_EFFECT = {"RGB", "ToPureTensor", "ToPILImage", "Identity"}
# A processor's settings that are read here, or that do not touch the pixels.
_SETTINGS = re.compile(
    r"(crop_)?size|crop_pct|resample|image_.*|rescale_.*|include_top|.*format|.*_type|.*_class|model_input_names"
    r"|default_to_square|do_(resize|center_crop|rescale|normalize|flip_channel_order|convert_.*|reduce_labels)"
)


class Unstorable(BadOption):
    """A bundle cannot hold this preprocessing. A stand-in would give other pixels, so the advice is to send tensors."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause.rstrip('.')}. Apply it yourself, and send the tensors or .npy files.")


def describe(preprocess: Any, channels: int | None = None) -> Preprocess:
    """Returns the `Preprocess` that gives the same tensor. A library's transform is run beside it to prove that."""
    if isinstance(preprocess, Preprocess):
        return preprocess
    if isinstance(preprocess, Mapping):
        return _build(preprocess)
    preprocess = getattr(preprocess, "image_processor", preprocess)  # of a processor that takes text too
    preprocess = getattr(preprocess, "val_transforms", preprocess)  # of transformers' wrapper around timm
    if hasattr(preprocess, "do_resize"):
        return _of_processor(preprocess, channels)
    if type(preprocess).__name__ == "ImageClassification":
        fields = {
            "size": preprocess.crop_size,
            "resize": preprocess.resize_size,
            "interpolation": _interpolation(preprocess.interpolation),
            "mean": preprocess.mean,
            "std": preprocess.std,
        }
        return _proven(fields, preprocess, type(preprocess).__name__)
    names = " > ".join(type(step).__name__ for step in _steps(preprocess))
    return _proven(_step_fields(preprocess), preprocess, names)


def override(
    base: Preprocess | None,
    size: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    input_shape: Sequence[int] | None = None,
) -> Preprocess | None:
    """Returns `base` as --size, --mean, --std and --input-shape change it, or None if the model takes no photo."""
    channels = None
    if input_shape:
        shape = "--input-shape " + ",".join(map(str, input_shape))
        if len(input_shape) != 4 or input_shape[1] not in (1, 3):
            if size or mean or std:
                raise BadOption(f"--size, --mean and --std are for photos, but {shape} is not N,1|3,H,W.")
            return None
        if size and _pair(size) != tuple(input_shape[2:]):
            raise BadOption(f"--size {','.join(map(str, size))} contradicts {shape}. Give only one of them.")
        channels, size = input_shape[1], input_shape[2:]
        if channels == 1 and max(len(mean or ()), len(std or ())) > 1:
            raise BadOption(f"{shape} has one channel, so give --mean and --std one value each.")
    if base is None and not size:
        if mean or std:
            raise BadOption("--mean and --std need the photo's size too. Add --size or --input-shape.")
        return None

    fields = base.model_dump() if base else {}
    if size:
        fields["size"] = height, width = _pair(size)
        if base and base.aspect:  # one number is the shorter side, and two are a shape to stretch to
            longest = min(round(base.aspect.longest * height / base.size[0]), MAX_SIDE)
            fields["aspect"] = None if len(size) > 1 else base.aspect.model_copy(update={"longest": longest})
        elif base and isinstance(base.resize, int):
            fields["resize"] = round(base.resize * max(height, width) / max(base.size))
        elif base and isinstance(base.resize, tuple):
            scaled = zip(base.resize, (height, width), base.size, strict=True)
            fields["resize"] = tuple(round(before * new / old) for before, new, old in scaled)
    if base:
        channels = channels or base.channels
        if channels < base.channels and not (mean and std) and len({*base.mean}) + len({*base.std}) > 2:
            raise BadOption(
                "The model's own mean and std are for RGB. For one channel, add --mean and --std."
            )
        mean, std = mean or base.mean[:channels], std or base.std[:channels]
    return _build(fields | {"mean": mean, "std": std}, channels)


def _build(given: Mapping[str, Any], channels: int | None = None) -> Preprocess:
    """Makes a `Preprocess` of loose fields. A bare number serves every channel, and lists of one make the photo grey."""
    if unknown := [key for key in given if key not in Preprocess.model_fields]:
        raise BadOption(
            f"preprocess has no {unknown[0]!r}. {suggest(str(unknown[0]), Preprocess.model_fields)}"
        )
    fields = {key: value for key, value in given.items() if value is not None}
    if "size" in fields:
        fields["size"] = _pair(fields["size"])
    if "resize" in fields and len(sides := _numbers(fields["resize"])) == 1:
        fields["resize"] = sides[0]
    listed = [len(_numbers(fields[key])) for key in ("mean", "std") if np.ndim(fields.get(key, 0))]
    channels = channels or max(listed, default=3)
    for key, default in (("mean", 0.0), ("std", 1.0)):
        values = _numbers(fields.get(key, default))
        fields[key] = values * channels if len(values) == 1 else values
    try:
        return Preprocess(**fields)
    except ValidationError as error:
        raise BadOption(
            f"Cannot preprocess photos that way: {one_line(error)}. Correct that setting."
        ) from error


def _numbers(value: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(value).tolist())


def _pair(size: Any) -> tuple[int, int]:
    sides = _numbers(size)
    if len(sides) not in (1, 2):
        raise BadOption(f"A size is one number, or a height and a width, not {size}.")
    return sides[0], sides[-1]


def _interpolation(mode: Any) -> str:
    name = Image.Resampling(mode).name if isinstance(mode, int) else getattr(mode, "value", mode)
    return name.lower().removesuffix("-exact")


def _steps(transform: Any) -> Iterator[Any]:
    if type(transform).__name__ in ("Compose", "Sequential"):
        for step in getattr(transform, "transforms", transform):
            yield from _steps(step)
    else:
        yield transform


def _step_fields(transform: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    resampler, channels = "pillow", None
    for step in _steps(transform):
        name = type(step).__name__
        if name in ("Resize", "ResizeKeepRatio") and "resize" not in fields and step.size:
            fields |= {"resize": step.size, "resampler": resampler}
            fields["interpolation"] = _interpolation(step.interpolation)
            if name == "ResizeKeepRatio":
                fields["fit"] = "inside" if step.longest else "cover"
            elif step.max_size or (resampler != "pillow" and not step.antialias):
                raise Unstorable("A bundle cannot hold a Resize with max_size, or one without antialias")
            elif resampler != "pillow" and getattr(step.interpolation, "value", None) == "nearest":
                raise Unstorable(
                    "A bundle can hold a Resize of tensors with NEAREST_EXACT, but not with NEAREST"
                )
        elif name in ("CenterCrop", "CenterCropOrPad") and "resize" in fields and "size" not in fields:
            fields |= {"size": step.size, "fill": np.resize(getattr(step, "fill", 0), 3).tolist()}
        elif name == "Grayscale" and resampler == "pillow":
            fields["grey"] = "after_resize" if "resize" in fields else "before_resize"
            channels = step.num_output_channels
        elif name == "Normalize" and "mean" not in fields:
            fields |= {"mean": _numbers(step.mean), "std": _numbers(step.std)}
        elif name in _TO_UINT8 | _TO_FLOAT:
            resampler = "torch_uint8" if name in _TO_UINT8 else "torch_float"
        elif name not in _NO_EFFECT:
            raise Unstorable(
                f"The preprocessing step {getattr(step, '__name__', name)} cannot be stored: a bundle holds "
                "one Resize, then a CenterCrop, with Grayscale, ToTensor and Normalize"
            )
    if "size" not in fields:
        if len(_numbers(fields.get("resize"))) != 2 or "fit" in fields:
            raise Unstorable(
                "The preprocessing gives no fixed size: it has no Resize((height, width)) or CenterCrop"
            )
        fields["size"] = fields.pop("resize")
    if channels:
        fields["mean"] = np.resize(_numbers(fields.get("mean", 0.0)), channels)
    return fields


def _of_processor(processor: Any, channels: int | None) -> Preprocess:
    config, kind = processor.to_dict(), type(processor)
    steps = [key for key, value in config.items() if value and not _SETTINGS.fullmatch(key)]
    steps += [step for step in ("resize", "center_crop", "pad", "rescale", "normalize") if step in vars(kind)]
    steps = steps if config.get("do_resize") else ["do_resize=False"]
    name = kind.__name__ + (f" (its {', '.join(steps)})" if steps else "")

    def run(image: Image.Image) -> Any:
        return processor(image)["pixel_values"][0]

    fields = _processor_sizes(config, kind.__name__) | _processor_levels(config)
    if channels == 1:
        fields |= {key: _numbers(fields[key])[:1] for key in ("mean", "std")}
    if getattr(processor, "backend", "") != "torchvision" and not kind.__name__.endswith("Fast"):
        return _proven(fields, run, name)
    # No setting says whether a processor resizes its bytes or its floats.
    for how in ({"resampler": "torch_float"}, {"resampler": "torch_float", "antialias": False}):
        with suppress(Unstorable):
            return _proven(fields | how, run, name)
    return _proven(fields | {"resampler": "torch_uint8"}, run, name)


def _processor_sizes(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    size, crop = config.get("size") or {}, config.get("crop_size") or {}
    side = size.get("shortest_edge")
    resize = side or (size.get("height"), size.get("width"))
    fields = {"size": resize, "interpolation": _interpolation(config.get("resample", "bilinear"))}
    if config.get("do_center_crop"):
        fields |= {"size": (crop.get("height"), crop.get("width")), "resize": resize, "fill": (0, 0, 0)}
    if side and name.startswith("Levit"):
        fields["resize"] = int(256 / 224 * side)
    elif config.get("crop_pct") and not (name.startswith("ConvNext") and side and side >= 384):
        fields["resize"] = int((side or resize[0]) / config["crop_pct"])
    elif side and "resize" not in fields and not config.get("crop_pct"):
        longest = size.get("longest_edge") or MAX_SIDE
        fields["aspect"] = {"longest": longest, "multiple": 16 if name.startswith("Yolos") else 1}
    return fields | {"crop_rounding": "down"}


def _processor_levels(config: Mapping[str, Any]) -> dict[str, Any]:
    rescales = config.get("do_rescale", True)
    scale = 255 * (config.get("rescale_factor", 1 / 255) if rescales else 1)
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    if rescales and config.get("rescale_offset"):
        mean = np.add(mean, 1)
    if config.get("include_top"):  # EfficientNet divides twice
        std = np.multiply(std, config["image_std"])
    bgr = bool(config.get("do_flip_channel_order"))
    return {"mean": np.divide(mean, scale), "std": np.divide(std, scale), "bgr": bgr}


def _proven(fields: dict[str, Any], run: Callable[[Image.Image], Any], name: str) -> Preprocess:
    """Returns the `Preprocess` of these fields if it gives the same tensors as `run`, and otherwise raises Unstorable."""
    differs = Unstorable(
        f"{name} does more than a bundle can, which is to resize, crop or pad, and normalise"
    )
    for given in (fields | {"fill": None}, fields):  # a fill is stored only where it can show
        with suppress(BadOption):
            described = _build(given)
            break
    else:
        raise differs
    noise = np.random.default_rng(0)
    # Odd sizes in both orientations, so that another rounding of the resize or the crop shows.
    for shape in ((301, 403, 3), (517, 333, 3), (23, 67, 3)):
        image = Image.fromarray(noise.integers(0, 256, shape, dtype=np.uint8))
        if described.channels == 1 and not described.grey:
            image = image.convert("L")
        try:
            theirs = np.asarray(run(image))
        except Exception as error:
            raise Unstorable(f"{name} fails on a photo: {one_line(error)}") from error
        ours = preprocessed(described, image)[0]
        tolerance = 0.1 / 255 / min(described.std)  # a tenth of a grey level
        if theirs.shape != ours.shape or not np.allclose(theirs, ours, rtol=0, atol=tolerance):
            raise differs
    return described
