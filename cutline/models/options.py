"""The options that say how a named model is loaded and prepared. Importing this needs no torch."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from dag.bundle.tasks import task_named
from shared.errors import BadOption
from shared.options import Options


def model_path(spec: str | None) -> Path | None:
    """Returns the file or folder that a MODEL is read from, if it is on this machine."""
    found = re.fullmatch(r"hf:(.+)|(.+\.py)(?::.*)?", spec or "")
    path = Path(found[1] or found[2]).expanduser() if found else None
    return path if path and path.exists() else None


class Loading(Options):
    """Which weights the model has."""

    weights: Path | None = Field(default=None, description="A checkpoint: .pth, .t7 or safetensors.")
    num_classes: int | None = Field(default=None, description="The width of the classifier.")
    random_weights: bool = Field(default=False, description="Seeded random weights, for timing only.")


class Preparing(Options):
    """What the model takes and gives."""

    input_shape: tuple[int, ...] | None = Field(default=None, description="The input's shape.")
    example: Path | None = Field(
        default=None, description="A photo, .npy or .npz. Its values are not stored."
    )
    size: tuple[int, ...] | None = Field(default=None, description="The size that photos are cropped to.")
    mean: tuple[float, ...] | None = Field(default=None, description="Subtracted from pixels in 0-1.")
    std: tuple[float, ...] | None = Field(default=None, description="What pixels are then divided by.")
    labels: Path | None = Field(default=None, description="Class names: one per line, a table, or JSON.")
    task: str | None = Field(
        default=None,
        description="What the answer means, where the model does not say: classification, multi-label, detection, "
        "segmentation, embedding or regression.",
    )
    outputs: list[str] | None = Field(
        default=None, description="The only fields of the result to keep, with commas between."
    )
    depth: int = Field(default=-1, description="How many levels of modules to open; -1 for all.")

    @field_validator("input_shape", "size", "mean", "std", mode="before")
    @classmethod
    def _as_typed(cls, given: Any, info: ValidationInfo) -> Any:
        """Reads `1,3,224,224` as people type it, which may be with spaces, brackets or an x between."""
        if not isinstance(given, str | int | float):
            return given
        text, flag = str(given), "--" + str(info.field_name).replace("_", "-")
        kind = float if info.field_name in ("mean", "std") else int
        try:
            values = tuple(kind(part) for part in re.split(r"[\s,;xX\u00d7]+", text.strip("()[] ,")))
        except ValueError:
            raise BadOption(
                f"{flag} takes {'whole ' * (kind is int)}numbers separated by commas, not {text!r}."
            ) from None
        if kind is int and min(values) < 1:
            raise BadOption(f"{flag} takes sizes of 1 or more, not {text!r}.")
        return values

    @field_validator("task")
    @classmethod
    def _known_task(cls, task: str) -> str:
        return task_named(task)
