"""ONNX Runtime against torch for the operators whose arithmetic depends on sizes: prepared at 32 pixels, run at many."""

from __future__ import annotations

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import cutline
from benchmarks.rig import print_table, verdict
from dag.bundle.calls import bind
from dag.engines.backend import open_backend

HEIGHTS = [*range(1, 260), *range(260, 1025, 7)]


def _up(x: torch.Tensor, **options: Any) -> torch.Tensor:
    return F.interpolate(F.max_pool2d(x, 8), size=x.shape[2:], **options)


def _grid(x: torch.Tensor, **options: Any) -> torch.Tensor:
    steps = [torch.linspace(-1.1, 1.1, size) for size in x.shape[2:]]
    return F.grid_sample(x, torch.stack(torch.meshgrid(*steps, indexing="ij"), -1)[None], **options)


CASES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **{f"{mode} up": partial(_up, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")},
    **{
        f"{mode} {next(iter(options.values()))}": partial(F.interpolate, mode=mode, **options)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for options in (
            {"size": (14, 23)},
            {"size": (1, 16)},
            {"scale_factor": 0.7},
            {"scale_factor": 2},
            {"scale_factor": 3},
        )
    },
    "nearest, recomputed": partial(F.interpolate, scale_factor=1.3, recompute_scale_factor=True),
    "nearest by 1.01": partial(F.interpolate, scale_factor=1.01),
    "nearest by 2.01": partial(F.interpolate, scale_factor=2.01),
    "bilinear by 1.01": partial(F.interpolate, scale_factor=1.01, mode="bilinear"),
    "nearest 1d": lambda x: F.interpolate(x[..., 0], size=46),
    "nearest 3d": lambda x: F.interpolate(x[None], size=(3, 46, 5)),
    "linear": lambda x: F.interpolate(x[..., 0], size=46, mode="linear"),
    "trilinear": lambda x: F.interpolate(x[None], size=(3, 46, 5), mode="trilinear"),
    "bilinear, corners": partial(_up, mode="bilinear", align_corners=True),
    "bilinear by 1.5, corners": partial(F.interpolate, scale_factor=1.5, mode="bilinear", align_corners=True),
    "bilinear, antialiased": partial(F.interpolate, size=(14, 9), mode="bilinear", antialias=True),
    "bicubic, antialiased": partial(F.interpolate, size=(14, 9), mode="bicubic", antialias=True),
    "max pool, ceiling": partial(F.max_pool2d, kernel_size=3, stride=2, ceil_mode=True),
    "max pool, padded": partial(F.max_pool2d, kernel_size=2, stride=3, padding=1, ceil_mode=True),
    "max pool, indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[1],
    "average pool, ceiling": partial(F.avg_pool2d, kernel_size=2, ceil_mode=True),
    "average pool, padded": partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "average pool, inner": partial(F.avg_pool2d, kernel_size=2, ceil_mode=True, count_include_pad=False),
    "average pool, by 4": partial(F.avg_pool2d, kernel_size=4, ceil_mode=True),
    "average pool, divisor": partial(F.avg_pool2d, kernel_size=2, ceil_mode=True, divisor_override=4),
    "average pool 1d": lambda x: F.avg_pool1d(x[..., 0], 4, ceil_mode=True),
    "adaptive average": partial(F.adaptive_avg_pool2d, output_size=4),
    "adaptive average, uneven": partial(F.adaptive_avg_pool2d, output_size=(7, 3)),
    "adaptive max": partial(F.adaptive_max_pool2d, output_size=4),
    "convolution, same": lambda x: F.conv2d(x, torch.ones(1, 2, 4, 2), padding="same", dilation=2),
    "transposed": lambda x: F.conv_transpose2d(
        x, torch.ones(2, 1, 3, 3), stride=2, padding=1, output_padding=1
    ),
    **{
        f"pad {mode}": partial(F.pad, pad=(1, 2, 3, 1), mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "pad to a multiple": lambda x: F.pad(x, (0, -x.shape[3] % 7, 0, -x.shape[2] % 7)),
    "roll": lambda x: x.roll((5, -20), (2, 3)),
    "slices": lambda x: x[:, :, -20::3, 2:40:2],
    "chunk": lambda x: x.chunk(2, 2)[1],
    "tensor_split": lambda x: x.tensor_split(2, 2)[0],
    "unfold": lambda x: x.unfold(2, 4, 3),
    "im2col": partial(F.unfold, kernel_size=3, stride=2, padding=1),
    "fold": lambda x: F.fold(F.unfold(x, 2, stride=2), x.shape[2:], 2, stride=2),
    "pixel_unshuffle": partial(F.pixel_unshuffle, downscale_factor=2),
    "triangle": lambda x: x.tril(-3) + x.triu(9),
    "variance": lambda x: x.var(2),
    "median": lambda x: x.median(2).values,
    "linspace": lambda x: x + torch.linspace(-1, 1, x.shape[2])[:, None],
    "linspace, as indices": lambda x: x[:, :, torch.linspace(0, x.shape[2] - 1, 8).long()],
    "arange": lambda x: x[:, :, (torch.arange(x.shape[2]) * 0.7).long()],
    "arange, by a fraction": lambda x: x[:, :, torch.arange(0, x.shape[2], 0.8).long()],
    "a ratio of sizes": lambda x: x[:, :, (torch.arange(8) * (x.shape[2] / 8 / 1.1)).long()],
    "a floored size": lambda x: x * ((99 - x.shape[2]) // 5 + (99 - x.shape[2]) % 5),
    "bilinear by a half": partial(F.interpolate, scale_factor=0.5, mode="bilinear"),
    "nearest by a half": partial(F.interpolate, scale_factor=0.5),
    "nearest by 1.5": partial(F.interpolate, scale_factor=1.5),
    "bicubic by 1.5": partial(F.interpolate, scale_factor=1.5, mode="bicubic"),
    "a scaled size": lambda x: x[:, :, : int(x.shape[2] * 0.7)],
    "grid_sample": partial(_grid, align_corners=False, padding_mode="reflection"),
    "instance norm": F.instance_norm,
}


class _Each(nn.Module):
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self.functions = lambda: functions

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [function(x) for function in self.functions()]


def sweep(functions: Sequence[Callable[..., Any]], folder: Path, heights: Iterable[int]) -> Counter[str]:
    """How many sizes each engine answered rightly, how many were refused, and how many were wrong."""
    model, generator, outcomes = _Each(functions), torch.Generator().manual_seed(0), Counter[str]()
    bundle = cutline.prepare(model, (torch.randn(1, 2, 32, 32, generator=generator),), folder / "sizes")
    if not bundle.kind.has_layers:
        return Counter(replay=1)
    whole = open_backend(bundle).part(bundle.inputs, bundle.graph.outputs)
    for height in heights:
        x = torch.randn(1, 2, height, (32, 8 + height % 29)[height % 2], generator=generator)
        try:
            got = whole(bind(bundle.manifest, (x,), {}), [x.shape])
        except cutline.CutlineError:
            outcomes["refused"] += 1
            continue
        try:
            pairs = list(zip(got, model(x), strict=True))
            right = all(a.shape == b.shape and a.allclose(b, 1e-3, 1e-3, equal_nan=True) for a, b in pairs)
        except (RuntimeError, IndexError, ValueError):
            right = False
        outcomes[str(whole.engine_for([x.shape])) if right else "wrong"] += 1
    return outcomes


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = {name: sweep([CASES[name]], Path(scratch), HEIGHTS) for name in sys.argv[1:] or CASES}
    kinds = ["onnx", "walker", "refused", "wrong"]
    print_table(["Case", *kinds], [[name, *(seen[kind] for kind in kinds)] for name, seen in rows.items()])
    wrong = sum(seen["wrong"] for seen in rows.values())
    sys.exit(
        not verdict(f"{len(rows)} cases are right at {len(HEIGHTS)} sizes", f"{wrong} were wrong", not wrong)
    )


if __name__ == "__main__":
    main()
