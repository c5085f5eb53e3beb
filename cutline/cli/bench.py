from __future__ import annotations

import io
from csv import DictWriter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cutline.cli import flags, show
from shared.options import ClientOptions, Connection, Goal, Placement, WhatIf, build, resolve_link

if TYPE_CHECKING:
    from cutline.measure.bench import Row, Scenario

_DEFAULT_LINKS = ["4g", "wifi", "lan"]
_REPEATS, _TRACE_REPEATS = 7, 50
_TRACE_RTT_MS = 50


@flags.with_options(
    Placement,
    Goal,
    WhatIf,
    Connection,
    only=("slowdown", "codec", "engine", "device", *Goal.model_fields, "edge", "token", "ca_file"),
)
def bench(
    server: flags.Server,
    model: flags.Model,
    options: dict[str, Any],
    link: Annotated[
        list[str] | None, typer.Option(help="3g, 4g, wifi or lan. Repeat it for several.")
    ] = None,
    bandwidth_mbps: flags.Bandwidth = None,
    rtt_ms: flags.Rtt = None,
    downlink_mbps: flags.Downlink = None,
    trace: Annotated[
        Path | None, typer.Option(help="Replay a recorded uplink, in Mahimahi's format.")
    ] = None,
    cuts: flags.Cuts = None,
    inputs: Annotated[
        Path | None, typer.Option(help="A file or folder of inputs. By default, the example.")
    ] = None,
    repeats: flags.Repeats = None,
    source: flags.SourceSpec = None,
    weights: flags.Weights = None,
    num_classes: flags.NumClasses = None,
    random_weights: flags.RandomWeights = False,
    csv: flags.Csv = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .png, .svg or .pdf.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure each cut end to end over a shaped link, beside the planner's prediction."""
    from cutline.files.inputs import expand, read_samples
    from cutline.measure.bench import Bench
    from cutline.measure.plot import draw, plot_format
    from edge_client.api import open_device

    settings, slowdown = ClientOptions.of(**options), build(WhatIf, **options).slowdown
    scenarios = _scenarios(link or [], bandwidth_mbps, rtt_ms, downlink_mbps, trace)
    repeats = repeats or (_TRACE_REPEATS if trace else _REPEATS)
    picture_kind = plot_format(plot) if plot else ""
    given = trace, weights, flags.model_path(source), *(expand([inputs]) if inputs else ())
    for output in (csv, plot):
        show.refuse_overwrite(output, *given)
    own = flags.own_model(source, weights, num_classes, random_weights)
    with open_device(server, model, own.model if own else None, settings) as device:
        for note in device.bundle.manifest.notes:
            show.err.print(show.plain(note))
        samples = read_samples(inputs, device.bundle.manifest.preprocess, repeats) if inputs else ()
        rig = Bench(device, settings, list(map(device.runner.as_taken, samples)), slowdown)
        cases = rig.cases(scenarios, flags.cut_names(cuts, device.runner.cuts) or rig.default_cuts())
        # An adaptive client would plan for the device's real speed.
        traced = [scenario for scenario in scenarios if scenario.trace_ms and slowdown == 1]
        with show.progress() as bar:
            task = bar.add_task("Measuring", total=(len(cases) + len(traced)) * repeats)
            rows = list(rig.measure(cases, repeats, lambda: bar.advance(task)))
            rows += [rig.measure_adaptive(one, repeats, lambda: bar.advance(task)) for one in traced]
    rows = [row for scenario in scenarios for row in rows if row["link"] == scenario.name]
    if as_json:
        show.print_json({"chosen": [row for row in rows if row["chosen"]], "rows": rows})
    else:
        _print_tables(scenarios, rows, slowdown)
    if csv:
        show.save(csv, _as_csv(rows))
    if plot:
        show.save(plot, draw(rows, scenarios, rig.planner, rig.conditions, picture_kind))


def _scenarios(
    names: list[str],
    bandwidth_mbps: float | None,
    rtt_ms: float | None,
    downlink_mbps: float | None,
    trace: Path | None,
) -> list[Scenario]:
    from cutline.files.traces import read_trace
    from cutline.measure.bench import Scenario

    names = list(dict.fromkeys(name.strip().lower() for entry in names for name in entry.split(",")))
    if not names and bandwidth_mbps is None and not trace:
        names = _DEFAULT_LINKS
    # With a rate of its own, the numbers describe one more link; without, they adjust the named ones.
    adjust = (None, rtt_ms, downlink_mbps) if bandwidth_mbps is None else ()
    scenarios = [Scenario(name, resolve_link(name, *adjust)) for name in names]
    if bandwidth_mbps is not None:
        own = resolve_link(None, bandwidth_mbps, rtt_ms, downlink_mbps)
        scenarios.append(Scenario(f"{own.bandwidth_mbps:g}mbps-{own.rtt_ms:g}ms", own))
    if trace:
        rest = resolve_link(None, 1, _TRACE_RTT_MS if rtt_ms is None else rtt_ms, downlink_mbps)
        scenarios.append(Scenario.from_trace(trace.name, read_trace(trace), rest.rtt_ms, rest.downlink_mbps))
    return scenarios


def _as_csv(rows: list[Row]) -> str:
    from dag.tables.sheet import as_cell

    text = io.StringIO()
    writer = DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {"cut": as_cell(row["cut"])} for row in rows)
    return text.getvalue()


def _print_tables(scenarios: list[Scenario], rows: list[Row], slowdown: float) -> None:
    from cutline.measure.bench import label_of

    drafts = any(row["redo_share"] is not None for row in rows)
    columns = {
        "device_ms": "device",
        "encode_ms": "encode",
        "upload_ms": "upload",
        "round_trip_ms": "RTT",
        "server_ms": "server",
    }
    if any(row["queue_ms"] >= 1 for row in rows):
        columns["queue_ms"] = "queue"
    columns |= {"download_ms": "down", "p50_ms": "p50", "p95_ms": "p95"}
    columns |= ({"mean_ms": "mean"} if drafts else {}) | {"predicted_ms": "predicted"}
    for scenario in scenarios:
        lines = (
            [row["cut"] + " *" * row["chosen"], label_of(row), f"{row['bytes_sent'] / 1e3:.1f}"]
            + ["" if row[key] is None else f"{row[key]:.{row[key] < 100:d}f}" for key in columns]
            + ["" if row["redo_share"] is None else f"{row['redo_share']:.0%}"] * drafts
            for row in rows
            if row["link"] == scenario.name
        )
        title = f"{scenario.name}: {scenario.link.bandwidth_mbps:.4g} Mbit/s, RTT {scenario.link.rtt_ms:g} ms"
        show.out.print(
            show.table(["cut", "codec", "kB", *columns.values(), *["redone"] * drafts], lines, title, left=2)
        )
    show.out.print("Times are median milliseconds over an emulated link. * is the planner's choice.")
    if drafts:
        show.out.print("A draft's bytes and stages are means, redos included. Those depend on the --inputs.")
    if slowdown != 1:
        show.out.print(f"The device is emulated too: its measured stages are multiplied by {slowdown:g}.")
