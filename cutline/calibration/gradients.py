"""Finds the gradient of a model's answer at every cut, with one backward pass for each sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cutline.calibration.agreement import Metric
from dag.bundle.reader import Bundle
from dag.engines.pickles import bundle_layer
from dag.engines.walker.walk import call_layer, is_dense
from dag.graph.cuts import Cut
from dag.graph.nodes import Value
from dag.graph.structure import unflatten
from dag.tasks.scores import main_tensor

_BEST_SCORES = 4

Crossing = tuple[str, Value]  # a cut, and a value that crosses it


def _is_float(leaf: Any) -> bool:
    return is_dense(leaf) and leaf.is_floating_point()


class Gradients:
    """Runs the bundle's layers in torch with gradients on. A layer that has no derivative raises torch's own error."""

    def __init__(self, bundle: Bundle, cuts: Sequence[Cut], metric: Metric, device: str) -> None:
        graph = bundle.graph
        self._bundle, self._metric, self._device = bundle, metric, device
        self._layers = {
            node: bundle_layer(bundle, *bundle.layer_files([node])).to(device)
            for node in graph.between(bundle.inputs, graph.outputs)
        }
        # A codec's error reaches only the server's layers, so the device's own uses of a value do not count.
        self._readers = {
            (cut.key, value): [
                node for node in self._layers if value in graph.args[node] and node not in cut.device
            ]
            for cut in cuts
            for value in cut.crossing
        }
        self._watched = {(value, node) for (_, value), nodes in self._readers.items() for node in nodes}
        self._chance = torch.Generator().manual_seed(0)

    def of(self, leaves: Sequence[torch.Tensor]) -> Iterator[tuple[Crossing, np.ndarray, np.ndarray]]:
        """Yields each crossing value that has a gradient for this sample, with its array and that gradient."""
        bundle, shapes = self._bundle, [leaf.shape for leaf in leaves]
        values = {
            value: leaf.to(self._device, copy=True) for value, leaf in zip(bundle.inputs, leaves, strict=True)
        }
        reads: dict[tuple[Value, str], torch.Tensor] = {}
        for node, layer in self._layers.items():
            args = bundle.graph.args[node]
            for value in args:
                if (value, node) in self._watched and _is_float(values[value]):
                    reads[value, node] = values[value].clone().requires_grad_()
            results = call_layer(layer, [reads.get((value, node), values[value]) for value in args], shapes)
            values.update(((node, index), result) for index, result in enumerate(results))
        mix = self._mix([values[value] for value in bundle.graph.outputs])
        found = dict(
            zip(reads, torch.autograd.grad(mix, list(reads.values()), allow_unused=True), strict=True)
        )
        for (cut, value), nodes in self._readers.items():
            if parts := [part for node in nodes if (part := found.get((value, node))) is not None]:
                pair = values[value], torch.stack(parts).sum(0)
                array, gradient = (one.float().numpy(force=True) for one in pair)
                yield (cut, value), array, gradient

    def _mix(self, outputs: list[Any]) -> Any:
        """Returns a random mix of what the metric reads: the gaps between the best scores, or else every output."""
        if self._metric in ("top1", "pixels"):
            manifest = self._bundle.manifest
            scores = main_tensor(unflatten(manifest.signature.result, outputs), manifest.meaning)
            best = scores.topk(min(_BEST_SCORES, scores.shape[1]), 1).values
            outputs = [best - best.mean(1, keepdim=True) if best.shape[1] > 1 else best]
        return sum(
            (
                (leaf * torch.randn(leaf.shape, generator=self._chance).to(leaf)).sum()
                / leaf.detach().norm().clamp(1e-12)
                for leaf in filter(_is_float, outputs)
            ),
            torch.zeros((), device=self._device),
        )
