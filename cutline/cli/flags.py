"""Flags that several commands share, so that each means the same everywhere."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from shared.errors import BadOption
from shared.options import Options

OptionalServer = Annotated[str | None, typer.Option("--server", metavar="URL", help="The server's address.")]
Model = Annotated[
    str, typer.Option("--model", metavar="NAME", help="The name that the model is served under.")
]
OptionalModel = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="The name that the model is served under.")
]
SourceSpec = Annotated[
    str | None,
    typer.Option("--source", metavar="MODEL", help="Load this model on the device and run it with hooks."),
]
Studied = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]", help="A bundle, torchvision:NAME, timm:NAME, hf:REPO or file.py:factory."
    ),
]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the model code that a replay bundle holds.")
]
Links = Annotated[
    list[str] | None, typer.Option("--link", help="3g, 4g, wifi or lan; several with commas between.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[Path | None, typer.Option("--csv", help="Save the rows in this file.")]
Report = Annotated[Path | None, typer.Option("--report", help="Write the results as one .html page.")]
Plot = Annotated[Path | None, typer.Option("--plot", help="Draw the results in this .png, .svg or .pdf.")]
Bandwidth = Annotated[float | None, typer.Option("--bandwidth-mbps", help="The uplink's rate.")]
Downlink = Annotated[
    float | None, typer.Option("--downlink-mbps", help="The downlink's rate, if it differs.")
]
Rtt = Annotated[float | None, typer.Option("--rtt-ms", help="The round trip time.")]
Repeats = Annotated[int | None, typer.Option("--repeats", min=1, max=1_000_000, help="Timed runs of each.")]
Cuts = Annotated[
    list[str] | None,
    typer.Option("--cuts", help="Names with commas between, or all. By default, the blocks."),
]

Command = Callable[..., None]


def studied_model(given: str | None, served: str | None, server: str | None) -> str | None:
    """Returns the model that a command names, either as its argument or with --model and --server."""
    if served and (given or not server):
        raise BadOption(
            f"--model is a name on a server. Give it with --server URL, or else give {given or served} alone."
        )
    return given or served


def _plain_type(annotation: Any) -> Any:
    """Returns the type that the command line parses. The option's group validates the rest."""
    if get_origin(annotation) is tuple:
        return str
    for kind in (bool, int, float, Path, list[str]):
        if annotation == kind:
            return kind
    arguments = get_args(annotation)
    return _plain_type(arguments[0]) if arguments else str


def with_options(*groups: type[Options], only: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Gives a command a flag for each field of `groups`. It receives them as one dict, `options`."""
    fields = {
        name: field
        for group in groups
        for name, field in group.model_fields.items()
        if not only or name in only
    }
    panels = {name: (group.__doc__ or "").rstrip(".") for group in groups for name in group.model_fields}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            command(options={name: given.pop(name) for name in fields}, **given)

        own = inspect.signature(command, eval_str=True).parameters
        parameters = [parameter for name, parameter in own.items() if name != "options"]
        for name, field in fields.items():
            kind, flag = _plain_type(field.annotation), "--" + name.replace("_", "-")
            option = typer.Option(
                f"{flag}/--no-{flag[2:]}" if field.default is True else flag,
                help=field.description,
                envvar="CUTLINE_TOKEN" if name == "token" else None,
                rich_help_panel=panels[name],
            )
            annotation = Annotated[kind | None if field.default is None else kind, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
                )
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
