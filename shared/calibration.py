"""What `cutline calibrate` stores: how each inexact pass did on the samples, and what int8 engines are made from."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, field_serializer, model_validator

FLOAT32, INT8 = "float32", "int8"


class Precisions(NamedTuple):
    device: str = FLOAT32
    server: str = FLOAT32


class Check(NamedTuple):
    """What comes of redoing the rows whose best two scores are closer than `margin`. A miss is a wrong row that is kept."""

    margin: float
    redo_share: float
    misses: int  # counted on the samples
    miss_rate: float  # expected on new inputs
    most_missed: float  # the upper end of that rate's interval


class Trial(BaseModel):
    """What one pass did on the calibration samples. The four figures of agreement are for it alone, with no redo."""

    cut: str
    codec: str = Field(description="raw stands for any lossless codec.")
    sent_bytes: int
    reply_bytes: int
    observed: float = Field(description="Agreement as counted on the samples.")
    agreement: float = Field(description="Agreement as expected on new inputs.")
    low: float = Field(description="The interval's lower end, which is compared with min_agreement.")
    high: float
    precisions: Precisions = Precisions()
    checks: list[Check] = Field(
        default=[], description="By rising margin, from 0. Only class scores have any."
    )


class Answer(BaseModel):
    """Some of what an int8 head makes of the example, and how far that is from float32 (root mean square)."""

    values: list[float]
    noise: float


class Int8(BaseModel):
    ranges: dict[str, tuple[float, float]] = Field(description="By the name of a value in the ONNX graph.")
    answers: dict[str, Answer] = Field(description="By cut, from the earliest to the latest.")

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.ranges, sort_keys=True).encode()).hexdigest()[:12]


class Calibration(BaseModel):
    format_version: Literal[1] = 1
    fingerprint: str
    metric: Literal["top1", "labels", "pixels", "boxes", "l2", "none"]
    samples: int
    trials: list[Trial] = Field(description="Lossy codecs, with float32 at both ends.")
    # Apart from `trials`, where a reader that knows no precisions would take them for a plain codec's.
    precision_trials: list[Trial] = []
    int8: Int8 | None = None
    scores: int | None = Field(
        default=None, description="Which of the model's outputs holds the class scores."
    )
    rows: int = Field(default=0, description="Of class scores, over all samples.")
    boxes: bool = Field(default=False, description="The metric is boxes, whatever `metric` says.")

    @model_validator(mode="after")
    def _read_metric(self) -> Calibration:
        self.boxes |= self.metric == "boxes"
        self.metric = "boxes" if self.boxes else self.metric
        return self

    @field_serializer("metric", when_used="json")
    def _stored_metric(self, metric: str) -> str:
        """The first release refuses a calibration whose metric it does not know."""
        return "none" if self.boxes else metric


def sure_agreement(checks: Iterable[Check], rows: int) -> float:
    """Of a plan whose passes have these checks: both the estimate and the count must vouch for it.

    One input in n + 1 may be unlike all of n samples, so the count has one miss added.
    """
    estimated = counted = 0.0
    for check in checks:
        estimated, counted = estimated + check.most_missed, counted + check.misses
    return 1 - max(estimated, (counted + 1) / (rows + 1))


def close_rows(scores: np.ndarray, margin: float) -> list[int]:
    """The rows of class scores that are too close to call, those that are not numbers included."""
    best = np.partition(scores, -2, axis=1)[:, -2:]
    with np.errstate(invalid="ignore"):
        return np.flatnonzero(~(best[:, 1] - best[:, 0] >= margin)).tolist()
