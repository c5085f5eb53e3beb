"""`cutline memory` against the walker's real allocations, as torch's profiler records them on the CPU."""

from __future__ import annotations

import sys
from bisect import bisect_right
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.rig import bundle_for, print_table, verdict
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from dag.engines.walker.walk import Walker
from dag.profiling.memory import Workload, bundle_memory
from dag.pytorch.modules import weights_of
from dag.pytorch.tensors import to_tensors

MODELS = {
    "VGG-16 (random weights)": ("torchvision:vgg16", True),
    "ResNet-50": ("timm:resnet50.a1_in1k", False),
    "ViT-B/16": ("hf:google/vit-base-patch16-224", False),
}
BATCHES = (1, 8)
TOLERANCE = 0.15


def measured_peaks(walker: Walker, example: torch.Tensor, batch: int) -> tuple[int, int]:
    """Bytes above the weights: the most held as an operator returns, and the most with kernels' scratch."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        images = example.repeat(batch, 1, 1, 1)
        walker([images], [images.shape])
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event for event in events if event.name() == "[memory]"]
    times = [event.start_ns() for event in changes]
    held = [0, *accumulate(event.nbytes() for event in changes)]
    ends = [0]  # of the outermost operators
    for event in events:
        if event.name().startswith("aten::") and event.start_ns() >= ends[-1]:
            ends.append(event.end_ns())
    return max(held[bisect_right(times, end)] for end in ends), max(held)


def main() -> bool:
    rows, worst = [], 0.0
    for name, (spec, random_weights) in MODELS.items():
        bundle = Bundle(bundle_for(spec, random_weights))
        walker = open_backend(bundle, "walker").part(bundle.inputs, bundle.graph.outputs)
        weights = sum(weight.nbytes for layer in walker.layers for weight in weights_of(layer).values())
        for batch in BATCHES:
            estimate = bundle_memory(bundle, Workload(batch))
            tensors, with_scratch = measured_peaks(walker, to_tensors(bundle.example_inputs())[0], batch)
            pairs = (
                (estimate.peak_activation_bytes, tensors),
                (estimate.peak_bytes, weights + tensors),
                (estimate.peak_bytes, weights + with_scratch),
            )
            rows.append(
                [name, batch, *(f"{a / 1e6:.1f} / {b / 1e6:.1f} ({a / b - 1:+.1%})" for a, b in pairs)]
            )
            worst = max(worst, *(abs(a / b - 1) for a, b in pairs[:2]))
    print("Peak MB, estimated / measured\n")
    print_table(["Model", "Batch", "Activations", "With weights", "With weights and kernels' scratch"], rows)
    return verdict(f"peak tensor memory within {TOLERANCE:.0%}", f"at worst {worst:.1%}", worst <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(not main())
