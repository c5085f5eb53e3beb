"""The `cutline` command. Commands parse, call and print; each imports torch only once it runs."""

from __future__ import annotations

import logging
import sys

import typer

from cutline.cli import bench, calibrate, demo, evaluate, infer, memory, plan, prepare, profile, prune, serve
from cutline.cli.show import err, plain
from shared.errors import CutlineError

app = typer.Typer(
    help="Run a PyTorch model partly on this device and partly on a server, cut where it is fastest.",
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
    plan.plan,
    bench.bench,
    calibrate.calibrate,
    memory.memory,
    evaluate.evaluate,
    prune.prune,
):
    app.command()(command)


def main() -> None:
    log = logging.getLogger("cutline")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="cutline")
    except (CutlineError, OSError) as error:
        err.print(f"error: {plain(error)}", style="red")
        sys.exit(1)
