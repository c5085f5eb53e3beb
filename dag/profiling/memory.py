"""Estimates how much memory a model needs: per layer, on each side of each cut, and to train."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import psutil
import torch
from pydantic import BaseModel
from torch import nn

from dag.bundle.calls import check_shapes
from dag.bundle.reader import Bundle
from dag.engines.pickles import bundle_layer
from dag.graph.cuts import cut_names
from dag.graph.nodes import INPUT, OUTPUT, Graph
from dag.profiling.allocations import Allocations
from dag.pytorch.tensors import to_tensors
from shared.arrays import dtype_name
from shared.errors import BadOption, CaptureError, LayerFailed, require

TRAINING_ASSUMES = (
    "every weight is trained with Adam (a gradient and two moments each, in the same dtype), autograd keeps "
    "what it would in eval mode, and there is no checkpointing"
)


@dataclass(frozen=True)
class Workload:
    """How the call differs from the example. `shape` and `size` are those of the first input."""

    batch: int | None = None
    shape: Sequence[int] | None = None
    size: Sequence[int] | None = None  # the last two axes; one number for a square
    dtype: torch.dtype | None = None

    def inputs(self, example: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns stand-ins for the inputs, which store one element each. All follow the first on the axes they share."""
        old = list(example[0].shape)
        new = list(self.shape or old)
        if self.size:
            if len(self.size) > 2 or len(new) < 3:
                raise BadOption(f"--size takes an image's H or H,W. For the input {new}, use --input-shape.")
            new[-2:] = self.size[0], self.size[-1]
        if self.batch and new:
            new[0] = self.batch
        if np.prod(new, dtype=float) > 2**48:
            raise BadOption(f"An input of shape {new} fits no machine. Give a smaller batch or size.")
        shapes = [new]
        for leaf in example[1:]:
            shared = max(n for n in range(min(len(old), leaf.ndim) + 1) if list(leaf.shape[:n]) == old[:n])
            shapes.append([*new[:shared], *leaf.shape[shared:]])
        return [x.new_zeros(()).expand(shape) for x, shape in zip(example, shapes, strict=True)]


class LayerMemory(BaseModel):
    """A layer, and the cut that follows it. A side's figure is its weights plus its peak of tensors."""

    layer: str
    cut: str
    weight_bytes: int
    output_bytes: int
    live_bytes: int  # the most that activations take while this layer runs
    crossing_bytes: int
    device_bytes: int
    server_bytes: int


class Memory(BaseModel):
    input_shapes: list[list[int]]
    dtype: str
    weight_bytes: int
    activation_bytes: int  # every tensor that a pass makes, were none freed
    peak_activation_bytes: int
    peak_layer: str
    peak_bytes: int  # weights and peak activations
    training_bytes: int
    training_assumes: str = TRAINING_ASSUMES
    layers: list[LayerMemory]


def bundle_memory(bundle: Bundle, workload: Workload) -> Memory:
    """Estimates a bundle's memory from the shapes of its layers, without running them on real data."""
    if not bundle.kind.has_layers:
        raise _unknowable(f"{bundle.name} is split by replay")
    inputs = workload.inputs(to_tensors(bundle.example_inputs()))
    check_shapes(bundle.manifest, [leaf.shape for leaf in inputs])
    files = {name: node.file for name, node in bundle.manifest.nodes.items() if node.file}
    layers = ((name, bundle_layer(bundle, file)) for name, file in files.items())
    return _estimate(bundle.graph, layers, inputs, workload.dtype)


def model_memory(model: nn.Module, example: Sequence[torch.Tensor], workload: Workload) -> Memory:
    """Estimates the memory of a model in eval mode, which is traced at the workload's sizes and never run."""
    export = require("dag.capture.export", "prepare")
    from dag.capture.example import Example
    from dag.capture.lowering import lower

    inputs = workload.inputs(example)
    try:
        with torch.no_grad():
            lowered = lower(export.trace(Example(model, inputs, {}), inputs, ()), model)
    except CaptureError as error:
        shapes = [tuple(leaf.shape) for leaf in inputs]
        raise CaptureError(
            f"Cannot trace the model on an input of shape {shapes}: {str(error).rstrip('.')}. "
            "Check --size and --input-shape; a model that cannot be captured has no estimate."
        ) from error
    return _estimate(lowered.graph, lowered.layers.items(), inputs, workload.dtype)


