"""The command `cutline profile`."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cutline.cli import flags, show
from cutline.models.options import Loading, model_path
from shared.errors import BadOption
from shared.options import ClientOptions, Connection, Goal, Placement

if TYPE_CHECKING:
    from rich.table import Table

    from dag.engines.choice import Candidate
    from shared.messages import Profile


def _layer_table(measured: Profile) -> Table:
    """Lists the layers. The column `load ms` is there only if the engine loaded and timed them one by one."""
    headers = ["layer", "time ms", "median ms", "spread ms", "output kB", "weights kB"]
    rows, has_loads = [], any(layer.load_ms for layer in measured.layers)
    for layer in measured.layers:
        times = (f"{ms:.3f}" for ms in (layer.time_ms, layer.median_ms, layer.spread_ms))
        sizes = (f"{size / 1e3:,.1f}" for size in (layer.output_bytes, layer.weight_bytes))
        rows.append([layer.name, *times, *sizes, *[f"{layer.load_ms:.1f}"] * has_loads])
    return show.table(headers + ["load ms"] * has_loads, rows)


def _summary(measured: Profile) -> str:
    threads = f"{measured.threads} thread{'s' * (measured.threads > 1)}"
    sentences = [f"{measured.total_ms:.1f} ms in all: {measured.engine} on {measured.device}, {threads}."]
    sentences += [f"In {name}, {sum(times.values()):.1f} ms." for name, times in measured.precisions.items()]
    if measured.making_ms:
        sentences.append(f"Loading an engine took up to {measured.making_ms:,.0f} ms.")
    if not all(layer.time_ms for layer in measured.layers):
        sentences.append("A layer at 0 is fused into a neighbour.")
    return " ".join(sentences)


def _engine_table(engines: list[Candidate], folders: list[str]) -> Table:
    rows = (
        (
            one.engine,
            one.device,
            "" if one.time_ms is None else f"{one.time_ms:,.2f}",
            "" if one.error is None else f"{one.error:.1g}",
            f"no, {one.obstacle}" if one.obstacle else "yes",
        )
        for one in engines
    )
    versions = [name.removesuffix(".dist-info") for name in folders if name.endswith(".dist-info")]
    title = ", ".join([platform.platform(), *versions])
    return show.table(("engine", "device", "time ms", "error", "used"), rows, title, left=5)


@flags.with_options(
    Placement,
    Goal,
    Connection,
    Loading,
    only=(*Loading.model_fields, "engine", "device", "max_memory_mb", "edge", "token", "ca_file"),
)
def profile(
    options: dict[str, Any],
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A bundle, to measure with no server.")
    ] = None,
    server: flags.OptionalServer = None,
    model: flags.OptionalModel = None,
    source: flags.SourceSpec = None,
    repeats: flags.Repeats = None,
    csv: flags.Csv = None,
    as_json: flags.AsJson = False,
) -> None:
    """Try each engine and measure each layer on this machine, and register the result with a server if one is named.

    Example:
        cutline profile --server http://127.0.0.1:8000 --model resnet18
        cutline profile bundles/resnet18 --csv device.csv
    """
    if bool(folder) == bool(server or model) or bool(server) != bool(model):
        raise BadOption("Name a bundle folder, or give both --server and --model.")
    settings = ClientOptions.of(**options)
    show.refuse_overwrite(csv, options["weights"], model_path(source), *(folder.rglob("*") if folder else ()))

    from cutline.files.outputs import save
    from cutline.study.pair import load_source
    from dag.profiling.kept import forget, libraries
    from dag.tables.profiles import profile_csv
    from edge_client.api import open_device, open_folder

    loaded = load_source(source, options)
    own = loaded.model if loaded else None
    forget()  # the user may have mended a driver
    if folder:
        device = open_folder(folder, own, settings)
        if not device.runner.can_finish:
            if device.bundle.kind.has_layers:
                device.runner.check(device.bundle.cut("output"))
            raise BadOption(f"{folder} is split by replay, so measuring it needs the model. Add --source.")
        engines = device.survey_engines()
        device.check_precisions()
        measured = device.measure(repeats)
    else:
        with open_device(server or "", model or "", own, settings) as device:
            engines = device.survey_engines()
            device.check_precisions()
            measured = device.measure(repeats)
            device.bundle.remote.register(measured)
        show.err.print(f"Registered as the edge {measured.edge}.")
        if not (loaded or device.bundle.kind.has_layers):
            show.err.print(
                f"{model} is split by replay, so without its code this device can only send its input. "
                "To measure the other cuts, add --source."
            )
    if csv:
        save(csv, profile_csv(measured, device.bundle))
    if as_json:
        listed = [
            {key: value for key, value in one._asdict().items() if key != "provider"} for one in engines
        ]
        return show.print_json(measured.model_dump() | {"engines": listed})
    show.out.print(_layer_table(measured))
    if engines:
        show.out.print(_engine_table(engines, libraries()), soft_wrap=False)
    return show.out.print(_summary(measured))
