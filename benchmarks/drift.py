"""Agreement at 0.99 after the photos suddenly change, what the audits cost, and how soon drafts are as fast as before.

Arguments: the photos' folder, and optionally some of the models' titles, links and changes. Run `benchmarks.agreement`
first: it calibrates on other photos than these, all clean. With the argument `fitted`, every draft is sent in that codec.
"""

from __future__ import annotations

import itertools
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageFilter

import cutline
from benchmarks.agreement import LEVEL, held_out
from benchmarks.cells import Timing, application, cutline_method, slowed_bench
from benchmarks.rig import (
    GRID_MODELS,
    become_device,
    bundle_for,
    one_core_server,
    print_table,
    slowed,
    verdict,
)
from cutline.study.links import Scenario
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from shared.options import LINKS

CHANGED_CALLS, CLEAN_CALLS, TIMED_CALLS, _PHOTOS = 600, 300, 100, 200


def _as_picture(change: Callable[[Image.Image], Image.Image]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda pixels: np.asarray(
        change(Image.fromarray(pixels.astype(np.uint8))).convert("RGB"), np.float32
    )


CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "dark": lambda pixels: pixels * 0.1,
    "blurred": _as_picture(lambda image: image.filter(ImageFilter.GaussianBlur(3))),
    "foggy": lambda pixels: 0.3 * pixels + 0.7 * 200,
    "noisy": lambda pixels: pixels + np.random.default_rng(0).normal(0, 25, pixels.shape),
    "grey": _as_picture(lambda image: image.convert("L")),
    "coarse": _as_picture(lambda image: image.resize((56, 56)).resize(image.size)),
    "normalisation": lambda pixels: pixels,
}


class Photos:
    """Unseen ones under each change, with the model's own top class."""

    def __init__(self, bundle: Bundle, folder: Path) -> None:
        preprocess, self._whole = (
            bundle.manifest.preprocess,
            open_backend(bundle).part(bundle.inputs, bundle.graph.outputs),
        )
        self._mean, self._std = np.float32([preprocess.mean, preprocess.std])
        tensors = held_out(folder, bundle.folder, _PHOTOS)
        self._pixels = [
            np.rint((x[0].permute(1, 2, 0).numpy() * self._std + self._mean) * 255) for x in tensors
        ]

    def under(self, change: str | None) -> list[tuple[np.ndarray, int]]:
        mean, std = (0, 1 / 255) if change == "normalisation" else (self._mean, self._std)
        changed = (np.rint(CHANGES[change](one)).clip(0, 255) if change else one for one in self._pixels)
        inputs = [
            np.float32((np.float32(one) / 255 - mean) / std).transpose(2, 0, 1)[None].copy()
            for one in changed
        ]
        return [(x, int(self._whole([x], [x.shape])[0].argmax())) for x in inputs]


def shuffled(photos: Sequence[Any], count: int, chance: random.Random) -> list[Any]:
    return list(
        itertools.islice(
            itertools.chain.from_iterable(chance.sample(photos, len(photos)) for _ in range(count)), count
        )
    )


def is_draft(result: cutline.Result) -> bool:
    return result.codec.startswith(("jpeg", "q", "float16", "fitted")) or any(
        "-" in (engine or "") for engine in result.engines.values()
    )


def run(split: cutline.Split, photos: Sequence[Any]) -> tuple[float, float]:
    """The agreement, and the share of calls that a draft answered."""
    results = [split.run(x) for x, _ in photos]
    agreement = statistics.fmean(
        result.output.argmax() == top for result, (_, top) in zip(results, photos, strict=True)
    )
    return agreement, statistics.fmean(is_draft(result) and not result.redone for result in results)


def beside_unaudited(split: cutline.Split, plain: cutline.Split, photos: Sequence[Any]) -> float:
    """Its mean call over that of a client with no audits. They take turns."""
    inputs, calls = [x for x, _ in photos], ([], [])
    for start in range(0, len(inputs), 25):
        for made, one in zip(calls, (split, plain), strict=True):
            made += map(cutline_method(one.run, inputs), range(start, start + 25))
    return Timing(calls[0]).ms / Timing(calls[1]).ms


def cell(
    url: str, name: str, link: str, photos: dict[str | None, list[Any]], pins: dict[str, str]
) -> tuple[list[float], float, float, list[Any]]:
    chance, scenario, agreements, rows = random.Random(0), Scenario(link, LINKS[link]), [], []
    with slowed(), ExitStack() as stack:
        split = stack.enter_context(application(url, name, scenario, min_agreement=LEVEL, **pins))[0]
        with patch("edge_client.adapt.replica.Auditor", lambda *_: None):
            plain = stack.enter_context(application(url, name, scenario, min_agreement=LEVEL, **pins))[0]
        cost = beside_unaudited(split, plain, timed := shuffled(photos[None], TIMED_CALLS, chance))
        for change in filter(None, photos):
            agreement, drafted = run(split, shuffled(photos[change], CHANGED_CALLS, chance))
            run(split, shuffled(photos[None], CLEAN_CALLS - TIMED_CALLS, chance))
            agreements.append(agreement)
            rows.append([link, change, f"{agreement:.1%}", f"{drafted:.0%}", f"{run(split, timed)[1]:.0%}"])
            print(*rows[-1], file=sys.stderr, flush=True)
        return agreements, cost, beside_unaudited(split, plain, timed), rows


def main() -> None:
    become_device()
    met, asked = [], set(sys.argv[2:])
    pins = {"cut": "input", "codec": "fitted"} if "fitted" in asked else {}

    def picked(*names: str) -> list[str]:
        return [name for name in names if name in asked] or list(names)

    for title in picked("ResNet-18", "ResNet-50"):
        bundle = Bundle(bundle_for(GRID_MODELS[title]))
        made = Photos(bundle, Path(sys.argv[1]))
        photos = {change: made.under(change) for change in (None, *picked(*CHANGES))}
        with one_core_server(bundle.folder) as server:
            with slowed_bench(server.url, bundle.name, []):
                pass
            for link in picked("3g", "wifi"):
                agreements, cost, after, rows = cell(server.url, bundle.name, link, photos, pins)
                print_table(
                    [title, "Change", "Agreement", "Answered by a draft", "The same, clean again"], rows
                )
                met.append(
                    verdict(
                        "98.5% after each change", f"at least {min(agreements):.1%}", min(agreements) >= 0.985
                    )
                )
                met.append(verdict("audits cost at most 5%", f"{cost - 1:+.1%}", cost <= 1.05))
                met.append(verdict("as fast as before, once clean again", f"{after - 1:+.1%}", after <= 1.05))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
