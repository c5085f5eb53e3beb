"""Runs `plan` and `bench`. Both predict the same plans, and `bench` also measures those that could win."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cutline.files.inputs import read_samples
from cutline.study.answer import Answer
from cutline.study.links import Scenario
from cutline.study.pair import paired
from cutline.study.predictor import ALL, BEST_CUTS, Predictor
from cutline.study.result import Progress
from cutline.study.rig import Bench
from cutline.study.rows import Row
from cutline.study.setup import Setup
from dag.bundle.calls import Arguments
from dag.graph.nodes import INPUT, OUTPUT
from dag.planning.costs import bundle_costs
from dag.tables.costs import read_costs
from dag.values import to_array
from edge_client.api import open_served, stored_profile
from edge_client.device import Device
from edge_client.stream import as_arguments
from shared.errors import BadOption
from shared.options import ClientOptions, WhatIf, build

_REPEATS, _TRACE_REPEATS = 7, 50
# A cut is run if its prediction is within this factor of the best. The verdict compares with the ends, so they get more.
_CONTENDER, _END = 1.3, 4


def plan(scenarios: Sequence[Scenario], options: Mapping[str, Any]) -> Answer:
    """Predicts from cost tables, from the profiles that a server holds, or from this machine's."""
    settings, what_if, setup = ClientOptions.of(**options), build(WhatIf, **options), Setup("plan", options)
    model, server, queue_ms = options["model"], options["server"], 0.0
    dag, *tables = (
        Path(options[name]) if options.get(name) else None
        for name in ("dag", "costs", "device_costs", "server_costs")
    )
    if not (dag and not server and not model if dag or any(tables) else model):
        raise BadOption(
            "Name a bundle or a source, as in cutline plan timm:resnet18.a1_in1k. "
            "Or give --server and --model, or --dag with its cost tables."
        )
    if options["cuts"] and settings.placement.cut != "auto":
        raise BadOption("--cut pins one cut, so there are no other --cuts to list. Give only one of the two.")
    with setup.keeping_warnings():
        if dag:
            costs = read_costs(dag, *tables)
            setup.describe_tables(tables[0] or tables[1], tables[0] or tables[2], costs)
        elif server:
            with open_served(server, model, settings.connection) as bundle:
                profile, served = stored_profile(bundle, settings), bundle.served
            costs = bundle_costs(bundle, profile, served.profile, served.calibration)
            queue_ms = served.queue_ms
            setup.describe(bundle, profile, costs)
        else:
            with paired(model, None, options) as device:
                if settings.goal.min_agreement:
                    device.check_precisions()
                costs = replace(device.costs(profile := device.measure()), takes_photos=False, edge="")
                setup.describe(device.bundle, profile, costs)
    whose = f" of the device {costs.edge}" * bool(costs.edge)
    setup.notes.append(
        f"Times are predicted from the profiles{whose}, in milliseconds. cutline bench measures them. "
        "* marks the best plan."
    )
    predictor = Predictor(costs, settings, what_if, queue_ms=queue_ms)
    return Answer(predictor, scenarios, predictor.rows(scenarios, options["cuts"]), setup)


def bench(scenarios: Sequence[Scenario], options: Mapping[str, Any], on_progress: Progress) -> Answer:
    """Predicts from a fresh profile, and runs the named cuts or else those that could win."""
    settings, what_if, setup = ClientOptions.of(**options), build(WhatIf, **options), Setup("bench", options)
    repeats, names = options["repeats"], options["cuts"]
    if repeats is not None and not (isinstance(repeats, int) and repeats > 0):
        raise BadOption(f"repeats must be 1 or more, not {repeats!r}.")
    repeats = repeats or (_TRACE_REPEATS if any(one.trace_ms for one in scenarios) else _REPEATS)
    with setup.keeping_warnings(), paired(options["model"], options["server"], options) as device:
        named = [device.bundle.cut(name) for name in names if names != ALL]
        for cut in named:
            device.runner.check(cut)
        calls = _calls(device, options["inputs"], repeats)
        rig = Bench(device, settings, calls, what_if)
        rows = rig.rows(scenarios, names)
        if named:
            run = [row for row in rows if row.chosen or row.first.cut in {cut.key for cut in named}]
        else:
            run = [row for row in rows if not rig.planner.breaks(row.plan)]
            run = run if names else [row for row in run if _could_win(rig, row, run)]
        # An adaptive client would plan for the machines' real speeds.
        traced = [row for row in run if row.chosen and row.scenario.trace_ms and what_if == WhatIf()]
        measured, steps = [], len(run) + len(traced)
        on_progress(0, steps)
        adaptive = (rig.measure_adaptive(row, repeats) for row in traced)
        for row in itertools.chain(rig.measure(run, repeats), adaptive):
            measured.append(row)
            on_progress(len(measured), steps)
        leaves = list(map(to_array, device.runner.bind(calls[0]).leaves)) if calls else None
        setup.describe(device.bundle, rig.profile, rig.costs, leaves)
    basis = f"median milliseconds of {repeats} calls" if repeats > 1 else "milliseconds of one call"
    slower, faster = what_if.slowdown, what_if.server_speedup
    notes = {
        f"Times are the {basis} over an emulated link. * marks the best plan.": True,
        "Cuts that were not run are predicted. To run them, name them in --cuts.": len(run) < len(rows),
        "A draft's bytes and times are means, redos included. Those depend on the --inputs.": any(
            row.redo_share is not None for row in measured
        ),
        f"The device's times are scaled: its measured stages are multiplied by {slower:g}.": slower != 1,
        f"The server's times are scaled: its measured compute is divided by {faster:g}. "
        "That includes unpacking, which a GPU would not speed up.": faster != 1,
    }
    setup.notes[:0] = [note for note, applies in notes.items() if applies]
    return Answer(rig, scenarios, [*rows, *measured], setup)


def _calls(
    device: Device, inputs: str | os.PathLike[str] | Iterable[Any] | None, at_most: int
) -> list[Arguments]:
    """Returns the user's inputs as calls. They may be a file, a folder, one input or several."""
    if isinstance(inputs, str | os.PathLike):
        samples = read_samples(Path(inputs), device.bundle.manifest.preprocess, at_most)
        return list(map(device.runner.as_taken, samples))
    if inputs is None:
        return []
    is_one = hasattr(inputs, "shape") or isinstance(inputs, Mapping)
    return list(map(as_arguments, itertools.islice([inputs] if is_one else inputs, at_most)))


def _could_win(rig: Bench, row: Row, rows: Sequence[Row]) -> bool:
    """Returns whether a row is predicted to come near enough to the best on its link to be worth running."""
    score = partial(rig.planner.score, now=rig.conditions(row.scenario.link))
    own, scores = score(row.plan), sorted(score(one.plan) for one in rows if one.scenario is row.scenario)
    if row.first.cut in (INPUT, OUTPUT):
        return row.first.cut == OUTPUT or own <= _END * scores[0]
    return own <= min(_CONTENDER * scores[0], scores[:BEST_CUTS][-1])
