"""Measures a served model's agreement, error, bytes and latency at each cut and codec."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from cutline.accuracy.classes import classes_of
from cutline.accuracy.datasets import Sample, read_any_dataset
from cutline.accuracy.scoring import compared_part, errors, label_rank, total_agreement
from cutline.calibration.agreement import Metric, metric_for
from dag.graph.cuts import block_cuts
from dag.graph.nodes import OUTPUT
from dag.tasks.scores import named_tensors
from edge_client.api import patient_options, split_on
from edge_client.device import Device
from edge_client.result import Result
from edge_client.split import Split
from shared.errors import BadInput, LayerFailed, TooLarge

_MOST_HELD_BYTES = 4e9  # of one route's whole outputs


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
                    answers.append(compared_part(result.output, self._meaning, self.metric))
                    if sample.label is not None:
                        ranks.append(label_rank(result.output, self._meaning, sample))
                    results.append(replace(result, output=None))
                    tick()
            reference, typical = reference or answers, fmean if route.min_agreement else median
            yield {
                "cut": route.cut,
                "codec": Counter(result.codec for result in results).most_common(1)[0][0],
                **errors(ranks),
                "agreement": total_agreement(reference, answers, self._meaning, self.metric),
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
