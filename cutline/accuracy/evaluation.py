"""Measures a served model's agreement, error, bytes and latency at each cut and codec."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from cutline.accuracy.classes import classes_of
from cutline.accuracy.datasets import Sample, read_any_dataset
from cutline.calibration.agreement import Metric, metric_for, sure_score
from dag.bundle.manifest import Meaning
from dag.graph.cuts import block_cuts
from dag.graph.nodes import OUTPUT
from dag.tasks.agreement import agreement, count_sure_boxes
from dag.tasks.answers import postprocess
from dag.tasks.detections import detections_in
from dag.tasks.scores import MIN_SCORE, class_scores, named_tensors, ranked
from edge_client.api import patient_options, split_on
from edge_client.device import Device
from edge_client.result import Result
from edge_client.split import Split
from shared.errors import BadInput, LayerFailed, TooLarge

_MOST_HELD_BYTES = 4e9  # of one route's whole outputs


def label_rank(output: Any, meaning: Meaning, sample: Sample) -> int:
    """Returns how many classes the output puts before the sample's label."""
    scores = class_scores(output, meaning, both_sides=True)
    if len(scores) != 1 or sample.label is None:
        raise BadInput(f"{sample.source} holds a batch of {len(scores)}, but has one label. Split it up.")
    return ranked(scores[0]).index(sample.label)


def errors(ranks: Sequence[int]) -> dict[str, float]:
    """Returns the top-1 and top-5 error as shares from 0 to 1, or nothing if there were no labels."""
    return {f"top{k}_error": fmean(rank >= k for rank in ranks) for k in (1, 5) if ranks}


class Route(NamedTuple):
    cut: str
    codec: str
    min_agreement: float | None = None


class Evaluation:
    """Runs one dataset through several routes. `metric` is the measure of agreement, once a sample has run."""

    def __init__(self, device: Device, data: Path) -> None:
        self._device, self._meaning = device, device.bundle.manifest.meaning
        self.samples = read_any_dataset(data, classes_of(self._meaning))
        self.metric: Metric = "none"
        if self.samples[0].label is not None:  # labels confirm a task that was only assumed
            self._meaning = self._meaning.model_copy(update={"assumed": False})

    def routes(self, cuts: list[str], codecs: Sequence[str], min_agreement: float | None) -> list[Route]:
        """Lists the unsplit model, and then each cut with each codec. The default cuts are the block boundaries."""
        bundle, runnable = self._device.bundle, self._device.runner.cuts
        blocks = [name for name in block_cuts(bundle.graph) if bundle.cut(name).key in runnable]
        named = runnable if cuts == ["all"] else cuts or blocks
        split = [
            Route(cut, codec, min_agreement) for cut in named if not bundle.cut(cut).local for codec in codecs
        ]
        local = [Route(OUTPUT, "raw", min_agreement) for cut in named if bundle.cut(cut).local]
        return list(dict.fromkeys([Route(OUTPUT, "raw"), *split, *local]))

    def rows(self, routes: Sequence[Route], tick: Callable[[], None]) -> Iterator[dict[str, Any]]:
        """Yields a row for each route, whose agreement is with the first route. Each sample is one call."""
        reference: list[Any] = []
        for route in routes:
            answers, ranks, results = [], [], []
            with split_on(self._device, patient_options(**route._asdict())) as split:
                for sample in self.samples:
                    result = self._run(split, sample)
                    if self.metric == "none":
                        self.metric = self._metric_for(result.output)
                    answers.append(self._compared_part(result.output))
                    if sample.label is not None:
                        ranks.append(label_rank(result.output, self._meaning, sample))
                    results.append(replace(result, output=None))
                    tick()
            reference, typical = reference or answers, fmean if route.min_agreement else median
            yield {
                "cut": route.cut,
                "codec": Counter(result.codec for result in results).most_common(1)[0][0],
                **errors(ranks),
                "agreement": self._agreement(reference, answers),
                "bytes_sent": round(typical([result.bytes_sent for result in results])),
                "p50_ms": round(median(result.timings["total"] for result in results), 3),
                "mean_ms": round(fmean(result.timings["total"] for result in results), 3),
                "redo_share": fmean(result.redone for result in results),
                "engines": results[-1].engines,
            }

    def _run(self, split: Split, sample: Sample) -> Result:
        args, kwargs = self._device.runner.as_taken(sample.read(self._device.bundle.manifest.preprocess))
        try:
            return split.run(*args, **kwargs)
        except (BadInput, LayerFailed) as error:
            place = sample.source if isinstance(sample.source, Path) else "CIFAR-10"
            raise type(error)(f"{place}: {error}") from error

    def _metric_for(self, output: Any) -> Metric:
        """Picks calibration's measure, or l2 for boxes that it cannot read. l2 holds every output in memory."""
        if (metric := metric_for(self._meaning, output)) not in ("l2", "none"):
            return metric
        size_bytes = sum(leaf.nbytes for leaf in named_tensors(output).values())
        if size_bytes * len(self.samples) > _MOST_HELD_BYTES:
            raise TooLarge(
                f"Each output takes {size_bytes / 1e6:,.1f} MB, and all of them are held in memory to be compared. "
                f"Give at most {int(_MOST_HELD_BYTES // size_bytes):,} samples, or prepare the model with fewer --outputs."
            )
        return "l2"

    def _compared_part(self, output: Any) -> Any:
        """Returns the part of an output that the metric reads, since a detector's or a segmenter's can take tens of MB."""
        if self.metric == "boxes":
            return [found._replace(masks=None) for found in detections_in(output, self._meaning)]
        masks = postprocess(output, self._meaning, MIN_SCORE) if self.metric == "pixels" else None
        return masks if masks and masks.arrays else output

    def _agreement(self, exact: Sequence[Any], other: Sequence[Any]) -> float | None:
        """Returns the agreement over all samples, from their compared parts. It is None if no answer has a sure box."""
        if self.metric != "boxes":
            return fmean(
                agreement(self.metric, self._meaning, *pair) for pair in zip(exact, other, strict=True)
            )
        sure = sure_score(chain(*exact))
        counts = [count_sure_boxes(*pair, sure) for pair in zip(chain(*exact), chain(*other), strict=True)]
        agreeing, boxes = map(sum, zip(*counts, strict=True))
        return agreeing / boxes if boxes else None
