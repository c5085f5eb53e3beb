"""The `cutline` command. Commands parse, call and print; each imports what it needs only once it runs."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from cutline.cli import (
    cache,
    calibrate,
    demo,
    evaluate,
    infer,
    memory,
    prepare,
    profile,
    prune,
    serve,
    study,
    token,
)
from cutline.cli.help import Command, Group
from cutline.cli.show import err, plain
from shared import heap
from shared.errors import CutlineError, naming_shortages
from shared.logs import log_to_stderr

app = typer.Typer(
    help="Run a PyTorch model partly on this device and partly on a server, cut where it is fastest.",
    epilog="Example:\n\ncutline bench timm:resnet18.a1_in1k --link 3g,4g,wifi --slowdown 5",
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    prepare.prepare,
    serve.serve,
    infer.infer,
    profile.profile,
    study.plan,
    study.bench,
    cache.cache,
    calibrate.calibrate,
    memory.memory,
    evaluate.evaluate,
    prune.prune,
):
    app.command(cls=Command)(command)
app.add_typer(token.app, name="token")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"cutline {version('cutline')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None: ...


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected stdout cannot encode most letters
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    log_to_stderr()
    heap.own_process()
    try:
        with naming_shortages():
            app(prog_name="cutline")
    except (CutlineError, OSError) as error:
        err.print(f"error: {plain(error)}", style="red")
        sys.exit(1)
