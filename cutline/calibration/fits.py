"""Fits the codec `fitted`, which is weighted transform coding whose weights are the model's gradients."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch

from cutline.calibration.gradients import Crossing, Gradients
from cutline.calibration.mixes import Fits, Halves, Sides
from cutline.calibration.reference import Reference, Sample
from cutline.files.outputs import save
from dag.bundle.manifest import FITS
from dag.bundle.reader import Bundle
from dag.engines.backend import Backend
from dag.graph.cuts import Cut
from dag.graph.nodes import Value
from dag.graph.sizes import evaluate
from dag.profiling.codecs import fitted_work
from dag.tasks.agreement import agreement
from dag.tasks.detections import detections_in
from dag.tasks.scores import main_tensor
from shared.calibration import Calibration, Fit, Precisions
from shared.codecs import RATES, RAW, Codec
from shared.codecs.transforms import PROBES, WEAK, Shape, Transform, block_counts, to_blocks
from shared.errors import one_line

_WIDEST_BLOCK, _WIDEST_PATCH = 1024, 8  # values in a block, and the side beyond which a patch gains nothing
_FEWEST_BLOCKS = 3  # over all samples, for each value in a block
_FLOOR = 0.005  # of the mean weight, for the directions in which no gradient was seen
_FIRST_LOSS = 0.003  # of the weighted variance, where the search for the step starts
_SEARCHES, _NEAR, _FARTHEST = 4, 2, 6  # factors between the error that is wanted and the one that was found
# The error that the finest rate aims at, in the units of `Fitter._error`. Each further rate's grows by a factor.
_FINEST_ERRORS = {"top1": 0.035, "pixels": 0.003, "boxes": 0.015, "labels": 0.004, "l2": 0.004}
_ERROR_GROWTH, _POWERS = 1.9, (0.6, 1.5)  # an error grows as some power of the step between these
_BEST = 6  # scores or boxes, whose changes are averaged
_FITTING_SAMPLES, _FITTING_VALUES = 32, 4096  # a fit wants as many of both, so it takes more of short texts
_STEP_SAMPLES = 6  # are enough to show how large an error a fit's step makes


def block_for(bundle: Bundle, value: Value, samples: int) -> Shape | None:
    """Returns the shape of a value's blocks, each all channels of a token or a patch. None if the samples are too few."""
    sizes, shapes = bundle.info(value).shape, [leaf.shape for leaf in bundle.example_inputs()]
    if len(sizes) < 2 or None in sizes:
        return None
    shape, is_fixed = [evaluate(size, shapes) for size in sizes], [isinstance(size, int) for size in sizes]
    is_last = is_fixed[-1] and (len(shape) < 4 or not is_fixed[-2] or shape[-3] == shape[-2] != shape[-1])
    channels = len(shape) - 1 if is_last and shape[-1] <= _WIDEST_BLOCK else 1
    is_tokens = len(shape) < 4 and channels == len(shape) - 1
    sides = [] if is_tokens else [axis for axis in range(1, len(shape)) if axis != channels][-2:]
    # A patch lines up with those that the next strided layer reads.
    later = (
        [evaluate(size, shapes) for size in info.shape]
        for node in bundle.graph.between([value], bundle.graph.outputs)
        if bundle.graph.position[node] > bundle.graph.position[value[0]]
        for info in bundle.manifest.nodes[node].outputs
        if channels == 1 and len(info.shape) == len(shape) and None not in info.shape
    )
    patch = next((round(shape[-1] / one[-1]) for one in later if 0 < one[-1] < shape[-1]), 1)
    while patch < _WIDEST_PATCH:
        patch *= 2
    while patch and is_fixed[channels]:
        block = tuple(
            size if axis == channels else patch if axis in sides else 1 for axis, size in enumerate(shape)
        )
        seen = samples * math.prod(block_counts(tuple(shape), block))
        if PROBES < math.prod(block) <= min(_WIDEST_BLOCK, seen / _FEWEST_BLOCKS):
            return block
        patch //= 2
    return None


