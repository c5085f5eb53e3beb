"""Giving a frame in which nothing has changed the answer of the last one that was run."""

from __future__ import annotations

import copy
import math
import random
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from dag.agreement import agreement, margin_errors, margins_in
from dag.bundle.manifest import Meaning
from dag.scores import main_tensor
from edge_client.pictures.picture import Picture
from edge_client.pictures.prediction import Prediction, brief_output
from edge_client.stream import Slot
from shared.calibration import SURE_SCORE

_MOST_REUSED_S = 2.0
_MOST_LEVELS, _LOWER, _RAISE = 12.0, 0.7, 1.02  # of 255, by which any cell of the thumbnail may differ
_FIRST_AUDITS, _AUDITED_SHARE = 6, 0.04
_SAFETY = 2  # a margin must be this many times the largest recent error
_RESTLESS_FRAMES, _LONGEST_REST = 30, 300  # after so many in a row have moved, it looks less often
_METRICS = {"classification": "top1", "multi-label": "labels", "detection": "boxes", "segmentation": "pixels"}


@dataclass
class _Run:
    thumbnail: np.ndarray
    time_s: float
    answer: Future[Prediction] = field(default_factory=Future)


class Stills:
    """For one source, whose frames enter in order, each with the device's slot."""

    def __init__(self, level: float, meaning: Meaning, sure_score: float = SURE_SCORE) -> None:
        self._level, self._meaning, self._sure_score = level, meaning, sure_score
        self._metric = _METRICS.get(meaning.task or "", "l2")
        self._lock, self._chance = threading.Lock(), random.Random()
        self._last: _Run | None = None
        self._levels, self._audits = _MOST_LEVELS, 0
        self._errors: deque[float] = deque(maxlen=16)
        self._moved = self._resting = 0

    def answer(self, picture: Picture, slot: Slot, predict: Callable[[], Prediction]) -> Prediction:
        last, time_s = self._last, picture.time_s or 0.0
        if self._resting:
            self._resting, self._last = self._resting - 1, None
            return predict()
        thumbnail, change = picture.thumbnail().astype(np.int16), math.inf
        if last and last.thumbnail.shape == thumbnail.shape and time_s - last.time_s < _MOST_REUSED_S:
            change = float(np.abs(thumbnail - last.thumbnail).max())
        if last is None or change > self._levels:
            self._moved += 1
            self._resting = 0 if self._moved % _RESTLESS_FRAMES else min(self._moved, _LONGEST_REST)
            return self._run(_Run(thumbnail, time_s), predict)
        self._moved, is_audited = 0, self._audits < _FIRST_AUDITS or self._chance.random() < _AUDITED_SHARE
        if not is_audited:
            slot.release()
            if last.answer.exception() is None and self._is_firm(earlier := last.answer.result()):
                picture.done()
                return _reused(earlier, picture)
            slot.acquire()
        self._audits += 1
        own = predict()
        slot.release()
        if last.answer.exception() is None:
            self._compare(last.answer.result(), own, change)
        return own

    def _run(self, run: _Run, predict: Callable[[], Prediction]) -> Prediction:
        self._last = run
        try:
            run.answer.set_result(predict())
        except BaseException as error:
            run.answer.set_exception(error)
        return run.answer.result()

    def _scores(self, prediction: Prediction) -> np.ndarray | None:
        scores = main_tensor(prediction.result.output, self._meaning) if self._metric == "top1" else None
        return None if scores is None or scores.size < 2 else scores.reshape(1, -1)

    def _is_firm(self, prediction: Prediction) -> bool:
        """A camera's noise alone may change a class that barely leads."""
        with self._lock:
            scores, error = self._scores(prediction), max(self._errors, default=math.inf)
        return scores is None or margins_in(scores)[0] >= _SAFETY * error

    def _compare(self, earlier: Prediction, own: Prediction, change: float) -> None:
        outputs = brief_output(own.result), brief_output(earlier.result)
        is_miss = agreement(
            self._metric, self._meaning, *outputs, self._sure_score
        ) < self._level and self._is_firm(earlier)
        with self._lock:
            if (scores := self._scores(own)) is not None:
                self._errors.append(margin_errors(scores, self._scores(earlier))[0])
            self._levels = (
                max(_LOWER * min(self._levels, change), 1)
                if is_miss
                else min(self._levels * _RAISE, _MOST_LEVELS)
            )
            self._audits = 0 if is_miss else self._audits


def _reused(earlier: Prediction, picture: Picture) -> Prediction:
    result = earlier.result
    unsent = {"bytes_sent": 0, "timings": dict.fromkeys(result.timings, 0.0), "redone": False}
    vars(result := copy.copy(result)).update(unsent)
    return replace(
        earlier, result=result, index=picture.index, time_s=picture.time_s, picture=picture, reused=True
    )
