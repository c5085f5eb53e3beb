"""Whether calibration holds on photos that it did not see: two-fold cross-validation.

Each half of the photos calibrates in turn. At each cut, the smallest codec that 0.99 admits is the one
that the planner picks on a slow link, and it is then counted on the other half. The first half's
calibration is left in the bundles for `benchmarks.grid`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.rig import GRID_MODELS, bundle_for, photos, print_table, verdict
from cutline.calibration.trials import Calibrator, over_the_wire
from dag.bundle.manifest import CALIBRATION
from dag.bundle.reader import Bundle
from dag.engines.select import Engine
from dag.graph.cuts import Cut
from shared.codecs import CODECS

BUDGETS = (0.99, 0.95)
EARLIEST = {"ResNet-18": "layer2", "ResNet-50": "layer2", "ViT-B/16": "vit.layers.1"}
_RESNET_CUTS = ["input", "layer2", "layer3.0", "layer3"]
CUTS = {"ResNet-18": _RESNET_CUTS, "ResNet-50": _RESNET_CUTS, "ViT-B/16": ["input", EARLIEST["ViT-B/16"]]}


def held_out(folder: Path, bundle: Path, count: int) -> list[Any]:
    unseen = photos(folder, bundle, 10**6)[1::2]
    return [unseen[index * len(unseen) // count] for index in range(count)]


def top1(engine: Engine, cut: Cut, codec: str, inputs: Sequence[Any]) -> list[int]:
    head, tail = engine.part(engine.bundle.inputs, cut.crossing), engine.part(cut.crossing, cut.returned)
    sent = (over_the_wire(head([x], [x.shape]), CODECS[codec])[0] for x in inputs)
    return [int(tail(values, [x.shape])[0].argmax()) for values, x in zip(sent, inputs, strict=True)]


def cross_validate(title: str, bundle: Bundle, inputs: list[Any]) -> dict[str, list[tuple[str, int, int]]]:
    """Per cut and fold: the codec picked at 0.99, its size, and how many unseen photos agree."""
    engine, cuts = Engine(bundle), [bundle.cut(name) for name in CUTS[title]]
    halves = inputs[0::2], inputs[1::2]
    outcomes: dict[str, list[tuple[str, int, int]]] = {cut.name: [] for cut in cuts}
    for fold, (seen, unseen) in enumerate((halves, halves[::-1])):
        calibration = Calibrator(engine, [[x] for x in seen], None, lambda _: None).run(cuts)
        if fold == 0:
            (bundle.folder / CALIBRATION).write_text(calibration.model_dump_json(indent=1))
        exact = top1(engine, cuts[0], "raw", unseen)
        for cut in cuts:
            admitted = [
                trial for trial in calibration.trials if trial.cut == cut.key and trial.low >= BUDGETS[0]
            ]
            if pick := min(admitted, key=lambda trial: trial.sent_bytes, default=None):
                agreeing = sum(
                    a == b for a, b in zip(exact, top1(engine, cut, pick.codec, unseen), strict=True)
                )
                outcomes[cut.name].append((pick.codec, pick.sent_bytes, agreeing))
            else:
                outcomes[cut.name].append(("lossless", 0, len(unseen)))
    return outcomes


def main() -> None:
    rows, worst, layer3_bytes = [], 1.0, []
    for title in sys.argv[2:] or GRID_MODELS:
        bundle = Bundle(bundle_for(GRID_MODELS[title]))
        inputs = photos(Path(sys.argv[1]), bundle.folder, 10**6)
        for cut, folds in cross_validate(title, bundle, inputs).items():
            agreement = sum(fold[2] for fold in folds) / len(inputs)
            worst = min(worst, agreement)
            picks = [f"{codec}, {size / 1e3:.0f} kB" if size else codec for codec, size, _ in folds]
            rows.append([title, cut, *picks, f"{agreement:.2%}"])
            print(*rows[-1], file=sys.stderr, flush=True)
            if (title, cut) == ("ResNet-18", "layer3"):
                layer3_bytes = [fold[1] for fold in folds]
    print_table(
        ["Model", "Cut", "First half picks", "Second half picks", "Agreement on the unseen halves"], rows
    )
    met = [
        verdict("at 0.99, every pick agrees 98.5% on unseen photos", f"at least {worst:.2%}", worst >= 0.985)
    ]
    if layer3_bytes:
        small = all(0 < size <= 24_000 for size in layer3_bytes)
        met.append(
            verdict("ResNet-18 at layer3 sends at most 24 kB", f"{max(layer3_bytes) / 1e3:.1f} kB", small)
        )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
