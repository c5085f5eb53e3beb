"""Giving a frame in which nothing has changed the answer of the last one that was run."""

from __future__ import annotations

import copy
import math
import random
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dag.bundle.manifest import Meaning
from dag.planning.timing import plan_times
from dag.tasks.agreement import margins_in
from edge_client.adapt.alarm import SETTLING_CALLS
from edge_client.adapt.controller import Controller
from edge_client.adapt.quality import AUDITED_SHARE, scores_in
from edge_client.adapt.records import Record
from edge_client.media.picture import Picture
from edge_client.media.prediction import Prediction, brief_output
from edge_client.stream import Slot

_MOST_REUSED_S = 2.0
_MOST_LEVELS = 12.0  # of 255, by which any cell of the thumbnail may differ
_EDGE_SHARE = 0.25  # and this much of its contrast with its neighbours: an edge may tremble by a pixel
_FIRST_CREDIT_S = 0.25  # for looking, before it has saved anything
_SAFETY = 2  # a margin must be this many times the largest recent error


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
    """Reuses answers for one source, whose frames enter in order, each with the device's slot.

    An earlier frame's answer is a draft like any other, under the same auditor. It is used only if it was exact, and only
    for a frame that has changed no more than frames which were run too, and agreed.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller, self._version = controller, ""
        self._last: _Run | None = None
        # Since the last miss: each audit's change, and how far that moved the margin.
        self._audits: deque[tuple[_Change, float]] = deque(maxlen=2 * SETTLING_CALLS)
        self._was_firm = True
        # Looking may take as small a share of the time as audits do, besides the time that reused frames have saved.
        self._credit_s, self._entered_at = _FIRST_CREDIT_S, math.inf

    def answer(self, picture: Picture, slot: Slot, predict: Callable[[bool], Prediction]) -> Prediction:
        """Returns an earlier frame's answer, or else runs `predict`, which takes whether the answer must be exact."""
        route, started = self._controller.routes[slot.use][0], time.perf_counter()
        policy, bundle = route.audits, route.session.bundle
        if not (policy and bundle and policy.level < 1):
            return predict(False)
        if bundle.fingerprint != self._version:
            self._version, self._last = bundle.fingerprint, None
            self._audits.clear()
        self._credit_s += AUDITED_SHARE * max(started - self._entered_at, 0)
        self._entered_at = started
        if self._credit_s < 0:
            return predict(False)
        last, time_s, meaning = self._last, picture.place.time_s or 0.0, bundle.manifest.meaning
        thumbnail = picture.thumbnail().astype(np.int16, order="C")
        change = last.change_to(thumbnail) if last else _Change()
        looked_s, is_still = time.perf_counter() - started, change.most <= _MOST_LEVELS
        self._credit_s -= looked_s
        is_proven = bool(
            last
            and last.is_exact
            and round(time_s - last.time_s, 6) < _MOST_REUSED_S
            and self._is_proven(change)
        )
        if last and is_proven and policy.may_reuse and random.random() >= AUDITED_SHARE:
            slot.release()
            if (earlier := self._answer_of(last)) and self._is_firm(earlier, meaning):
                self._credit_s += looked_s + plan_times(route.plan, route.expected).slowest_ms / 1000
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
                is_firm = self._is_firm(earlier, meaning)
                outputs = brief_output(own.result), brief_output(earlier.result)
                found = policy.compare(*outputs, None, was_accepted=is_proven and is_firm)
                if found.was_accepted:
                    self._controller.post(route.session, Record(comparisons=[found]))
                self._audits.append((change, max(found.errors, default=0)))
                if is_firm and (found.agreement or 0) < policy.level:
                    self._audits.clear()
                self._was_firm = self._is_firm(own, meaning)
        return run.answer.result()

    def _answer_of(self, run: _Run) -> Prediction | None:
        """Waits for a run's answer. There is none if the call failed, or was answered by another version."""
        is_usable = run.answer.exception() is None and run.answer.result().result.version == self._version
        return run.answer.result() if is_usable else None

    def _is_proven(self, change: _Change) -> bool:
        """Whether audits have shown so small a change to be harmless."""
        proven = [one for one, _ in tuple(self._audits)]
        # To wait for an answer that will probably be of no use would only hold up the stream.
        is_enough = self._was_firm and len(proven) >= SETTLING_CALLS / 2
        return is_enough and bool((change <= np.max(proven, axis=0)).all())

    def _is_firm(self, prediction: Prediction, meaning: Meaning) -> bool:
        """Whether the best class leads by so much that a camera's noise would not change it."""
        scores = scores_in(prediction.result.output, meaning) if meaning.task == "classification" else None
        error = max((one for _, one in tuple(self._audits)), default=0)
        return scores is None or bool(margins_in(scores)[0] >= _SAFETY * error)


def _reused(earlier: Prediction, picture: Picture) -> Prediction:
    result = earlier.result
    unsent = {"bytes_sent": 0, "timings": dict.fromkeys(result.timings, 0.0), "redone": False}
    vars(result := copy.copy(result)).update(unsent)
    return Prediction(earlier.answer, result, picture.place, earlier.view, picture, reused=True)
