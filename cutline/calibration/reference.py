"""Runs the unsplit model on a calibration's samples, to give the answers that drafts are compared with."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from cutline.calibration.agreement import BoxTally, MeanTally, Metric, Tally, metric_for, sure_score
from cutline.calibration.flips import FlipTally, margins_of
from cutline.calibration.mixes import Drafters, Leaves
from dag.graph.structure import flatten, unflatten
from dag.pytorch.tensors import moved
from dag.tasks.agreement import input_traits, score_traits
from dag.tasks.detections import detections_in
from dag.tasks.scores import main_tensor
from shared.calibration import CLOSE_SHARE, short

_SCORED_SAMPLES = 24  # are enough to show what a detector usually scores


class Sample(NamedTuple):
    """One call's inputs. Only a classifier's has a margin and scores, since other results can be too large to keep."""

    leaves: Leaves
    margin: float = 0  # the smallest lead of a best class, over its rows
    scores: Any = None


class Reference:
    """Holds the samples, a classifier's by rising margin, and adds what they show of the model to the calibration."""

    def __init__(
        self,
        drafters: Drafters,
        samples: Sequence[Leaves],
        metric: Metric | None,
        tick: Callable[[int], None],
    ) -> None:
        bundle, found = drafters.exact.bundle, drafters.found
        self._found, self._workers, self.meaning = found, drafters.workers, bundle.manifest.meaning
        whole = drafters.exact.part(bundle.inputs, bundle.graph.outputs)

        def answer(leaves: Leaves) -> Any:
            outputs = moved(whole(leaves, [leaf.shape for leaf in leaves]), "cpu")
            return unflatten(bundle.manifest.signature.result, outputs)

        first = answer(samples[0])
        found.metric, self.samples = metric_for(self.meaning, first, metric), list(map(Sample, samples))
        if found.metric == "top1":
            if len(outputs := flatten(first)[0]) == len(bundle.graph.outputs):
                main = main_tensor(first, self.meaning)
                found.scores = next(index for index, leaf in enumerate(outputs) if leaf is main)
            self.samples = []
            for leaves, result in zip(samples, self.in_order(answer, samples), strict=True):
                scores = main_tensor(result, self.meaning)
                self.samples.append(Sample(leaves, float(margins_of(scores).min()), scores))
                tick(1)
            self.samples.sort(key=lambda sample: sample.margin)
            self._margins = np.concatenate([margins_of(sample.scores) for sample in self.samples])
            found.rows, found.close_margin = (
                len(self._margins),
                short(np.quantile(self._margins[:, 0], CLOSE_SHARE)),
            )
        else:
            tick(len(samples))
        traits = [
            input_traits(sample.leaves) + (score_traits(sample.scores) if found.scores is not None else [])
            for sample in self.samples
        ]
        if len(set(map(len, traits))) == 1:
            found.traits = [(short(np.mean(one)), short(np.std(one))) for one in zip(*traits, strict=True)]
        if found.metric == "boxes":
            results = self.in_order(answer, samples[:: len(samples) // _SCORED_SAMPLES + 1])
            found.sure_score = sure_score(
                one for each in results for one in detections_in(each, self.meaning)
            )

    def in_order(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Maps `work` over the items in threads. It runs only a little ahead, since a result may spare later work."""
        with ThreadPoolExecutor(self._workers) as pool:
            ahead: deque[Future[Any]] = deque()
            for item in items:
                ahead.append(pool.submit(work, item))
                if len(ahead) > self._workers:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    def tally(self) -> Tally:
        """Returns an empty tally for the calibration's measure of agreement."""
        metric = self._found.metric
        if metric == "boxes":
            return BoxTally(self.meaning, self._found.sure_score)
        return FlipTally(self._margins, self.meaning) if metric == "top1" else MeanTally(metric, self.meaning)
