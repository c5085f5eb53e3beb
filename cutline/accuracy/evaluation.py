"""Error, agreement, bytes and latency of a served model at each cut and codec, beside the unsplit model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from cutline.accuracy.classes import Classes
from cutline.accuracy.datasets import read_dataset
from cutline.accuracy.scoring import best_five, errors, scores_of
from dag.graph.cuts import block_cuts
from dag.graph.nodes import OUTPUT
from edge_client.api import fixed_client
from edge_client.device import Device
from shared.errors import BadInput, LayerFailed

Route = tuple[str, str]  # a cut and a codec
_UNSPLIT = (OUTPUT, "raw")


class Evaluation:
    def __init__(self, device: Device, data: Path) -> None:
        self._device, self._bundle, self.cuts = device, device.bundle, device.runner.cuts
        with closing(fixed_client(device, *_UNSPLIT)) as client:
            count = scores_of(client.run(device.runner.example().arguments).output).shape[1]
        self.samples = read_dataset(data, Classes(count, self._bundle.manifest.labels))

    def routes(self, cuts: Sequence[str], codecs: Sequence[str]) -> list[Route]:
        """The unsplit model first. With no `cuts`, the block boundaries that this client can run."""
        bundle = self._bundle
        cuts = cuts or [name for name in block_cuts(bundle.graph) if bundle.cut(name).key in self.cuts]
        split = [(cut, codec) for cut in cuts if not bundle.cut(cut).local for codec in codecs]
        return [_UNSPLIT, *dict.fromkeys(split)]

    def rows(
        self, routes: Sequence[Route], tick: Callable[[], None] = lambda: None
    ) -> Iterator[dict[str, Any]]:
        """Agreement is with the first route. Samples go one at a time, so that latency is one call's."""
        reference: list[list[int]] = []
        for route in routes:
            answers, results = [], []
            with closing(fixed_client(self._device, *route)) as client:
                for sample in self.samples:
                    arguments = sample.read(self._bundle.manifest.preprocess)
                    try:
                        result = client.run(client.as_taken(arguments))
                    except (BadInput, LayerFailed) as error:
                        place = sample.source if isinstance(sample.source, Path) else "CIFAR-10"
                        raise type(error)(f"{place}: {error}") from error
                    answers.append(best_five(result.output, sample))
                    results.append(replace(result, output=None))
                    tick()
            reference = reference or answers
            yield {
                "cut": route[0],
                "codec": Counter(result.codec for result in results).most_common(1)[0][0],
                **errors(answers, self.samples),
                "agreement": sum(a[0] == b[0] for a, b in zip(answers, reference, strict=True))
                / len(answers),
                "bytes_sent": round(median(result.bytes_sent for result in results)),
                "p50_ms": round(median(result.timings["total"] for result in results), 3),
            }
