"""Flags that several commands share, so that each means the same everywhere."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from shared.errors import BadOption, require
from shared.options import Options

if TYPE_CHECKING:
    from cutline.models.request import Source

Server = Annotated[str, typer.Option("--server", metavar="URL", help="The server's address.")]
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
Weights = Annotated[Path | None, typer.Option("--weights", help="A checkpoint: .pth, .t7 or safetensors.")]
NumClasses = Annotated[int | None, typer.Option("--num-classes", help="The width of the classifier.")]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Seeded random weights, for timing only.")
]
InputShape = Annotated[
    str | None, typer.Option("--input-shape", metavar="N,C,H,W", help="The input's shape.")
]
Size = Annotated[
    str | None, typer.Option("--size", metavar="H[,W]", help="The size that photos are cropped to.")
]
Mean = Annotated[str | None, typer.Option("--mean", metavar="R,G,B", help="Subtracted from pixels in 0-1.")]
Std = Annotated[str | None, typer.Option("--std", metavar="R,G,B", help="What pixels are then divided by.")]
Labels = Annotated[Path | None, typer.Option("--labels", help="Class names: one per line, a table, or JSON.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[Path | None, typer.Option("--csv", help="Save the rows in this file.")]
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


def numbers(text: str | None, flag: str, kind: type = int) -> tuple[Any, ...] | None:
    """`1,3,224,224`, as people type it: also with spaces, brackets or an x between."""
    if text is None:
        return None
    try:
        values = tuple(kind(part) for part in re.split(r"[\s,;xX\u00d7]+", text.strip("()[] ,")))
    except ValueError:
        raise BadOption(
            f"{flag} takes {'whole ' * (kind is int)}numbers separated by commas, not {text!r}."
        ) from None
    if kind is int and min(values) < 1:
        raise BadOption(f"{flag} takes sizes of 1 or more, not {text!r}.")
    return values


def names(given: list[str] | None) -> list[str]:
    """From a flag that may be repeated, or have commas between them."""
    return [name.strip() for entry in given or () for name in entry.split(",") if name.strip()]


def cut_names(given: list[str] | None, every: list[str]) -> list[str]:
    return every if names(given) == ["all"] else names(given)


def model_path(spec: str | None) -> Path | None:
    """The file or folder that a MODEL is read from, if it is on this machine."""
    found = re.fullmatch(r"hf:(.+)|(.+\.py)(?::.*)?", spec or "")
    path = Path(found[1] or found[2]).expanduser() if found else None
    return path if path and path.exists() else None


def _plain_type(annotation: Any) -> Any:
    """The type that the command line parses. The option's group validates the rest."""
    for kind in (bool, int, float, Path, list[str]):
        if annotation == kind:
            return kind
    arguments = get_args(annotation)
    return _plain_type(arguments[0]) if arguments else str


def with_options(*groups: type[Options], only: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each field of `groups`. It receives them as one dict, `options`."""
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


def own_model(
    spec: str | None, weights: Path | None, num_classes: int | None, random_weights: bool
) -> Source | None:
    """The model that `--source` names, if it is given."""
    if spec is None:
        if weights or num_classes is not None or random_weights:
            raise BadOption(
                "--weights, --num-classes and --random-weights describe the model of --source, which is not given."
            )
        return None
    sources = require("cutline.models.sources", "models")
    return sources.load_model(spec, weights=weights, num_classes=num_classes, random_weights=random_weights)
