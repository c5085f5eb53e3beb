"""Trying each mix of codec and precisions at each cut, on the samples."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice, zip_longest
from statistics import fmean
from typing import Any

import numpy as np
import torch

from cutline.calibration.agreement import MeanTally, Metric, Tally, metric_for
from cutline.calibration.boxes import BoxTally, sure_score
from cutline.calibration.fits import Fits, Moments, fit_cut, gather, output_error, store, work_at
from cutline.calibration.flips import FlipTally, margins_of
from cutline.calibration.gradients import Crossing
from dag.engines.backend import Backend, Part, usable_backends
from dag.engines.trust import answer_of, short
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.graph.structure import flatten, unflatten
from dag.pytorch.tensors import decode_tensors, to_array
from dag.tasks.agreement import input_traits, score_traits
from dag.tasks.detections import detections_in
from dag.tasks.scores import main_tensor
from shared import codecs
from shared.calibration import CLOSE_SHARE, FLOAT16, FLOAT32, INT7, INT8, Calibration, Precisions, Trial
from shared.codecs import CODECS, FITTED, RATES, RAW, Codec, Fitted
from shared.codecs.records import DECODER, Record
from shared.errors import one_line

# The lossy codecs that are tried in float32, and those beside a lower precision, whose noise hides a finer one's gain.
# The fitted codec is "ahead" where its finest rate sends less than jpeg90 or q5, and then it beats every level.
_IMAGE_CODECS = {
    "unfitted": ("jpeg100 jpeg99 jpeg98 jpeg97 jpeg95 jpeg90 jpeg75", "jpeg98 jpeg95 jpeg90 jpeg75"),
    "close": ("jpeg98 fitted1 fitted2 fitted3", "jpeg95 jpeg90 fitted3"),
    "ahead": ("jpeg98 fitted1 fitted2 fitted3", "fitted1 fitted2 fitted3"),
}
_FEATURE_CODECS = {
    "unfitted": ("float16 q8 q6 q5 q4 q3 q2", "q6 q4 q3 q2"),
    "close": ("float16 q8 q5 q4 q3 q2 fitted1", "q4 q3 q2"),
    "ahead": ("q8 fitted1 fitted2 fitted3", "fitted2 fitted3"),
}
# Beside their noise, a lower precision adds little, so at an inner cut float32 is given its figures.
_COARSEST_CODECS = ("q4", "q3", "q2", "fitted2", "fitted3", "fitted4")
_FITTING_SAMPLES, _FITTING_VALUES = 32, 4096  # a fit wants as many of both, so it takes more of short texts
_CUTS_AT_ONCE = 16  # share their backward passes. Each holds up to 17 MB of sums for each of its values.
_STEP_SAMPLES = 6  # show how large an error a fit's step makes
_SCORED_SAMPLES = 24  # show what a detector usually scores

Leaves = Sequence[torch.Tensor]
Mix = tuple[Codec, Precisions]
Outcome = tuple[Any, int, int]  # the result, and the bytes sent and returned


def over_the_wire(values: Sequence[Any], codec: Codec, fits: Fits = ()) -> tuple[list[Any], int]:
    """The values as the server receives them, and their size on the link."""
    records = []
    for value, halves in zip_longest(values, fits):
        encoder, decoder = halves or (None, None)
        own = codec.using(encoder) if isinstance(codec, Fitted) else codec
        records.append(codecs.encode(to_array(value), own) | {DECODER: decoder})
    return _received(records)


def _received(records: list[Record]) -> tuple[list[Any], int]:
    return decode_tensors(records, 2**40), sum(map(codecs.encoded_bytes, records))


class Calibrator:
    def __init__(
        self,
        backend: Backend,
        samples: Sequence[Leaves],
        metric: Metric | None,
        tick: Callable[[int], None] = lambda steps: None,
        served_at: str = FLOAT32,
        named: Sequence[Codec] = (),
    ) -> None:
        """`tick` is told of progress, which ends at one pass over the samples per cut, and two more.

        `served_at` is a server's `--precision`, which is tried besides the drafts of each backend.
        The `named` codecs are tried besides the usual ones.
        """
        bundle = self._bundle = backend.bundle
        self._backend, self._served_at, self._tick = copy.copy(backend), served_at, tick
        self._named, self._fitted_on = named, set[int]()
        self.why_unfitted = "No value at these cuts has both a gradient and enough samples for its size."
        self._found = Calibration(
            fingerprint=bundle.fingerprint, metric="none", samples=len(samples), trials=[]
        )
        on_gpu = [
            one.with_calibration(self._found) for one in (backend, *backend.peers) if one.device != "cpu"
        ]
        self._drafters = {
            precision: one
            for one in (*usable_backends(bundle, "cpu", self._found), *on_gpu)
            for precision in one.calibrate(samples)
            if precision != served_at or one in on_gpu
        }
        # Inner cuts are tried only at the precision that is quickest on a machine like this one.
        quickest = [
            precision
            for precision in (INT7, INT8)
            if (one := self._drafters.get(precision)) and precision in one.draft_precisions
        ]
        self._inner = (quickest[:1] or list(self._drafters)[:1]) + [FLOAT16] * bool(on_gpu)
        # A sample on each core is quicker than all cores on each sample, and the codecs then run in parallel too.
        self._workers = backend.threads if backend.compiles else 1
        for one in {self._backend, *self._drafters.values()}:
            one.threads //= self._workers
        whole = self._backend.part(bundle.inputs, bundle.graph.outputs)

        def answer(leaves: Leaves) -> Any:
            return unflatten(
                bundle.manifest.signature.result, _on_cpu(whole(leaves, [leaf.shape for leaf in leaves]))
            )

        first, meaning = answer(samples[0]), bundle.manifest.meaning
        self.metric, main = metric_for(meaning, first, metric), main_tensor(first, meaning)
        self._margins, self._scores = np.zeros((0, 1)), None
        if self.metric == "top1" and len(outputs := flatten(first)[0]) == len(bundle.graph.outputs):
            self._scores = next(index for index, leaf in enumerate(outputs) if leaf is main)
        # Each with its smallest margin and its class scores. Other results can be too large to keep.
        self._samples: list[tuple[float, Leaves, Any]] = [(0.0, leaves, None) for leaves in samples]
        if self.metric == "top1":
            scores: list[Any] = []
            for result in self._in_order(answer, samples):
                scores.append(main_tensor(result, meaning))
                tick(1)
            margins = list(map(margins_of, scores))
            self._margins = np.concatenate(margins)
            self._found.close_margin = short(np.quantile(self._margins[:, 0], CLOSE_SHARE))
            smallest = (float(rows.min()) for rows in margins)
            self._samples = sorted(zip(smallest, samples, scores, strict=True), key=lambda sample: sample[0])
        else:
            tick(len(samples))
        traits = [
            input_traits(leaves) + (score_traits(main) if self._scores is not None else [])
            for _, leaves, main in self._samples
        ]
        if len(set(map(len, traits))) == 1:
            self._found.traits = [
                (short(np.mean(one)), short(np.std(one))) for one in zip(*traits, strict=True)
            ]
        if self.metric == "boxes":
            self._named = [*named, CODECS["jpeg75"]]  # sure boxes survive it, and no fitted rate beats it
            self._found.sure_score = sure_score(
                found
                for output in self._in_order(answer, samples[:: len(samples) // _SCORED_SAMPLES + 1])
                for found in detections_in(output, meaning)
            )

    def run(self, cuts: Sequence[Cut]) -> Calibration:
        """At `cuts`, and with all of the model on the device at each lower precision. It writes the fits' files."""
        cuts, trials = sorted([*cuts, self._bundle.cut(OUTPUT)], key=lambda cut: len(cut.device)), []
        for start in range(0, len(cuts) if self.metric != "none" else 0, _CUTS_AT_ONCE):
            moments = self._gather(group := cuts[start : start + _CUTS_AT_ONCE])
            trials += [trial for cut in group for trial in self._try(cut, moments)]
        # At an inner cut, a lower precision at fewer ends has the figures of both, whose noise is the same and more.
        trials += [
            trial.model_copy(update={"precisions": one})
            for trial in trials
            if trial.precisions.device == trial.precisions.server != FLOAT32
            for one in (
                Precisions(device=trial.precisions.device),
                Precisions(server=trial.precisions.server),
                *[Precisions()] * (trial.codec in _COARSEST_CODECS),
            )
        ]
        found, used = self._found, {precision for trial in trials for precision in trial.precisions}
        return Calibration(
            fingerprint=found.fingerprint,
            metric=self.metric,
            samples=found.samples,
            trials=trials,
            ranges=found.ranges if {INT8, INT7} & used else {},
            answers={precision: answers for precision, answers in found.answers.items() if precision in used},
            scores=self._scores,
            rows=len(self._margins),
            close_margin=found.close_margin,
            traits=found.traits,
            sure_score=found.sure_score,
            fits=found.fits,
            work=found.work,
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

    def _parts(self, cut: Cut) -> tuple[dict[str, Part], dict[str, Part]]:
        """The heads and the tails, by precision."""
        bundle, shapes = self._bundle, [leaf.shape for leaf in self._bundle.example_inputs()]
        heads = {FLOAT32: self._backend.part(bundle.inputs, cut.head_values)}
        served_at = dict.fromkeys([FLOAT32, FLOAT32 if cut.local else self._served_at])
        tails = {
            precision: self._backend.part(cut.crossing, cut.returned, precision) for precision in served_at
        }
        for precision, backend in self._drafters.items():
            if cut.key not in (INPUT, OUTPUT) and precision not in self._inner:
                continue
            head = backend.part(bundle.inputs, cut.head_values, precision)
            tail = backend.part(cut.crossing, cut.returned, precision)
            if head.engine_for(shapes).precision == precision:
                heads[precision] = head
                self._found.answers.setdefault(precision, {})[cut.key] = answer_of(
                    bundle, heads[FLOAT32], head
                )
            if tail.engine_for(shapes).precision == precision:
                tails[precision] = tail
        return heads, tails

    def _lossy_codecs(self, cut: Cut, head: Part, fits: Fits) -> list[list[str]]:
        """Those to try in float32, and those to try at a lower precision."""
        if cut.local:
            return [[], []]
        leaves = self._samples[0][1]
        crossing = head(leaves, [leaf.shape for leaf in leaves])[: len(cut.crossing)]
        is_image = all(
            codecs.encode(to_array(leaf), codecs.PIXELS).get("codec") == "pixels" for leaf in crossing
        )
        table, rival = (_IMAGE_CODECS, CODECS["jpeg90"]) if is_image else (_FEATURE_CODECS, CODECS["q5"])
        ours, theirs = (over_the_wire(crossing, one, fits)[1] for one in (RATES[0], rival))
        usual = table["unfitted" if not fits else "ahead" if ours < theirs else "close"]
        named = [
            one.name
            for one in self._named
            if not (
                one.exact or one is FITTED or (one.for_images and not is_image) or (one in RATES and not fits)
            )
        ]
        return [list(dict.fromkeys([*names.split(), *named])) for names in usual]

    def _mixes(
        self, cut: Cut, heads: Mapping[str, Part], tails: Mapping[str, Part], fits: Fits
    ) -> Iterator[Mix]:
        fine, coarse = self._lossy_codecs(cut, heads[FLOAT32], fits)
        both = (heads.keys() & tails.keys()) - {FLOAT32}
        for precisions in (Precisions(device, server) for device in heads for server in tails):
            if both & {*precisions} and FLOAT32 in precisions:
                continue
            given = _COARSEST_CODECS if both and precisions == Precisions() else ()
            yield from [(RAW, precisions)] * (precisions != Precisions())
            names = coarse if self._drafters.keys() & {*precisions} else fine
            yield from ((CODECS[name], precisions) for name in names if name not in given)

    def _gather(self, cuts: Sequence[Cut]) -> dict[Crossing, Moments]:
        """From a third of the samples at most. Those of a classifier are its surest, which show a trial least."""
        count, bundle = len(self._samples), self._bundle
        size = max(1, *(leaf.numel() for leaf in self._samples[0][1]))
        wanted = min(max(_FITTING_SAMPLES, _FITTING_VALUES // size), count // 3)
        first = count - count // 3 if self.metric == "top1" else 1
        self._fitted_on = set(np.linspace(first, count - 1, wanted).round().astype(int).tolist())
        samples = [self._samples[index][1] for index in sorted(self._fitted_on)]
        device = self._backend.device if self._backend.device.startswith("cuda") else "cpu"
        try:
            return gather(bundle, cuts, samples, self.metric, device)
        except (RuntimeError, MemoryError) as error:
            self.why_unfitted = f"torch gives no gradient of {bundle.name} ({one_line(error)})."
            return {}

    def _fit(self, cut: Cut, head: Part, tail: Part, moments: Sequence[Moments | None]) -> Fits:
        """Its steps are set by the errors of the upload alone, since a large reply's rounding would hide those."""
        meaning, close_margin = self._bundle.manifest.meaning, self._found.close_margin
        others = (one for index, one in enumerate(self._samples) if index not in self._fitted_on)

        def error_on(sample: tuple[float, Leaves, Any]) -> Callable[[Fits, Codec], float]:
            _, leaves, scores = sample
            shapes = [leaf.shape for leaf in leaves]
            made = dict(zip(cut.head_values, _on_cpu(head(leaves, shapes)), strict=True))

            def answer(fits: Fits, codec: Codec) -> Any:
                received, _ = over_the_wire([made[value] for value in cut.crossing], codec, fits)
                return self._result(cut, made, _on_cpu(tail(received, shapes)))

            exact = answer((), RAW) if scores is None else scores
            return lambda *way: output_error(self.metric, meaning, close_margin, exact, answer(*way))

        errors = list(self._in_order(error_on, islice(others, _STEP_SAMPLES)))

        def error_of(fits: Fits, rate: Codec) -> float:
            return fmean(self._in_order(lambda error: error(fits, rate), errors))

        return fit_cut(moments, self.metric, error_of)

    def _tally(self) -> Tally:
        meaning = self._bundle.manifest.meaning
        if self.metric == "boxes":
            return BoxTally(meaning, self._found.sure_score)
        return FlipTally(self._margins, meaning) if self.metric == "top1" else MeanTally(self.metric, meaning)

    def _try(self, cut: Cut, moments: dict[Crossing, Moments]) -> Iterator[Trial]:
        bundle, (heads, tails) = self._bundle, self._parts(cut)
        own = [moments.pop((cut.key, value), None) for value in cut.crossing]
        fits = self._fit(cut, heads[FLOAT32], tails[FLOAT32], own) if any(own) else ()
        example_bytes = sum(bundle.info(value).size_bytes for value in bundle.inputs)
        tallies: dict[Mix, Tally] = {mix: self._tally() for mix in self._mixes(cut, heads, tails, fits)}
        sizes: dict[Mix, list[tuple[float, float]]] = {mix: [] for mix in tallies}

        def undecided(index: int) -> list[Mix]:
            """The fitted codec is never judged by a sample that it was fitted on."""
            return [
                mix
                for mix, tally in tallies.items()
                if not (tally.useless() or tally.settled(self._samples[index][0]))
                and not (isinstance(mix[0], Fitted) and index in self._fitted_on)
            ]

        def try_sample(job: tuple[Leaves, Any, list[Mix]]) -> tuple[Any, dict[Mix, Outcome]]:
            leaves, reference, active = job
            run = self._sample_runner(cut, heads, tails, fits, leaves)
            if reference is None and active:
                reference = run((RAW, Precisions()))[0]
            return reference, {mix: run(mix) for mix in active}

        jobs = (
            (leaves, reference, undecided(index))
            for index, (_, leaves, reference) in enumerate(self._samples)
        )
        for index, (reference, outcomes) in enumerate(self._in_order(try_sample, jobs)):
            self._tick(1)
            # The planner's sizes are the example's.
            scale = example_bytes / max(sum(leaf.nbytes for leaf in self._samples[index][1]), 1)
            # Asked again, so that the number of cores does not change the result.
            for mix in outcomes.keys() & undecided(index):
                result, sent_bytes, reply_bytes = outcomes[mix]
                tallies[mix].add(reference, result)
                sizes[mix].append((sent_bytes * scale, reply_bytes * scale))
        for (codec, precisions), tally in tallies.items():
            if not tally.useless():
                (sent, reply), estimate = np.mean(sizes[codec, precisions], axis=0), tally.estimate()
                if isinstance(codec, Fitted) and cut.key not in self._found.fits:
                    self._found.fits[cut.key] = [halves and store(bundle, halves) for halves in fits]
                    self._found.work[cut.key] = {
                        one.name: work_at(bundle, cut, fits, one.rate) for one in RATES
                    }
                yield Trial(
                    cut=cut.key,
                    codec=codec.name,
                    sent_bytes=round(sent),
                    reply_bytes=round(reply),
                    precisions=precisions,
                    **estimate._replace(checks=estimate.checks if self._scores is not None else ())._asdict(),
                )

    def _sample_runner(
        self, cut: Cut, heads: Mapping[str, Part], tails: Mapping[str, Part], fits: Fits, leaves: Leaves
    ) -> Callable[[Mix], Outcome]:
        """Runs one sample through any mix. Each head and each message is computed once."""
        shapes = [leaf.shape for leaf in leaves]

        @cache
        def made(precision: str) -> dict[Any, Any]:
            return dict(zip(cut.head_values, _on_cpu(heads[precision](leaves, shapes)), strict=True))

        @cache
        def sent(precision: str, codec: Codec) -> tuple[list[Any], int]:
            return over_the_wire([made(precision)[value] for value in cut.crossing], codec, fits)

        def run(mix: Mix) -> Outcome:
            codec, (device, server) = mix
            received, sent_bytes = sent(device, codec)
            returned, reply_bytes = _received(
                [codecs.encode_reply(to_array(leaf), codec) for leaf in tails[server](received, shapes)]
            )
            return self._result(cut, made(device), returned), sent_bytes, reply_bytes

        return run

    def _result(self, cut: Cut, made: dict[Any, Any], returned: Sequence[Any]) -> Any:
        values = made | dict(zip(cut.returned, returned, strict=True))
        return unflatten(
            self._bundle.manifest.signature.result, [values[value] for value in self._bundle.graph.outputs]
        )


def _on_cpu(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
