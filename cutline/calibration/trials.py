"""Trying each promising cut and codec on the samples."""

from __future__ import annotations

import copy
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from cutline.answers import class_scores, main_tensor
from cutline.calibration.agreement import FlipTally, MeanTally, Metric, Tally, guess_metric, margins_of
from dag.bundle.reader import Bundle
from dag.engines.select import Engine
from dag.graph.cuts import Cut, block_cuts
from dag.graph.nodes import INPUT
from dag.graph.structure import unflatten
from dag.planning.candidates import Candidate, prefix_candidates
from dag.planning.costs import bundle_costs
from dag.pytorch.tensors import decode_tensors, to_array
from shared import codecs
from shared.codecs import CODECS, Codec
from shared.errors import BadOption
from shared.messages import Calibration, Trial

_FEATURE_CODECS = [CODECS[name] for name in ("float16", "q8", "q6", "q5", "q4", "q3", "q2")]
_IMAGE_CODECS = [codec for codec in CODECS.values() if codec.for_images and not codec.exact]
_CLASSIFIER_NAME = re.compile(r"fc|class|head|logit|softmax", re.IGNORECASE)
_MAX_CUTS = 14
_SMALL_BYTES = 4096  # nothing is gained by rounding less than this

Leaves = Sequence[torch.Tensor]


