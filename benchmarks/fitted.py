"""The fitted codec's bytes against its agreement, with JPEG and AVIF beside it, and the uploads that it leads to.

Arguments: the photos' folder, and optionally some of the models' titles. Run `benchmarks.agreement` first: it calibrates
the grid's models on other photos than these. The chart is written beside the bundles, as `fitted.png`.
"""

from __future__ import annotations

import io
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.agreement import LEVEL, on_unseen
from benchmarks.grid import as_pictures
from benchmarks.rig import GRID_MODELS, bundle_for, photos, print_table, verdict
from cutline.calibration.agreement import BoxTally, MeanTally, Tally
from cutline.calibration.flips import FlipTally, margins_of
from cutline.calibration.mixes import over_the_wire
from cutline.calibration.trials import Calibrator
from dag.bundle.manifest import CALIBRATION
from dag.bundle.reader import Bundle
from dag.engines.backend import open_backend
from dag.graph.structure import unflatten
from dag.tasks.scores import main_tensor
from shared.codecs import CODECS, RATES
from shared.codecs.transforms import Transform
from shared.machine import home

# Each with the side of its pictures, and the photos that calibrate it. As many others then measure it.
OTHERS = {"DETR": ("hf:facebook/detr-resnet-50", 384, 36), "DINOv2": ("hf:facebook/dinov2-small", None, 36)}
INNER_CUTS = {"ResNet-50": ["layer1"]}
JPEG, AVIF = (98, 95, 90, 75), (90, 75, 55)
# A cut, whether the device could finish by itself, and the most kB that a call may send on average.
TARGETS = {"ViT-B/16": ("input", True, 16), "ResNet-50": ("layer1", False, 25)}
_CHARTED = 100  # photos at most
_COLOURS = {"fitted": "#0072b2", "JPEG": "#d55e00", "AVIF": "#009e73", "fitted after layer1": "#cc79a7"}
_MEASURES = {"top1": "top classes", "boxes": "sure boxes", "l2": "1 - relative L2 error"}

Send = Callable[[list[Any]], tuple[list[Any], int]]  # gives the values as they are received, and their bytes


class Point(NamedTuple):
    family: str
    setting: str
    kilobytes: float
    counted: float
    expected: float


def calibrated(title: str, folder: Path) -> tuple[Bundle, list[Any]]:
    """A model's bundle, and photos that its calibration did not see."""
    spec, size, count = OTHERS.get(title) or (GRID_MODELS[title], None, 10**6)
    bundle = Bundle(bundle_for(spec, size=size))
    inputs = photos(folder, bundle.folder, 2 * count)
    if title in OTHERS and bundle.calibration() is None:
        made = Calibrator(open_backend(bundle), [[x] for x in inputs[0::2]], None).run([bundle.cut("input")])
        (bundle.folder / CALIBRATION).write_text(made.model_dump_json())
    if not ((calibration := bundle.calibration()) and calibration.fits):
        sys.exit(f"{title} has no fitted codec. Run the benchmark agreement first.")
    return bundle, inputs[1::2]


def as_avif(bundle: Bundle, quality: int, values: list[Any]) -> tuple[list[Any], int]:
    preprocess, file = bundle.manifest.preprocess, io.BytesIO()
    Image.fromarray(as_pictures(bundle, values)[0]).save(file, "AVIF", quality=quality, subsampling="4:4:4")
    pixels = (np.asarray(Image.open(file)) / 255 - preprocess.mean) / preprocess.std
    return [torch.tensor(pixels.transpose(2, 0, 1)[None], dtype=torch.float32).contiguous()], len(
        file.getvalue()
    )


def ways(title: str, bundle: Bundle) -> Iterator[tuple[str, str, str, Send]]:
    """Each with its family, its setting and its cut."""
    for cut in ("input", *INNER_CUTS.get(title, ())):
        fits = tuple(
            fit and tuple(Transform.from_bytes(bundle.read_fit(one)) for one in (fit.encoder, fit.decoder))
            for fit in bundle.calibration().fits[bundle.cut(cut).key]
        )
        family = "fitted" if cut == "input" else f"fitted after {cut}"
        yield from (
            (family, rate.name[-1], cut, partial(over_the_wire, codec=rate, fits=fits)) for rate in RATES
        )
    yield from (
        ("JPEG", str(one), "input", partial(over_the_wire, codec=CODECS[f"jpeg{one}"])) for one in JPEG
    )
    yield from (("AVIF", str(one), "input", partial(as_avif, bundle, one)) for one in AVIF)