def _unknowable(why: str) -> CaptureError:
    return CaptureError(f"{why}, so its memory does not follow from shapes. Measure it on real inputs.")


def _estimate(
    graph: Graph,
    layers: Iterable[tuple[str, nn.Module]],
    inputs: Sequence[torch.Tensor],
    dtype: torch.dtype | None,
) -> Memory:
    try:
        walk = Allocations(graph, layers, inputs, dtype)
    except LayerFailed as error:
        raise _unknowable(f"{str(error).partition(' failed: ')[0]} needs real data") from error
    steps = [INPUT, *graph.layers]
    own_weights = graph.charged_to(walk.weight_bytes)
    weights = [int(own_weights.get(node, 0)) for node in steps]
    made = dict.fromkeys(graph.args, 0)
    for (node, _), size_bytes in walk.value_bytes.items():
        made[node] += size_bytes
    crossing, total_weights = _crossing_bytes(graph, walk), sum(weights)
    head_weights, head_peaks = list(accumulate(weights)), list(accumulate(walk.peaks, max))
    tail_peaks = _tail_peaks(walk)
    rows = [
        LayerMemory(
            layer=node,
            cut=cut,
            weight_bytes=weights[step],
            output_bytes=made[node],
            live_bytes=walk.peaks[step],
            crossing_bytes=crossing[step],
            device_bytes=head_weights[step] + head_peaks[step],
            server_bytes=total_weights - head_weights[step] + crossing[step] + tail_peaks[step],
        )
        for step, (node, cut) in enumerate(zip(steps, cut_names(graph), strict=False))
    ]
    peak = max(walk.peaks)
    return Memory(
        input_shapes=[list(leaf.shape) for leaf in inputs],
        dtype=dtype_name(walk.dtype),
        weight_bytes=total_weights,
        activation_bytes=sum(block.size_bytes for block in walk.blocks),
        peak_activation_bytes=peak,
        peak_layer=steps[walk.peaks.index(peak)],
        peak_bytes=total_weights + peak,
        # The activations' gradients live and die as the activations of one inference pass do.
        training_bytes=4 * total_weights + walk.saved_bytes() + peak,
        layers=rows,
    )


def _crossing_bytes(graph: Graph, walk: Allocations) -> list[int]:
    """Returns the bytes that cross the cut after each step, in one pass over the graph."""
    step_of = {node: step for step, node in enumerate([INPUT, *graph.layers])}
    changes = [0] * len(step_of)
    for value in graph.values:
        if users := [user for user in graph.consumers[value] if user != OUTPUT]:
            changes[step_of[value[0]]] += walk.value_bytes[value]
            changes[step_of[users[-1]]] -= walk.value_bytes[value]
    return list(accumulate(changes))


def _tail_peaks(walk: Allocations) -> list[int]:
    """Returns, for the cut after each step, the peak of what later steps allocate, without what crossed."""
    live, blocks = np.array(walk.peaks, dtype=np.int64), walk.blocks[::-1]
    peaks = []
    for step in range(len(live)):
        while blocks and blocks[-1].born <= step:
            block = blocks.pop()
            live[: block.last + 1] -= block.size_bytes
        peaks.append(int(live[step + 1 :].max(initial=0)))
    return peaks


def free_bytes() -> dict[str, int]:
    """Returns the bytes that are free now in RAM, within a container's limit, and on each GPU."""
    free = {"RAM": psutil.virtual_memory().available}
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        free["RAM"] = min(free["RAM"], int(text))
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        free[f"cuda:{index}"] = torch.cuda.mem_get_info(index)[0]
    return free