class Moments:
    """The sums over one value's blocks, and over their gradients, from which its transforms are made."""

    def __init__(self, block: Shape) -> None:
        size = math.prod(block)
        self.block, self.blocks, self.shares = block, 0, list[float]()
        self._origin = np.zeros((size, 1), np.float32)  # near the mean, so that float32 products lose nothing
        self._sum = np.zeros((size, 1))
        self._products, self._weights = np.zeros((2, size, size))

    def add(self, array: np.ndarray, gradient: np.ndarray, cut_energy: float) -> None:
        """Adds one sample. `cut_energy` is the sum of squares of its gradients, over every value that crosses the cut."""
        columns, gradients = to_blocks(array, self.block), to_blocks(gradient, self.block)
        lengths = np.linalg.norm(gradients, axis=0)
        if not (lengths.any() and np.abs(columns).max() < 1e15):
            return
        self._origin = self._origin if self.blocks else columns.mean(1, keepdims=True)
        # A few blocks have nearly all of the gradient, so each is scaled to count about as much.
        columns, gradients = columns - self._origin, gradients / (lengths + 0.1 * lengths.mean())
        self._sum += columns.sum(1, keepdims=True)
        self._products += columns @ columns.T
        self._weights += gradients @ gradients.T
        self.blocks += len(lengths)
        self.shares.append(float(lengths @ lengths) / cut_energy)

    @cached_property
    def _basis(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the components' rows, their spreads from the largest, and the blocks' covariance.

        An error of one size in any of these components, of any value at the cut, moves the answer as much.
        """
        centre = self._sum / self.blocks
        covariance = self._products / self.blocks - centre @ centre.T
        weights, axes = np.linalg.eigh(self._weights / self._weights.trace())
        root = axes * np.sqrt((weights.clip(0) + _FLOOR / len(weights)) * sum(self.shares) / self.blocks)
        variances, turn = np.linalg.eigh(root.T @ covariance @ root)
        return (root @ turn).T[::-1], np.sqrt(variances[::-1].clip(0)), covariance

    @property
    def spreads(self) -> np.ndarray:
        return self._basis[1]

    def halves(self, step: float, growth: float = 2) -> Halves:
        """Returns the encoder and the decoder of the components that matter at this step, rounded as they are stored."""
        (rows, spreads, covariance), mean = self._basis, self._origin + self._sum / self.blocks
        rows, spreads = rows / step, spreads / step
        kept = max(int((spreads > WEAK).sum()), 1)
        signs = np.random.default_rng(0).choice([-1, 1], (PROBES, len(rows) - kept))
        matrix = np.vstack([rows[:kept], signs @ rows[kept:]])
        spreads = np.append(spreads[:kept], [np.linalg.norm(spreads[kept:])] * PROBES)
        key = hashlib.sha256(matrix.tobytes() + mean.tobytes()).digest()[:8]
        encoder = Transform.from_bytes(Transform(key, self.block, mean, spreads, matrix, growth).to_bytes())
        # The least-squares inverse of the rounded encoder.
        cross = encoder.matrix[:kept] @ covariance
        inverse = np.linalg.solve(cross @ encoder.matrix[:kept].T + 1e-6 * np.eye(kept), cross)
        return encoder, Transform.from_bytes(
            replace(encoder, spreads=spreads[:kept], matrix=inverse).to_bytes()
        )


class Fitter:
    """Fits the codec at each cut. `obstacle` says why there may be no fit, and `used` has the samples' indices."""

    def __init__(self, backend: Backend, reference: Reference, found: Calibration) -> None:
        self._bundle, self._reference, self._found = backend.bundle, reference, found
        self._device = backend.device if backend.device.startswith("cuda") else "cpu"
        self._moments: dict[Crossing, Moments] = {}
        self.obstacle = "No value at these cuts has both a gradient and enough samples for its size."
        # It takes a third of the samples at most. A classifier's are its surest, which a trial learns least from.
        count, size = len(reference.samples), max(1, *(leaf.numel() for leaf in reference.samples[0].leaves))
        wanted = min(max(_FITTING_SAMPLES, _FITTING_VALUES // size), count // 3)
        first = count - count // 3 if found.metric == "top1" else 1
        self.used = set(np.linspace(first, count - 1, wanted).round().astype(int).tolist())

    def gather(self, cuts: Sequence[Cut]) -> None:
        """Sums the moments of each value that crosses these cuts, with one backward pass for each sample."""
        crossings = ((cut.key, value) for cut in cuts for value in cut.crossing)
        blocks = {crossing: block_for(self._bundle, crossing[1], len(self.used)) for crossing in crossings}
        if not (moments := {crossing: Moments(block) for crossing, block in blocks.items() if block}):
            return
        try:
            with torch.inference_mode(False), torch.enable_grad(), np.errstate(all="ignore"):
                gradients = Gradients(self._bundle, cuts, self._found.metric, self._device)
                for index in sorted(self.used):
                    every = gradients.of(self._reference.samples[index].leaves)
                    found = [one for one in every if one[0] in moments and np.isfinite(one[2]).all()]
                    for crossing, array, gradient in found:
                        at_cut = (other for (cut, _), _, other in found if cut == crossing[0])
                        moments[crossing].add(array, gradient, sum(float(np.vdot(g, g)) for g in at_cut))
            self._moments = {
                at: one for at, one in moments.items() if one.blocks > math.prod(one.block) and one.spreads[0]
            }
        except (RuntimeError, MemoryError) as error:
            self.obstacle = f"torch gives no gradient of {self._bundle.name} ({one_line(error)})."

    def fit(self, sides: Sides) -> Fits:
        """Fits the codec to each value at a cut, and picks the steps that give each rate its target error in the answer."""
        moments = [self._moments.pop((sides.cut.key, value), None) for value in sides.cut.crossing]
        if not (fitted := list(filter(None, moments))):
            return ()
        others = [one for index, one in enumerate(self._reference.samples) if index not in self.used]

        def error_on(sample: Sample) -> Callable[[Fits, Codec], float]:
            """Returns a function that measures a fit's error on a sample. Its reply is exact, to add no other error."""
            run = sides.runner(sample.leaves)
            exact = run((RAW, Precisions()))[0] if sample.scores is None else sample.scores
            return lambda fits, rate: self._error(exact, run((rate, Precisions()), fits, RAW)[0])

        errors = list(self._reference.in_order(error_on, others[:_STEP_SAMPLES]))

        def error_of(fits: Fits, rate: Codec) -> float:
            return fmean(self._reference.in_order(lambda error: error(fits, rate), errors))

        energy = sum(one.blocks * float(one.spreads @ one.spreads) for one in fitted)
        step = math.sqrt(12 * _FIRST_LOSS * energy / sum(one.blocks * len(one.spreads) for one in fitted))
        excess = 1.0
        for _ in range(_SEARCHES):
            step /= excess
            fits = tuple(one.halves(step) if one else None for one in moments)
            finest = error_of(fits, RATES[0])
            excess = min(max(finest / _FINEST_ERRORS[self._found.metric], 1 / _FARTHEST), _FARTHEST)
            if 1 / _NEAR < excess < _NEAR:
                break
        octaves = math.log2((error_of(fits, RATES[-1]) + 1e-12) / (finest + 1e-12))
        root = 1 / float(np.clip(octaves / (len(RATES) - 1), *_POWERS))
        return tuple(one.halves(step / excess**root, _ERROR_GROWTH**root) if one else None for one in moments)

    def _error(self, exact: Any, other: Any) -> float:
        """Returns how far an answer has moved, by a figure that grows smoothly with a codec's step."""
        metric, meaning = self._found.metric, self._reference.meaning
        if metric == "top1":
            ours, theirs = (main_tensor(one, meaning).double() for one in (exact, other))
            changes = (theirs - ours).gather(1, ours.topk(min(_BEST, ours.shape[1])).indices)
            return float(changes.diff().abs().nan_to_num(0).mean()) / max(self._found.close_margin, 1e-30)
        if metric == "boxes":
            found = (detections_in(one, meaning, 0.01)[0] for one in (exact, other))
            ours, theirs = (np.append(one.scores, np.zeros(_BEST))[:_BEST] for one in found)
            return float(np.abs(ours - theirs).mean())
        return 1 - agreement(metric if metric == "pixels" else "l2", meaning, exact, other)

    def store(self, cut: Cut, fits: Fits) -> None:
        """Writes a cut's fits into the bundle, and adds their names and each rate's work to the calibration."""
        self._found.fits[cut.key] = [halves and _write(self._bundle, halves) for halves in fits]
        sizes, work = [self._bundle.info(value).size_bytes for value in cut.crossing], {}
        for codec in RATES:  # a value with no fit is sent exactly, which counts as the usual work
            each = [fitted_work(halves[0].at_rate(codec.rate)) if halves else 1 for halves in fits]
            work[codec.name] = round(float(np.average(each, weights=sizes)), 2)
        self._found.work[cut.key] = work


def _write(bundle: Bundle, halves: Halves) -> Fit:
    files = [half.to_bytes() for half in halves]
    encoder, decoder = digests = [hashlib.sha256(data).hexdigest() for data in files]
    for digest, data in zip(digests, files, strict=True):
        save(bundle.folder / FITS / digest, data)
    return Fit(encoder=encoder, decoder=decoder, encoder_bytes=len(files[0]))


def remove_unused(bundle: Bundle, calibration: Calibration) -> None:
    """Deletes the files of earlier calibrations."""
    used = {digest for fit in calibration.every_fit for digest in (fit.encoder, fit.decoder)}
    for path in (bundle.folder / FITS).glob("[0-9a-f]" * 64):
        if path.name not in used:
            path.unlink(missing_ok=True)
