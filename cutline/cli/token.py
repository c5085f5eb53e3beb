"""The commands `cutline token add`, `list` and `revoke`."""

from __future__ import annotations

from typing import Annotated

import typer

from cutline.cli import flags, show
from cutline.cli.help import Command, Group
from shared.errors import BadOption
from shared.options import names_in

app = typer.Typer(
    help="Give each device a token of its own. Run this as the server's user, with the server's CUTLINE_HOME.",
    epilog="Example:\n\ncutline token add gate-camera",
    cls=Group,
    no_args_is_help=True,
)
Name = Annotated[str, typer.Argument(metavar="NAME", help="The device's name.")]


@app.command(cls=Command)
def add(
    name: Name,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model", "--models", metavar="NAMES", help="The only models that it may use. By default, all."
        ),
    ] = None,
) -> None:
    """Print a new token for a device. It is shown only now.

    Example:
        cutline token add gate-camera --model detr > gate-camera.token
    """
    from shared.tokens import add_token, tokens_path

    if models and not names_in(models):
        raise BadOption("--model is empty. Name a model, or leave it out to allow them all.")
    print(add_token(name, names_in(models) or None))
    show.err.print(show.plain(f"Set this as CUTLINE_TOKEN on {name}. Its hash is in {tokens_path()}."))


@app.command("list", cls=Command)
def list_tokens(as_json: flags.AsJson = False) -> None:
    """List the devices that have a token.

    Example:
        cutline token list
    """
    from shared.tokens import read_tokens, tokens_path

    path = tokens_path()
    devices = tokens.devices if (tokens := read_tokens(path)) else []
    if as_json:
        show.print_json([one.model_dump(exclude={"sha256"}) for one in devices])
    elif devices:
        lines = (
            (
                one.name,
                "all" if one.models is None else ", ".join(one.models),
                one.added[:16].replace("T", " "),
            )
            for one in devices
        )
        show.out.print(show.table(("device", "models", "added"), lines, left=3))
    else:
        show.out.print(show.plain(f"No device has a token in {path}."))


@app.command(cls=Command)
def revoke(name: Name) -> None:
    """End a device's token. A running server refuses it within two seconds.

    Example:
        cutline token revoke gate-camera
    """
    from shared.tokens import revoke_token

    revoke_token(name)
    show.err.print(show.plain(f"The token of {name} is revoked."))
