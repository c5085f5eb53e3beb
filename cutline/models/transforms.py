"""Other libraries' image transforms, and the command line's options, as a `Preprocess`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from pydantic import ValidationError

from shared.errors import BadOption, one_line, suggest
from shared.photos import preprocessed
from shared.preprocess import MAX_SIDE, Preprocess

_INSTEAD = "Give preprocess a dict of size, resize, mean and std, or leave it out and send tensors."
_TO_UINT8 = {"ToImage", "PILToTensor", "MaybePILToTensor"}
_TO_FLOAT = {"ToTensor", "MaybeToTensor", "ToDtype", "ConvertImageDtype"}
_NO_EFFECT = {"RGB", "ToPureTensor", "ToPILImage", "Identity"}


def describe(preprocess: Any) -> Preprocess:
    """The `Preprocess` that gives the same tensor. A library's transform is run once to prove it."""
    if isinstance(preprocess, Preprocess):
        return preprocess
    if isinstance(preprocess, Mapping):
        return _build(preprocess)
    if hasattr(preprocess, "do_resize"):
        fields = _processor_fields(preprocess)
        return _proven(fields, preprocess, lambda image: preprocess(image)["pixel_values"][0])
    if type(preprocess).__name__ == "ImageClassification":
        fields = {
            "size": preprocess.crop_size,
            "resize": preprocess.resize_size,
            "interpolation": _interpolation(preprocess.interpolation),
            "mean": preprocess.mean,
            "std": preprocess.std,
        }
        return _proven(fields, preprocess, preprocess)
    return _proven(_step_fields(preprocess), preprocess, preprocess)


def override(
    base: Preprocess | None,
    *,
    size: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    input_shape: Sequence[int] | None = None,
) -> Preprocess | None:
    """`base` as changed by --size, --mean, --std and --input-shape; None if the model takes no photo."""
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
    """Validate loose fields. A bare number serves every channel; lists of one make the photo grey."""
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
        raise BadOption(f"Cannot preprocess photos that way: {one_line(error)}.") from error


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
        if name == "Resize" and "resize" not in fields and step.size and not step.max_size:
            fields |= {"resize": step.size, "resampler": resampler}
            fields["interpolation"] = _interpolation(step.interpolation)
        elif name == "CenterCrop" and "resize" in fields and "size" not in fields:
            fields["size"] = step.size
        elif name == "Grayscale" and resampler == "pillow":
            fields["grey"] = "after_resize" if "resize" in fields else "before_resize"
            channels = step.num_output_channels
        elif name == "Normalize" and "mean" not in fields:
            fields |= {"mean": _numbers(step.mean), "std": _numbers(step.std)}
        elif name in _TO_UINT8 | _TO_FLOAT:
            resampler = "torch_uint8" if name in _TO_UINT8 else "torch_float"
        elif name not in _NO_EFFECT:
            raise BadOption(
                f"The preprocessing step {getattr(step, '__name__', name)} cannot be stored: a bundle holds "
                f"one Resize, then a CenterCrop, with Grayscale, ToTensor and Normalize. {_INSTEAD}"
            )
    if "size" not in fields:
        if len(_numbers(fields.get("resize"))) != 2:
            raise BadOption("preprocess gives no fixed size. Add Resize((height, width)) or a CenterCrop.")
        fields["size"] = fields.pop("resize")
    if channels:
        fields["mean"] = np.resize(_numbers(fields.get("mean", 0.0)), channels)
    return fields


def _processor_fields(processor: Any) -> dict[str, Any]:
    config = processor.to_dict()
    size = config.get("size") or {}
    resize = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    fields = {"size": resize}
    if size.get("longest_edge") and isinstance(resize, int):
        fields["aspect"] = {"longest": size["longest_edge"]}
    if config.get("do_center_crop"):
        crop = config["crop_size"]
        fields = {"size": (crop.get("height"), crop.get("width")), "resize": resize}
    if config.get("crop_pct") and isinstance(resize, int) and resize < 384:  # ConvNeXt's rule
        fields["resize"] = int(resize / config["crop_pct"])

    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    fields |= {"mean": np.divide(mean, scale), "std": np.divide(std, scale), "crop_rounding": "down"}
    fields["interpolation"] = _interpolation(config.get("resample", "bilinear"))
    on_tensors = getattr(processor, "backend", "") == "torchvision" or type(processor).__name__.endswith(
        "Fast"
    )
    if on_tensors and fields["interpolation"] in ("bilinear", "bicubic"):
        fields["resampler"] = "torch_uint8"
    return fields


def _proven(fields: dict[str, Any], original: Any, run: Callable[[Image.Image], Any]) -> Preprocess:
    name = " > ".join(type(step).__name__ for step in _steps(original))
    try:
        described = _build(fields)
    except BadOption as error:
        raise BadOption(f"{name}: {error} {_INSTEAD}") from error
    noise = np.random.default_rng(0)
    # Odd sizes in both orientations, so that another rounding of the resize or the crop shows.
    for shape in ((301, 403, 3), (517, 333, 3), *[(151, 423, 3)] * bool(described.aspect)):
        image = Image.fromarray(noise.integers(0, 256, shape, dtype=np.uint8))
        if described.channels == 1 and not described.grey:
            image = image.convert("L")
        try:
            theirs = np.asarray(run(image))
        except Exception as error:
            raise BadOption(f"{name} fails on a photo: {one_line(error)}. {_INSTEAD}") from error
        ours = preprocessed(described, image)[0]
        tolerance = 0.1 / 255 / min(described.std)  # a tenth of a grey level
        if theirs.shape != ours.shape or not np.allclose(theirs, ours, rtol=0, atol=tolerance):
            raise BadOption(f"{name} does more than resize, crop and normalise as a bundle can. {_INSTEAD}")
    return described
