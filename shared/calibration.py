"""What `cutline calibrate` stores: how each inexact pass did on the samples, and what its engines are made from."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, model_validator

FLOAT32, FLOAT16, BFLOAT16, INT8 = "float32", "float16", "bfloat16", "int8"
INT7 = "int7"  # int8 with weights of 7 bits, whose sums do not overflow on an x86 without VNNI
SURE_SCORE, CLOSE_SHARE = 0.9, 0.25


def short(value: float) -> float:
    """Rounds to four digits, which keeps a stored calibration small."""
    return float(f"{value:.4g}")


class Precisions(NamedTuple):
    device: str = FLOAT32
    server: str = FLOAT32


PassKey = tuple[str, str, Precisions]  # a cut and a codec, and the precisions


class Threshold(NamedTuple):
    """The effect of redoing the rows whose best two scores are closer than `margin`. A miss is a wrong row not redone."""

    margin: float
    redo_share: float
    misses: int  # counted on the samples
    miss_rate: float  # expected on new inputs
    most_missed: float  # the upper end of that rate's interval


class Drift(NamedTuple):
    """How many times worse the drafts do on the live inputs than on the samples."""

    errors: float = 1  # in the size of their errors
    misses: float = 1  # in their misses and their close calls, once each margin is scaled by `errors`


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
    checks: list[Threshold] = Field(
        default=[], description="By rising margin, from 0. Only class scores have any."
    )
    error: float = Field(
        default=0, description="How far it moves the margin between the best two classes, on average."
    )

    @property
    def key(self) -> PassKey:
        return self.cut, self.codec, self.precisions

    @property
    def usual_error(self) -> float:
        """The mean error in the margin. Format 1 does not store it, so there it is estimated from the misses."""
        first, last = self.checks[0], self.checks[-1]
        return self.error or (2 * first.miss_rate * last.margin / last.redo_share if last.redo_share else 0)

    def drifted(self, drift: Drift) -> Trial:
        """Returns the figures to expect on inputs that differ from the samples by `drift`."""
        worse, expected = drift.misses, max(1 - self.agreement, (1 - self.low) / 2)
        checks = [
            Threshold(
                one.margin * drift.errors,
                min(one.redo_share * worse, 1),
                math.floor(one.misses * worse),
                min(one.miss_rate * worse, 1),
                min(one.most_missed * worse, 1),
            )
            for one in self.checks
        ]
        lost = (worse - 1) * expected
        return self.model_copy(
            update={
                "checks": checks,
                "agreement": max(self.agreement - lost, 0),
                "low": max(self.low - lost, 0),
            }
        )


class Range(NamedTuple):
    """What the samples showed of one value around a convolution."""

    low: float  # of the value over its `scales`
    high: float
    scales: tuple[float, ...] = ()  # for each channel, if they differ enough in size
    means: tuple[float, ...] = ()  # of each channel, if a convolution reads it


class Answer(BaseModel):
    """A sample of a head's output for the example at a lower precision, and its distance from float32 (RMS)."""

    values: list[float]
    noise: float


class Fit(BaseModel):
    """The SHA-256 of each of the two files with which the codec `fitted` sends one value."""

    encoder: str = Field(pattern=r"^[0-9a-f]{64}$")
    decoder: str = Field(pattern=r"^[0-9a-f]{64}$")
    encoder_bytes: int


class Calibration(BaseModel):
    format_version: Literal[2] = 2
    fingerprint: str
    metric: Literal["top1", "labels", "pixels", "boxes", "l2", "none"]
    samples: int
    trials: list[Trial]
    ranges: dict[str, Range] = Field(
        default={},
        description="What quantised engines are made from, by the name of a value in the ONNX graph.",
    )
    answers: dict[str, dict[str, Answer]] = Field(
        default={},
        description="What a machine is checked against: by precision, then by cut from the earliest.",
    )
    scores: int | None = Field(
        default=None, description="Which of the model's outputs holds the class scores."
    )
    rows: int = Field(default=0, description="Of class scores, over all samples.")
    close_margin: float = Field(default=0, description="A quarter of those rows have a smaller margin.")
    traits: list[tuple[float, float]] = Field(
        default=[], description="The mean and spread of each of the samples' traits."
    )
    sure_score: float = Field(
        default=SURE_SCORE, description="A box that scores this much must be in both answers."
    )
    fits: dict[str, list[Fit | None]] = Field(
        default={}, description="By cut, for each value that crosses it."
    )
    work: dict[str, dict[str, float]] = Field(
        default={},
        description="By cut and fitted rate, its time over what a profile gives for so many bytes.",
    )

    @property
    def every_fit(self) -> list[Fit]:
        return [fit for fits in self.fits.values() for fit in fits if fit]

    def without_fits(self) -> Calibration:
        return Calibration.model_validate(dict(self) | {"fits": {}})

    @property
    def by_pass(self) -> dict[PassKey, Trial]:
        return {trial.key: trial for trial in self.trials}

    def drifted(self, drift: Drift) -> Calibration:
        return self.model_copy(update={"trials": [trial.drifted(drift) for trial in self.trials]})

    @cached_property
    def digest(self) -> str:
        """A hash that is equal for calibrations that give the same engines."""
        return hashlib.sha256(json.dumps(self.ranges, sort_keys=True).encode()).hexdigest()[:12]

    @model_validator(mode="after")
    def _without_unfitted_trials(self) -> Calibration:
        """Drops the fitted codec's trials at cuts that have no fits."""
        self.trials = [
            one for one in self.trials if one.cut in self.fits or not one.codec.startswith("fitted")
        ]
        return self

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or stored.get("format_version") != 1:
            return stored
        try:
            stored = stored | {
                "format_version": 2,
                "trials": stored["trials"] + stored.get("precision_trials", []),
            }
            if int8 := stored.get("int8"):
                stored |= {"ranges": int8["ranges"], "answers": {INT8: int8["answers"]}}
        except (KeyError, TypeError) as error:
            raise ValueError(f"it is not a calibration of version 1 ({error})") from None
        return stored | {"metric": "boxes"} if stored.get("boxes") else stored


def sure_agreement(checks: Iterable[Threshold], rows: int) -> float:
    """Returns a lower bound of the agreement of passes with these checks, by both the estimate and the count.

    One input in n + 1 may be unlike all of n samples, so the count has one miss added.
    """
    estimated = counted = 0.0
    for check in checks:
        estimated, counted = estimated + check.most_missed, counted + check.misses
    return 1 - max(estimated, (counted + 1) / (rows + 1))
