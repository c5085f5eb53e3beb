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
from typing import NamedTuple

import numpy as np

from dag.agreement import agreement, margin_errors, margins_in
from dag.bundle.reader import Bundle
from dag.scores import main_tensor
from edge_client.pictures.picture import Picture
from edge_client.pictures.prediction import Prediction, brief_output
from edge_client.stream import Slot
from shared.calibration import SURE_SCORE

_MOST_REUSED_S = 2.0
_MOST_LEVELS = 12.0  # of 255, by which any cell of the thumbnail may differ
_EDGE_SHARE = 0.25  # and this much of its contrast with its neighbours: an edge may tremble by a pixel
_FIRST_AUDITS, _KEPT_AUDITS, _AUDITED_SHARE = 6, 32, 0.04
_SAFETY = 2  # a margin must be this many times the largest recent error
_RESTLESS_FRAMES, _LONGEST_REST = 30, 300  # after so many in a row were run, it looks less often
_CHEAP_SHARE = 0.15  # unless looking takes less than this share of the time
_METRICS = {"classification": "top1", "multi-label": "labels", "detection": "boxes", "segmentation": "pixels"}


class _Change(NamedTuple):
    """How far a frame's cells are from another's, in levels."""

    most: float = math.inf  # in any one cell, as on an even surface
    mean: float = math.inf


@dataclass
class _Run:
    thumbnail: np.ndarray
    time_s: float
    is_exact: bool
    answer: Future[Prediction] = field(default_factory=Future)

    @cached_property
    def _weights(self) -> np.ndarray:
        wide = np.pad(self.thumbnail, ((0, 0), (1, 1), (1, 1)), mode="edge")
        near = np.stack(
            [self.thumbnail, wide[:, 1:-1, :-2], wide[:, 1:-1, 2:], wide[:, :-2, 1:-1], wide[:, 2:, 1:-1]]
        )
        return _MOST_LEVELS / (_MOST_LEVELS + _EDGE_SHARE * np.ptp(near, axis=0).astype(np.float32))

    def change_to(self, thumbnail: np.ndarray) -> _Change:
        if thumbnail.shape != self.thumbnail.shape:
            return _Change()
        levels = np.abs(thumbnail - self.thumbnail)
        return _Change(float((levels * self._weights).max()), float(levels.mean()))


class Stills:
    """For one source and one version of the model. Frames enter in order, each with the device's slot.

    Only an exact answer is reused, and only for a frame that has changed no more than frames which, when they were run
    exactly, agreed with the one before. So a frame is a draft or is reused, never both, and they share one level.
    """

    def __init__(self, level: float, bundle: Bundle) -> None:
        calibration = bundle.calibration()
        self._level, self._meaning, self._version = level, bundle.manifest.meaning, bundle.fingerprint
        self._sure_score = calibration.sure_score if calibration else SURE_SCORE
        self._metric = _METRICS.get(self._meaning.task or "", "l2")
        self._lock, self._chance = threading.Lock(), random.Random()
        self._last: _Run | None = None
        # Since the last miss: each audit's change, and how far that moved the margin.
        self._audits: deque[tuple[_Change, float]] = deque(maxlen=_KEPT_AUDITS)
        self._in_a_row = self._resting = 0
        self._looked_s, self._since, self._was_firm = 0.0, time.perf_counter(), True

    def answer(self, picture: Picture, slot: Slot, predict: Callable[[bool], Prediction]) -> Prediction:
        """`predict` runs the frame, and takes whether the answer must be exact."""
        last, time_s, started = self._last, picture.time_s or 0.0, time.perf_counter()
        if self._resting:
            self._resting, self._last, self._since = self._resting - 1, None, started
            return predict(False)
        thumbnail = picture.thumbnail().astype(np.int16, order="C")
        change = last.change_to(thumbnail) if last else _Change()
        is_still = change.most <= _MOST_LEVELS
        self._count(started, is_run=not (is_still and self._was_firm))
        if last and last.is_exact and time_s - last.time_s < _MOST_REUSED_S and self._is_proven(change):
            slot.release()
            if (earlier := self._answer_of(last)) and self._is_firm(earlier):
                picture.done()
                return _reused(earlier, picture)
            slot.acquire()
        run = _Run(thumbnail, time_s, is_exact=is_still or last is None)
        if self._last is last:  # a later frame may have passed while this one waited
            self._last = run
        try:
            run.answer.set_result(predict(run.is_exact))
        except BaseException as error:
            run.answer.set_exception(error)
        if is_still and last and last.is_exact:
            slot.release()
            if (own := self._answer_of(run)) and (earlier := self._answer_of(last)):
                self._compare(earlier, own, change)
        return run.answer.result()

    def _answer_of(self, run: _Run) -> Prediction | None:
        """Waits for it. There is none if the call failed, or was answered by another version."""
        is_usable = run.answer.exception() is None and run.answer.result().result.version == self._version
        return run.answer.result() if is_usable else None

    def _is_proven(self, change: _Change) -> bool:
        """Whether audits have shown so small a change to be harmless, and this frame is not to be one more."""
        with self._lock:
            proven = [one for one, _ in self._audits]
        return (
            self._was_firm  # or waiting for the earlier answer would only hold up the stream
            and len(proven) >= _FIRST_AUDITS
            and bool((change <= np.max(proven, axis=0)).all())
            and self._chance.random() >= _AUDITED_SHARE
        )

    def _count(self, started: float, is_run: bool) -> None:
        now, self._in_a_row = time.perf_counter(), self._in_a_row + 1 if is_run else 0
        self._looked_s += now - started
        if self._in_a_row % _RESTLESS_FRAMES == 0:
            is_dear = self._looked_s > _CHEAP_SHARE * (now - self._since)
            self._resting, self._looked_s, self._since = min(self._in_a_row, _LONGEST_REST) * is_dear, 0, now

    def _scores(self, prediction: Prediction) -> np.ndarray | None:
        scores = main_tensor(prediction.result.output, self._meaning) if self._metric == "top1" else None
        return None if scores is None or scores.size < 2 else scores.reshape(1, -1)

    def _is_firm(self, prediction: Prediction) -> bool:
        """A camera's noise alone may change a class that barely leads."""
        with self._lock:
            scores, error = self._scores(prediction), max((one for _, one in self._audits), default=0)
        return scores is None or margins_in(scores)[0] >= _SAFETY * error

    def _compare(self, earlier: Prediction, own: Prediction, change: _Change) -> None:
        outputs, scores = (brief_output(own.result), brief_output(earlier.result)), self._scores(own)
        agrees = agreement(self._metric, self._meaning, *outputs, self._sure_score) >= self._level
        error = 0 if scores is None else margin_errors(scores, self._scores(earlier))[0]
        is_miss = not agrees and self._is_firm(earlier)
        with self._lock:
            self._audits.append((change, error))
            if is_miss:
                self._audits.clear()
        self._was_firm = self._is_firm(own)


def _reused(earlier: Prediction, picture: Picture) -> Prediction:
    result = earlier.result
    unsent = {"bytes_sent": 0, "timings": dict.fromkeys(result.timings, 0.0), "redone": False}
    vars(result := copy.copy(result)).update(unsent)
    return replace(
        earlier, result=result, index=picture.index, time_s=picture.time_s, picture=picture, reused=True
    )
