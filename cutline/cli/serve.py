"""The command `cutline serve`."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags
from shared.errors import require
from shared.options import Serving, build

Bundles = Annotated[list[Path], typer.Argument(metavar="DIR...", help="Bundles, or folders of bundles.")]
Host = Annotated[str, typer.Option(help="0.0.0.0 listens to other machines, and needs a token.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback with no token.")]


@flags.with_options(Serving)
def serve(
    bundles: Bundles,
    options: dict[str, Any],
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve https with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's private key.")] = None,
    insecure: Insecure = False,
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve bundles, finishing whatever part of each model a device leaves.

    Example:
        cutline serve bundles/
        CUTLINE_TOKEN=secret cutline serve bundles/resnet18 --host 0.0.0.0
    """
    settings = build(Serving, **options)
    if parent:
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    require("cloud_server.listen", "server").serve(bundles, settings, host, port, tls_cert, tls_key, insecure)


def _exit_with(parent: int) -> None:
    """Kills this process once its parent has gone."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    psutil.Process().kill()
