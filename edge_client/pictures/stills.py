"""Giving a frame in which nothing has changed the answer of the last one that was run."""

from __future__ import annotations

import copy
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property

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
_EDGE_SHARE = 0.25  # and this much of its contrast with its neighbours: an edge may tremble by a pixel
_FIRST_AUDITS, _AUDITED_SHARE = 6, 0.04
_SAFETY = 2  # a margin must be this many times the largest recent error
_RESTLESS_FRAMES, _LONGEST_REST = 30, 300  # after so many in a row were run, it looks less often
_CHEAP_SHARE = 0.15  # unless looking takes less than this share of the time
_METRICS = {"classification": "top1", "multi-label": "labels", "detection": "boxes", "segmentation": "pixels"}


@dataclass
class _Run:
    thumbnail: np.ndarray
    time_s: float
    answer: Future[Prediction] = field(default_factory=Future)

    @cached_property
    def _weights(self) -> np.ndarray:
        wide = np.pad(self.thumbnail, ((0, 0), (1, 1), (1, 1)), mode="edge")
        near = np.stack(
            [self.thumbnail, wide[:, 1:-1, :-2], wide[:, 1:-1, 2:], wide[:, :-2, 1:-1], wide[:, 2:, 1:-1]]
        )
        return _MOST_LEVELS / (_MOST_LEVELS + _EDGE_SHARE * np.ptp(near, axis=0).astype(np.float32))

    def change_to(self, thumbnail: np.ndarray, time_s: float) -> float:
        """In levels, as on an even surface."""
        if thumbnail.shape != self.thumbnail.shape or time_s - self.time_s >= _MOST_REUSED_S:
            return math.inf
        return float((np.abs(thumbnail - self.thumbnail) * self._weights).max())


class Stills:
    """For one source, whose frames enter in order, each with the device's slot."""

    def __init__(self, level: float, meaning: Meaning, sure_score: float = SURE_SCORE) -> None:
        self._level, self._meaning, self._sure_score = level, meaning, sure_score
        self._metric = _METRICS.get(meaning.task or "", "l2")
        self._lock, self._chance = threading.Lock(), random.Random()
        self._last: _Run | None = None
        self._levels, self._audits = _MOST_LEVELS, 0
        self._errors: deque[float] = deque(maxlen=16)
        self._in_a_row = self._resting = 0
        self._looked_s, self._since, self._was_firm = 0.0, time.perf_counter(), True

    def answer(self, picture: Picture, slot: Slot, predict: Callable[[], Prediction]) -> Prediction:
        last, time_s, started = self._last, picture.time_s or 0.0, time.perf_counter()
        if self._resting:
            self._resting, self._last, self._since = self._resting - 1, None, started
            return predict()
        thumbnail = picture.thumbnail().astype(np.int16, order="C")
        change = last.change_to(thumbnail, time_s) if last else math.inf
        self._count(started, is_run=change > self._levels or not self._was_firm)
        if last is None or change > self._levels:
            return self._run(_Run(thumbnail, time_s), predict)
        # To wait for an answer that will probably be of no use would hold up the stream.
        is_audited = (
            not self._was_firm or self._audits < _FIRST_AUDITS or self._chance.random() < _AUDITED_SHARE
        )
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
            self._was_firm = self._is_firm(last.answer.result())
        return own

    def _count(self, started: float, is_run: bool) -> None:
        now, self._in_a_row = time.perf_counter(), self._in_a_row + 1 if is_run else 0
        self._looked_s += now - started
        if self._in_a_row % _RESTLESS_FRAMES == 0:
            is_dear = self._looked_s > _CHEAP_SHARE * (now - self._since)
            self._resting, self._looked_s, self._since = min(self._in_a_row, _LONGEST_REST) * is_dear, 0, now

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
