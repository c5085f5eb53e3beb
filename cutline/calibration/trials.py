"""Tries each mix of a codec and precisions at each cut, and tallies its agreement on the samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cutline.calibration.agreement import Metric
from cutline.calibration.fits import Fitter
from cutline.calibration.mixes import COARSEST_CODECS, Drafters, Leaves, Mix, Outcome
from cutline.calibration.reference import Reference, Sample
from dag.engines.backend import Backend
from dag.graph.cuts import Cut
from dag.graph.nodes import OUTPUT
from shared.calibration import FLOAT32, INT7, INT8, Calibration, Precisions, Trial
from shared.codecs import CODECS, RAW, Codec, Fitted

_CUTS_AT_ONCE = 16  # that share their backward passes. Each of their values holds up to 17 MB of sums.


class Calibrator:
    """Makes a bundle's calibration from samples.

    `tick` is told of progress, which ends at one pass over the samples for each cut, and two more.
    A server's `--precision`, `served_at`, and the `named` codecs are tried besides the usual ones.
    """

    def __init__(
        self,
        backend: Backend,
        samples: Sequence[Leaves],
        metric: Metric | None,
        tick: Callable[[int], None] = lambda steps: None,
        served_at: str = FLOAT32,
        named: Sequence[Codec] = (),
    ) -> None:
        self._bundle, self._tick, self._drafters = backend.bundle, tick, Drafters(backend, samples, served_at)
        self._reference, self._found = Reference(self._drafters, samples, metric, tick), self._drafters.found
        self.fitter = Fitter(backend, self._reference, self._found)
        # A detector's sure boxes survive jpeg75, and no fitted rate beats it.
        self._named = [*named, CODECS["jpeg75"]] if self._found.metric == "boxes" else named

    def run(self, cuts: Sequence[Cut]) -> Calibration:
        """Tries these cuts, and the whole model on the device at each lower precision. It writes the fits' files."""
        cuts, trials = sorted([*cuts, self._bundle.cut(OUTPUT)], key=lambda cut: len(cut.device)), []
        for start in range(0, len(cuts) if self._found.metric != "none" else 0, _CUTS_AT_ONCE):
            self.fitter.gather(group := cuts[start : start + _CUTS_AT_ONCE])
            trials += [trial for cut in group for trial in self._try(cut)]
        # A lower precision at both ends errs more than at one, so its figures are safe for those mixes too.
        trials += [
            trial.model_copy(update={"precisions": one})
            for trial in trials
            if trial.precisions.device == trial.precisions.server != FLOAT32
            for one in (
                Precisions(device=trial.precisions.device),
                Precisions(server=trial.precisions.server),
                *[Precisions()] * (trial.codec in COARSEST_CODECS),
            )
        ]
        found, used = self._found, {precision for trial in trials for precision in trial.precisions}
        ranges = found.ranges if {INT8, INT7} & used else {}
        answers = {precision: one for precision, one in found.answers.items() if precision in used}
        return Calibration.model_validate(
            dict(found) | {"trials": trials, "ranges": ranges, "answers": answers}
        )

    def _try(self, cut: Cut) -> Iterator[Trial]:
        bundle, samples, sides = self._bundle, self._reference.samples, self._drafters.sides(cut)
        fits = self.fitter.fit(sides)
        example_bytes = sum(bundle.info(value).size_bytes for value in bundle.inputs)
        mixes = self._drafters.mixes(sides, fits, samples[0].leaves, self._named)
        tallies = {mix: self._reference.tally() for mix in mixes}
        sizes: dict[Mix, list[tuple[float, float]]] = {mix: [] for mix in tallies}

        def undecided(index: int) -> list[Mix]:
            """Lists the mixes that need this sample. The fitted codec is never judged by one that it was fitted on."""
            return [
                mix
                for mix, tally in tallies.items()
                if not (tally.useless() or tally.settled(samples[index].margin))
                and not (isinstance(mix[0], Fitted) and index in self.fitter.used)
            ]

        def try_sample(job: tuple[Sample, list[Mix]]) -> tuple[Any, dict[Mix, Outcome]]:
            (leaves, _, exact), active = job
            run = sides.runner(leaves)
            if exact is None and active:
                exact = run((RAW, Precisions()), fits)[0]
            return exact, {mix: run(mix, fits) for mix in active}

        jobs = ((sample, undecided(index)) for index, sample in enumerate(samples))
        for index, (exact, outcomes) in enumerate(self._reference.in_order(try_sample, jobs)):
            self._tick(1)
            # Sizes are scaled to the example's input, which the planner starts from.
            scale = example_bytes / max(sum(leaf.nbytes for leaf in samples[index].leaves), 1)
            # The tallies are asked again, so that the number of cores does not change the result.
            for mix in outcomes.keys() & undecided(index):
                result, sent_bytes, reply_bytes = outcomes[mix]
                tallies[mix].add(exact, result)
                sizes[mix].append((sent_bytes * scale, reply_bytes * scale))
        for (codec, precisions), tally in tallies.items():
            if not tally.useless():
                (sent, reply), estimate = np.mean(sizes[codec, precisions], axis=0), tally.estimate()
                if isinstance(codec, Fitted) and cut.key not in self._found.fits:
                    self.fitter.store(cut, fits)
                checks = estimate.checks if self._found.scores is not None else ()
                yield Trial(
                    cut=cut.key,
                    codec=codec.name,
                    sent_bytes=round(sent),
                    reply_bytes=round(reply),
                    precisions=precisions,
                    **estimate._replace(checks=checks)._asdict(),
                )
