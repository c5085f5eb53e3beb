from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags, show
from shared.errors import BadOption
from shared.options import Connection, Goal, Run, build


@flags.with_options(
    Run, Goal, Connection, only=("engine", "device", "max_memory_mb", "edge", "token", "ca_file")
)
def profile(
    options: dict[str, Any],
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A bundle, to measure with no server.")
    ] = None,
    server: flags.OptionalServer = None,
    model: flags.OptionalModel = None,
    source: flags.SourceSpec = None,
    weights: flags.Weights = None,
    num_classes: flags.NumClasses = None,
    random_weights: flags.RandomWeights = False,
    repeats: flags.Repeats = None,
    csv: flags.Csv = None,
    as_json: flags.AsJson = False,
) -> None:
    """Measure each layer on this machine, and register the result with a server if one is named."""
    if bool(folder) == bool(server or model) or bool(server) != bool(model):
        raise BadOption("Name a bundle folder, or give both --server and --model.")
    run, connection, goal = build(Run, **options), build(Connection, **options), build(Goal, **options)
    show.refuse_overwrite(csv, weights, flags.model_path(source), *(folder.rglob("*") if folder else ()))

    from cutline.models.sources import own_model
    from dag.tables.profiles import profile_csv
    from edge_client.device import Device, default_edge, largest_head, make_runner
    from edge_client.network.cache import LocalBundle
    from edge_client.network.remote import Remote

    own = own_model(source, weights, num_classes, random_weights)
    if folder:
        runner = make_runner(LocalBundle(folder), own.model if own else None, run)
        if not runner.can_finish:
            raise BadOption(f"{folder} is split by replay, so measuring it needs the model. Add --source.")
        measured = runner.profile(
            connection.edge or default_edge(), largest_head(runner, goal.max_memory_mb), repeats
        )
    else:
        with closing(Remote(server or "", model or "", connection)) as remote:
            device = Device(
                remote, remote.info(), own.model if own else None, run, connection.edge, goal.max_memory_mb
            )
            runner, measured = device.runner, device.measure(repeats)
            remote.register(measured)
        show.err.print(f"Registered as the edge {measured.edge}.")
    if csv:
        show.save(csv, profile_csv(measured, runner.bundle))
    if as_json:
        return show.print_json(measured.model_dump())
    headers = ("layer", "time ms", "median ms", "spread ms", "output kB", "weights kB", "load ms")
    rows = (
        (
            c.name,
            f"{c.time_ms:.3f}",
            f"{c.median_ms:.3f}",
            f"{c.spread_ms:.3f}",
            f"{c.output_bytes / 1e3:,.1f}",
            f"{c.weight_bytes / 1e3:,.1f}",
            f"{c.load_ms:.1f}",
        )
        for c in measured.layers
    )
    show.out.print(show.table(headers, rows))
    fused = " A layer at 0 is fused into the one before it." if measured.engine == "onnx" else ""
    return show.out.print(
        f"{measured.total_ms:.1f} ms in all: {measured.engine} on {measured.device}, {measured.threads} threads.{fused}"
    )
