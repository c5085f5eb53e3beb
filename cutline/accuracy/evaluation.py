"""Error, agreement, bytes and latency of a served model at each cut and codec, beside the unsplit model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from cutline.accuracy.datasets import read_dataset
from cutline.accuracy.scoring import Verdict, classes_of, errors, verdict_on
from dag.graph.cuts import block_cuts
from dag.graph.nodes import OUTPUT
from edge_client.api import patient_options, split_on
from edge_client.device import Device
from shared.errors import BadInput, LayerFailed


class Route(NamedTuple):
    cut: str
    codec: str
    min_agreement: float | None = None


_UNSPLIT = Route(OUTPUT, "raw")


class Evaluation:
    def __init__(self, device: Device, data: Path) -> None:
        self._device, self._bundle, self.cuts = device, device.bundle, device.runner.cuts
        self.samples = read_dataset(data, classes_of(self._bundle.manifest.meaning))

    def routes(
        self, cuts: Sequence[str], codecs: Sequence[str], min_agreement: float | None = None
    ) -> list[Route]:
        """The unsplit model first. With no `cuts`, the block boundaries that this client can run."""
        bundle = self._bundle
        cuts = cuts or [name for name in block_cuts(bundle.graph) if bundle.cut(name).key in self.cuts]
        split = [
            Route(cut, codec, min_agreement) for cut in cuts if not bundle.cut(cut).local for codec in codecs
        ]
        local = [Route(OUTPUT, "raw", min_agreement)] * any(bundle.cut(cut).local for cut in cuts)
        return list(dict.fromkeys([_UNSPLIT, *split, *local]))

    def rows(
        self, routes: Sequence[Route], tick: Callable[[], None] = lambda: None
    ) -> Iterator[dict[str, Any]]:
        """Agreement is with the first route. Samples go one at a time, so that latency is one call's."""
        reference: list[Verdict] = []
        for route in routes:
            answers, results = [], []
            with split_on(self._device, patient_options(**route._asdict())) as split:
                for sample in self.samples:
                    args, kwargs = self._device.runner.as_taken(sample.read(self._bundle.manifest.preprocess))
                    try:
                        result = split.run(*args, **kwargs)
                    except (BadInput, LayerFailed) as error:
                        place = sample.source if isinstance(sample.source, Path) else "CIFAR-10"
                        raise type(error)(f"{place}: {error}") from error
                    answers.append(verdict_on(result.output, self._bundle.manifest.meaning, sample))
                    results.append(replace(result, output=None))
                    tick()
            reference = reference or answers
            yield {
                "cut": route[0],
                "codec": Counter(result.codec for result in results).most_common(1)[0][0],
                **errors(answers, self.samples),
                "agreement": sum(a.chosen == b.chosen for a, b in zip(answers, reference, strict=True))
                / len(answers),
                "bytes_sent": round(
                    (fmean if route.min_agreement else median)([result.bytes_sent for result in results])
                ),
                "p50_ms": round(median(result.timings["total"] for result in results), 3),
                "mean_ms": round(fmean(result.timings["total"] for result in results), 3),
                "redo_share": fmean(result.redone for result in results),
                "engines": results[-1].engines,
            }