def promising_cuts(bundle: Bundle) -> list[str]:
    """Block boundaries and the first cut after each drop in size, less those that a free step would shrink."""
    prefixes = list(prefix_candidates(bundle_costs(bundle), [codecs.RAW], frozenset()))
    blocks = {bundle.cut(name).key for name in block_cuts(bundle.graph)}
    single = [c for c in prefixes if c.cut in blocks or len(bundle.cut(c.cut).crossing) == 1]
    weights = np.cumsum([bundle.manifest.nodes[candidate.cut].weight_bytes for candidate in prefixes])
    weight_at = {candidate.cut: total for candidate, total in zip(prefixes, weights, strict=True)}

    def costs_nothing(earlier: Candidate, later: Candidate) -> bool:
        free = weight_at[later.cut] - weight_at[earlier.cut] < 1e-3 * weights[-1]
        return free and later.up.size_bytes <= earlier.up.size_bytes

    chosen, wanted = [INPUT], False
    for before, here, after in zip(single, single[1:], [*single[2:], None], strict=False):
        wanted |= here.cut in blocks or here.up.size_bytes < 0.75 * before.up.size_bytes
        # Moving on past an activation or a pooling layer leaves fewer or sparser values for almost no time.
        if wanted and not (
            after and costs_nothing(here, after) and (here.cut not in blocks or after.cut in blocks)
        ):
            wanted = False
            if here.up.size_bytes > _SMALL_BYTES:
                chosen.append(here.cut)
    half = _MAX_CUTS // 2  # early cuts are the ones that limits ask for, so the later ones are thinned
    return chosen[:half] + chosen[half :: -(-len(chosen[half:]) // half) or 1] if prefixes else []


def over_the_wire(values: Sequence[Any], codec: Codec, is_reply: bool = False) -> tuple[list[Any], int]:
    """The values as the other end receives them, and their size on the link."""
    arrays = map(to_array, values)
    records = [
        codecs.encode(one, codec.for_reply(getattr(one, "nbytes", 0)) if is_reply else codec)
        for one in arrays
    ]
    return decode_tensors(records, 2**40), sum(map(codecs.encoded_bytes, records))


class Calibrator:
    def __init__(
        self, engine: Engine, samples: Sequence[Leaves], metric: Metric | None, tick: Callable[[int], None]
    ) -> None:
        """`tick` is told of progress, which ends at one pass over the samples per cut, and one more."""
        # A sample on each core is quicker than all cores on each sample, and the codecs then run in parallel too.
        self._workers = engine.threads if engine.name == "onnx" else 1
        engine = copy.copy(engine)
        engine.threads //= self._workers
        self._engine, self._bundle, self._tick = engine, engine.bundle, tick
        bundle = engine.bundle
        whole = engine.part(bundle.inputs, bundle.graph.outputs)

        def answer(leaves: Leaves) -> Any:
            return unflatten(
                bundle.manifest.signature.result, _on_cpu(whole(leaves, [leaf.shape for leaf in leaves]))
            )

        first = answer(samples[0])
        classifies = bool(
            bundle.manifest.labels or _CLASSIFIER_NAME.search("".join(bundle.graph.layers[-1:]))
        )
        self.metric = metric or guess_metric(first, samples[0], classifies)
        main = main_tensor(first)
        if (self.metric == "top1" and class_scores(first) is None) or (
            self.metric == "pixels" and (main is None or main.ndim < 3)
        ):
            raise BadOption(
                f"The output of {bundle.name} has no class scores for the metric {self.metric}. Use l2."
            )
        # Each with its smallest margin and its class scores. Other results can be too large to keep.
        self._samples: list[tuple[float, Leaves, Any]] = [(0.0, leaves, None) for leaves in samples]
        if self.metric == "top1":
            scores: list[Any] = []
            for result in self._in_order(answer, samples):
                scores.append(class_scores(result))
                tick(1)
            margins = list(map(margins_of, scores))
            self._margins = np.concatenate(margins)
            smallest = (float(rows.min()) for rows in margins)
            self._samples = sorted(zip(smallest, samples, scores, strict=True), key=lambda sample: sample[0])
        else:
            tick(len(samples))

    def run(self, cuts: Sequence[Cut]) -> Calibration:
        trials = [trial for cut in cuts if self.metric != "none" for trial in self._try(cut)]
        return Calibration(
            fingerprint=self._bundle.fingerprint,
            metric=self.metric,
            samples=len(self._samples),
            trials=trials,
        )

    def _in_order(self, work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Only a little ahead of the caller, whose findings may spare later items their work."""
        with ThreadPoolExecutor(self._workers) as pool:
            ahead: deque[Future[Any]] = deque()
            for item in items:
                ahead.append(pool.submit(work, item))
                if len(ahead) > self._workers:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    def _try(self, cut: Cut) -> Iterator[Trial]:
        bundle = self._bundle
        head, tail = (
            self._engine.part(bundle.inputs, cut.head_values),
            self._engine.part(cut.crossing, cut.returned),
        )
        example_bytes = sum(bundle.info(value).size_bytes for value in bundle.inputs)
        tallies: dict[Codec, Tally] = {
            codec: FlipTally(self._margins) if self.metric == "top1" else MeanTally(self.metric)
            for codec in self._codecs(cut, head)
        }
        sizes: dict[Codec, list[tuple[float, float]]] = {codec: [] for codec in tallies}

        def undecided(margin: float) -> list[Codec]:
            return [
                codec for codec, tally in tallies.items() if not tally.useless() and not tally.settled(margin)
            ]

        def try_sample(job: tuple[Leaves, Any, list[Codec]]) -> dict[Codec, tuple[Any, Any, int, int]]:
            leaves, reference, active = job
            if not active:
                return {}
            shapes, outcomes = [leaf.shape for leaf in leaves], {}
            made = dict(zip(cut.head_values, _on_cpu(head(leaves, shapes)), strict=True))
            crossing = [made[value] for value in cut.crossing]
            if reference is None:
                reference = self._result(cut, made, _on_cpu(tail(crossing, shapes)))
            for codec in active:
                received, sent_bytes = over_the_wire(crossing, codec)
                returned, reply_bytes = over_the_wire(tail(received, shapes), codec, is_reply=True)
                outcomes[codec] = reference, self._result(cut, made, returned), sent_bytes, reply_bytes
            return outcomes

        jobs = ((leaves, reference, undecided(margin)) for margin, leaves, reference in self._samples)
        for (margin, leaves, _), outcomes in zip(
            self._samples, self._in_order(try_sample, jobs), strict=True
        ):
            self._tick(1)
            # The planner's sizes are the example's.
            scale = example_bytes / max(sum(leaf.nbytes for leaf in leaves), 1)
            # Asked again, so that the number of cores does not change the result.
            for codec in outcomes.keys() & undecided(margin):
                reference, result, sent_bytes, reply_bytes = outcomes[codec]
                tallies[codec].add(reference, result)
                sizes[codec].append((sent_bytes * scale, reply_bytes * scale))
        for codec, tally in tallies.items():
            if not tally.useless():
                sent, reply = np.mean(sizes[codec], axis=0)
                yield Trial(
                    cut=cut.key,
                    codec=codec.name,
                    sent_bytes=round(sent),
                    reply_bytes=round(reply),
                    **tally.estimate()._asdict(),
                )

    def _codecs(self, cut: Cut, head: Callable[..., list[Any]]) -> Sequence[Codec]:
        leaves = self._samples[0][1]
        crossing = head(leaves, [leaf.shape for leaf in leaves])[: len(cut.crossing)]
        images = [codecs.encode(to_array(leaf), codecs.PIXELS).get("codec") == "pixels" for leaf in crossing]
        return _IMAGE_CODECS if all(images) else _FEATURE_CODECS

    def _result(self, cut: Cut, made: dict[Any, Any], returned: Sequence[Any]) -> Any:
        values = made | dict(zip(cut.returned, returned, strict=True))
        return unflatten(
            self._bundle.manifest.signature.result, [values[value] for value in self._bundle.graph.outputs]
        )


def _on_cpu(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
