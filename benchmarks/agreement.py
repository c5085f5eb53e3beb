"""Whether calibration holds on photos that it did not see: two-fold cross-validation.

Each half of the photos calibrates in turn. At each cut, the smallest codec that a budget admits is the one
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
from dag.cuts import Cut
from dag.engines.select import Engine

BUDGETS = (0.99, 0.95)
EARLIEST = {"ResNet-18": "layer2", "ResNet-50": "layer2", "ViT-B/16": "vit.layers.1"}
_RESNET_CUTS = ["input", "layer2", "layer3.0", "layer3"]
CUTS = {"ResNet-18": _RESNET_CUTS, "ResNet-50": _RESNET_CUTS, "ViT-B/16": ["input", EARLIEST["ViT-B/16"]]}


def held_out(folder: Path, bundle: Path, count: int) -> list[Any]:
    unseen = photos(folder, bundle, 10**6)[1::2]
    return [unseen[index * len(unseen) // count] for index in range(count)]


def top1(engine: Engine, cut: Cut, codec: str, inputs: Sequence[Any]) -> list[int]:
    head, tail = engine.part(engine.bundle.inputs, cut.crossing), engine.part(cut.crossing, cut.returned)
    sent = (over_the_wire(head([x], [x.shape]), codec)[0] for x in inputs)
    return [int(tail(values, [x.shape])[0].argmax()) for values, x in zip(sent, inputs, strict=True)]


def cross_validate(
    title: str, bundle: Bundle, inputs: list[Any]
) -> list[tuple[str, float, str, float, float]]:
    """Per cut and budget: the codecs picked, their mean size, and their agreement on the unseen halves."""
    engine, cuts = Engine(bundle), [bundle.cut(name) for name in CUTS[title]]
    halves = inputs[0::2], inputs[1::2]
    outcomes: dict[tuple[str, float], list[tuple[str, int, int]]] = {}
    for fold, (seen, unseen) in enumerate((halves, halves[::-1])):
        calibration = Calibrator(engine, [[x] for x in seen], None, lambda _: None).run(cuts)
        if fold == 0:
            (bundle.folder / CALIBRATION).write_text(calibration.model_dump_json(indent=1))
        exact = top1(engine, cuts[0], "raw", unseen)
        for cut in cuts:
            for budget in BUDGETS:
                admitted = [
                    trial for trial in calibration.trials if trial.cut == cut.key and trial.low >= budget
                ]
                pick = min(admitted, key=lambda trial: trial.sent_bytes, default=None)
                lossy = top1(engine, cut, pick.codec, unseen) if pick else exact
                agreeing = sum(a == b for a, b in zip(exact, lossy, strict=True))
                outcome = (pick.codec, pick.sent_bytes, agreeing) if pick else ("lossless", 0, agreeing)
                outcomes.setdefault((cut.name, budget), []).append(outcome)
    return [
        (
            cut,
            budget,
            " / ".join(dict.fromkeys(f[0] for f in folds)),
            max(f[1] for f in folds),
            sum(f[2] for f in folds) / len(inputs),
        )
        for (cut, budget), folds in outcomes.items()
    ]


def main() -> None:
    rows, worst, layer3_bytes = [], 1.0, 0.0
    for title, spec in GRID_MODELS.items():
        bundle = Bundle(bundle_for(spec))
        cells: dict[str, list[str]] = {}
        for cut, budget, codec, size_bytes, agreement in cross_validate(
            title, bundle, photos(Path(sys.argv[1]), bundle.folder, 10**6)
        ):
            cells.setdefault(cut, []).append(
                f"{codec}, {size_bytes / 1e3:.0f} kB, {agreement:.2%}" if size_bytes else codec
            )
            if budget == BUDGETS[0]:
                worst = min(worst, agreement)
                layer3_bytes = size_bytes if (title, cut) == ("ResNet-18", "layer3") else layer3_bytes
        rows += [[title, cut, *entries] for cut, entries in cells.items()]
        print(cells, file=sys.stderr, flush=True)
    print_table(
        ["Model", "Cut", *(f"At {budget}: codec, size, unseen agreement" for budget in BUDGETS)], rows
    )
    met = [
        verdict("at 0.99, every pick agrees 98.5% on unseen photos", f"at least {worst:.2%}", worst >= 0.985),
        verdict(
            "ResNet-18 at layer3 sends at most 24 kB",
            f"{layer3_bytes / 1e3:.1f} kB",
            0 < layer3_bytes <= 24_000,
        ),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
