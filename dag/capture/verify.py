"""Checks a written bundle against the original model, and measures its values on the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dag.bundle.calls import has_shape
from dag.bundle.reader import Bundle
from dag.capture import probes
from dag.capture.example import Case, Example, Leaves
from dag.capture.probes import shapes_of
from dag.engines.backend import Part
from dag.engines.walker import WalkerBackend
from dag.graph.nodes import INPUT, Value
from dag.graph.sizes import Expression, Shapes
from dag.graph.structure import tensors_in, unflatten
from dag.profiling.codecs import measure
from dag.pytorch.compare import difference, leaf_difference
from dag.pytorch.tensors import to_array
from shared.errors import CaptureError, LayerFailed

_BATCH = ["dim", 0, 0]


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Returns evenly spread elements of a tensor, which are enough to tell it from another without keeping it."""
    flat = tensor.detach().to_dense().reshape(-1)
    return flat[:: len(flat) // 512 | 1].clone()


def mismatch(bundle: Bundle, part: Part, case: Case, **options: Any) -> str | None:
    """Runs the whole model as `part`, and returns how its answer differs from the case's, or None."""
    try:
        leaves = part(case.leaves, shapes_of(case.leaves), **options)
    except LayerFailed as error:
        return str(error)
    return difference(case.answer, unflatten(bundle.manifest.signature.result, leaves))


class Verifier:
    """Runs the layers as they were written, and corrects the manifest in place where it promised too much."""

    def __init__(self, bundle: Bundle, example: Example) -> None:
        self._bundle, self._manifest, self._example = bundle, bundle.manifest, example
        self._walker = WalkerBackend(bundle).walker(bundle.inputs, bundle.graph.outputs)
        self.cases: list[Case] = []

    def check(self, branches: list[Expression], keeps_batch: bool) -> None:
        """Raises CaptureError if the layers differ from the model on the example, or on other values and sizes.

        `branches` are the model's own tests of sizes, which are never relaxed.
        """
        example = self._example.leaves
        base, manifest, signature = shapes_of(example), self._manifest, self._manifest.signature

        def admit(shapes: Shapes) -> None:
            relaxed = probes.admitting_ones(signature.guards, shapes)
            signature.guards = relaxed + [branch for branch in branches if branch not in relaxed]

        def try_ones(axes: list[probes.Axis]) -> bool | None:
            """Allows size 1 on these axes if the answer is then right. Returns whether it is, or None if untested."""
            single = probes.following(manifest, base, dict.fromkeys(axes, 1))
            if single == base:
                return None
            before, verified, problem = signature.guards, len(self.cases), None
            admit(single)
            if probes.shapes_with(manifest, single, {}):
                problem = self._run(probes.varied(probes.resized(example, single), seed=5))
            if len(self.cases) > verified:
                return True
            signature.guards = before
            return False if problem else None

        admit(base)
        if probes.shapes_with(manifest, base, {}) != base:
            raise CaptureError("the graph that was traced at another size does not hold for the example")
        self._require(example, is_example=True)
        self._require(probes.varied(example, seed=1))
        if any(leaf.dtype == torch.bool for leaf in example):
            self._require(probes.padded(example))
        for shapes in probes.other_shapes(manifest, base):
            self._require(probes.varied(probes.resized(example, shapes), seed=2))
        # Size 1 is where broadcasting and squeezing change their meaning, so it is checked apart.
        free = probes.free_axes(manifest)
        for index, axis in free:
            # A trace may leave a mask's batch free of its input's, though the model takes only both at 1.
            peers = [(i, a) for i, a in free if a == axis and base[i][a] == base[index][axis]]
            together = len(peers) > 1 and try_ones(peers)
            if try_ones([(index, axis)]) is False:
                guard: Expression = ["!=", ["dim", index, axis], 1]
                if together:
                    guard = ["or", guard, ["and", *(["==", ["dim", *peer], 1] for peer in peers)]]
                signature.guards = [*signature.guards, guard]
        if keeps_batch:
            self._find_independent_rows(example)

    def _require(self, leaves: Leaves, is_example: bool = False) -> None:
        if problem := self._run(leaves, is_example):
            raise CaptureError(
                f"the captured graph differs from the model on shapes {shapes_of(leaves)}: {problem}"
            )

    def _run(self, leaves: Leaves, is_example: bool = False) -> str | None:
        """Compares one call and returns the problem, if any. Forgets each hook site that does not show its value."""

        def note(value: Any) -> dict[int, tuple[torch.Size, torch.Tensor]]:
            return {i: (t.shape, _sample(t)) for i, t in enumerate(tensors_in(value)) if not t.is_nested}

        case, seen = self._example.try_watched(leaves, note)
        if case is None:
            return "the model now refuses its own example" if is_example else None
        shapes = shapes_of(leaves)

        def observe(node: str, values: Sequence[Any]) -> None:
            for info, value in zip(self._manifest.nodes[node].outputs, values, strict=True):
                if info.dtype and not has_shape(info, value.shape, shapes):
                    raise LayerFailed(f"the layer {node!r} gave the unexpected shape {tuple(value.shape)}")
                if site := info.site:
                    shape, sample = seen.get((site[:2], site[2]), {}).get(site[3], (None, None))
                    if shape != value.shape or leaf_difference([sample], [_sample(value)], slack=5):
                        info.site = None
                if is_example:
                    measure(info, to_array(value))

        observe(INPUT, leaves)
        problem = mismatch(self._bundle, self._walker, case, observe=observe)
        if problem is None:
            self.cases.append(case)
        return problem

    def _find_independent_rows(self, example: Leaves) -> None:
        """Marks the values whose rows are the same in a batch as alone, which the server needs for batching."""
        shapes = probes.shapes_with(self._manifest, shapes_of(example), {(0, 0): 2})
        single = probes.shapes_with(self._manifest, shapes_of(example), {(0, 0): 1})
        if not (shapes and single and all(info.shape[:1] == [_BATCH] for info in self._manifest.inputs)):
            return
        rows = [probes.varied(probes.resized(example, single), seed) for seed in (3, 4)]
        rows[1] = [leaf * 1.5 if leaf.is_floating_point() else leaf for leaf in rows[1]]
        try:
            together = self._row_samples([torch.cat(pair) for pair in zip(*rows, strict=True)])
            alone = [self._row_samples(row) for row in rows]
        except LayerFailed:
            return
        for value, samples in together.items():
            self._bundle.info(value).rowwise = not leaf_difference([row[value][0] for row in alone], samples)

    def _row_samples(self, leaves: Leaves) -> dict[Value, list[torch.Tensor]]:
        samples = {}

        def observe(node: str, values: Sequence[Any]) -> None:
            for index, info in enumerate(self._manifest.nodes[node].outputs):
                if info.shape[:1] == [_BATCH] and None not in info.shape:
                    samples[node, index] = [_sample(row) for row in values[index]]

        observe(INPUT, leaves)
        self._walker(leaves, shapes_of(leaves), observe)
        return samples