def points(title: str, bundle: Bundle, unseen: list[Any]) -> Iterator[Point]:
    """In float32 and with no redo, measured as a calibration does. So photos with wide margins may go untried."""
    backend, calibration, meaning = open_backend(bundle), bundle.calibration(), bundle.manifest.meaning
    cuts = {name: bundle.cut(name) for name in ("input", *INNER_CUTS.get(title, ()))}
    heads = {name: backend.part(bundle.inputs, cut.crossing) for name, cut in cuts.items()}
    tails = {name: backend.part(cut.crossing, bundle.graph.outputs) for name, cut in cuts.items()}

    def answer(cut: str, values: list[Any], x: Any) -> Any:
        return unflatten(bundle.manifest.signature.result, tails[cut](values, [x.shape]))

    exact, is_top1 = [answer("input", [x], x) for x in unseen], calibration.metric == "top1"
    margins = np.concatenate([margins_of(main_tensor(one, meaning)) if is_top1 else [[0]] for one in exact])
    for family, setting, cut, send in ways(title, bundle):
        tally: Tally = FlipTally(margins, meaning) if is_top1 else MeanTally(calibration.metric, meaning)
        tally, sizes = (
            BoxTally(meaning, calibration.sure_score) if calibration.metric == "boxes" else tally,
            [],
        )
        for index in np.argsort(margins[:, 0], kind="stable"):
            if not tally.settled(margins[index, 0]):
                received, size_bytes = send(heads[cut]([x := unseen[index]], [x.shape]))
                tally.add(exact[index], answer(cut, received, x))
                sizes.append(size_bytes)
        yield Point(family, setting, statistics.fmean(sizes) / 1e3, *map(float, tally.estimate()[:2]))


def draw(folder: Path) -> None:
    """Every model that has been measured, in this run or an earlier one."""
    paths = [path for title in (*GRID_MODELS, *OTHERS) if (path := _stored(title)).exists()]
    figure = Figure((12, 7), layout="constrained")
    *panels, key = [figure.add_subplot(2, 3, place) for place in (*range(1, len(paths) + 1), 6)]
    lines = {}
    for axes, path in zip(panels, paths, strict=True):
        stored = json.loads(path.read_text())
        for family, colour in _COLOURS.items():
            own = [one for one in map(Point._make, stored["points"]) if one.family == family]
            if own:
                x, y = [one.kilobytes for one in own], [100 * one.expected for one in own]
                (lines[family],) = axes.plot(x, y, "o-", color=colour)
        axes.axhline(100 * LEVEL, color="grey", linestyle=":", linewidth=1)
        axes.set(title=stored["about"], xlabel="kB sent", ylabel="Agreement, %", xlim=(0, None))
        axes.grid(alpha=0.3)
    key.axis("off")
    key.legend(lines.values(), lines, loc="center", frameon=False, title="One pass in float32, with no redo")
    figure.savefig(folder / "fitted.png", dpi=90)


def _stored(title: str) -> Path:
    return home() / "benchmarks" / f"fitted-{title.replace('/', '')}.json"


def main() -> None:
    met = []
    for title in sys.argv[2:] or (*GRID_MODELS, *OTHERS):
        bundle, unseen = calibrated(title, Path(sys.argv[1]))
        found = list(points(title, bundle, charted := unseen[:: -(-len(unseen) // _CHARTED)]))
        about = f"{title}: {_MEASURES[bundle.calibration().metric]}, {len(charted)} photos"
        _stored(title).write_text(json.dumps({"about": about, "points": found}))
        rows = [
            [one.family, one.setting, f"{one.kilobytes:.1f}", f"{one.counted:.1%}", f"{one.expected:.1%}"]
            for one in found
        ]
        print_table([about, "Setting", "kB", "Counted", "Expected"], rows)
        if title in TARGETS:
            cut, can_finish, most = TARGETS[title]
            ((name, plan, redone, sent_bytes, agreement),) = on_unseen(bundle, [(cut, can_finish)], unseen)
            figure = f"{sent_bytes / 1e3:.1f} kB and {agreement:.1%} with {plan}, {redone:.0%} redone"
            is_met = sent_bytes <= most * 1e3 and agreement >= LEVEL
            met.append(verdict(f"{title} at {name} sends at most {most} kB at {LEVEL}", figure, is_met))
    draw(home() / "benchmarks")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
