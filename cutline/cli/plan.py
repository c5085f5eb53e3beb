from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags, show
from shared.codecs import codec_named
from shared.errors import BadOption
from shared.messages import PlanReport
from shared.options import ClientOptions, Connection, Goal, Placement, WhatIf, build, resolve_link


@flags.with_options(
    Placement,
    Goal,
    WhatIf,
    Connection,
    only=("slowdown", "cut", "codec", "engine", *Goal.model_fields, "edge", "token", "ca_file"),
)
def plan(
    options: dict[str, Any],
    server: flags.OptionalServer = None,
    model: flags.OptionalModel = None,
    link: Annotated[str | None, typer.Option(help="3g, 4g, wifi or lan.")] = None,
    bandwidth_mbps: flags.Bandwidth = None,
    rtt_ms: flags.Rtt = None,
    downlink_mbps: flags.Downlink = None,
    dag: Annotated[
        Path | None, typer.Option(help="Plan with no server, from this DAG file and cost tables.")
    ] = None,
    costs: Annotated[Path | None, typer.Option(help="pytorchtool's cost table.")] = None,
    device_costs: Annotated[Path | None, typer.Option(help="The device's cutline profile --csv.")] = None,
    server_costs: Annotated[Path | None, typer.Option(help="The server's cutline profile --csv.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """The best cut and codec for a link, and why."""
    offline = dag or costs or device_costs or server_costs
    if not (dag and not server and not model if offline else server and model):
        raise BadOption("Give --server and --model, or else --dag with its cost tables.")
    numbers = resolve_link(link, bandwidth_mbps, rtt_ms, downlink_mbps)
    (placement, goal, connection), slowdown = ClientOptions.of(**options), build(WhatIf, **options).slowdown
    if dag:
        from dag.graph.cuts import resolve_cut
        from dag.planning.planner import Planner
        from dag.planning.report import make_plan
        from dag.planning.timing import Conditions
        from dag.tables.costs import read_costs

        known = read_costs(dag, costs, device_costs, server_costs)
        cut = None if placement.cut == "auto" else resolve_cut(known.graph, placement.cut)
        best = make_plan(
            Planner(known, goal, cut, codec_named(placement.codec)), Conditions(numbers, 0, slowdown)
        )
    else:
        from edge_client.api import ask_plan

        pinned = {
            "cut": options["cut"],
            "codec": placement.codec,
            "engine": placement.engine,
            "edge": connection.edge,
            "slowdown": slowdown,
        }
        best = ask_plan(server or "", model or "", connection, dict(numbers) | dict(goal) | pinned)
    if as_json:
        show.print_json(best.model_dump())
    else:
        print_plan(best)


def print_plan(best: PlanReport) -> None:
    headers = ["cut", "codec", "kB", "device", "encode", "upload", "RTT", "server", "down", "total ms"]
    extra = {"throughput": "frames/s", "energy": "est. J"}.get(best.objective)
    rows, drafts = [], any(choice.redo for choice in (best, *best.runners_up))
    for choice in (best, *best.runners_up):
        ms = choice.predicted_ms
        times = (ms.device, ms.encode, ms.upload, ms.round_trip, ms.queue + ms.server, ms.download, ms.total)
        figure = choice.frames_per_s if best.objective == "throughput" else choice.estimated_energy_j
        name = f"({choice.cut})" if choice.breaks else choice.cut
        rows.append(
            [
                name,
                choice.label,
                f"{choice.bytes_sent / 1e3:.1f}",
                *(f"{t:.1f}" for t in times),
                *([f"{figure:.3g}"] if extra else []),
                *[f"{choice.redo_share:.0%}" if choice.redo else ""] * drafts,
            ]
        )
    whose = f" for the edge {best.edge}" if best.edge else ""
    whose += f" made {best.slowdown:g} times slower" * (best.slowdown != 1)
    show.out.print(
        show.plain(
            f"Best cut{whose} at {best.link.bandwidth_mbps:g} Mbit/s and {best.link.rtt_ms:g} ms: {best.cut} ({best.label})"
        ),
        style="bold",
    )
    show.out.print(show.plain(best.reason))
    show.out.print(show.table([*headers, *([extra] if extra else []), *["redone"] * drafts], rows, left=2))
