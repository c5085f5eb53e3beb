"""The same app as several Ray Serve replicas behind one port: `python -m cutline.ray_serve DIR...`."""

from __future__ import annotations

import math
import os
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags
from shared.errors import CutlineError, require
from shared.options import Serving, build


def application(folders: list[Path], settings: Serving, replicas: int, cpus: float, gpus: float) -> Any:
    """For `serve.run`. A built app cannot be pickled, so each replica builds its own."""
    serve = require("ray.serve", "ray")

    @serve.ingress()
    class Cutline:
        def __serve_build_asgi_app__(self) -> Any:
            app = require("cloud_server.app", "server").create_app(folders, settings)
            self._scheduler = app.state.cutline.scheduler
            return app

        async def check_health(self) -> None:
            """Ray replaces a replica that raises here."""
            if self._scheduler.broken:
                raise RuntimeError(str(self._scheduler.broken))

    return serve.deployment(
        Cutline,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        max_ongoing_requests=2 * settings.max_queue,  # so that the replica's own queue batches and refuses
        max_queued_requests=settings.max_queue,
        logging_config={"enable_access_log": False},
    ).bind()


def _start_ray(least_cpus: float) -> None:
    """Join the cluster at RAY_ADDRESS, or start a private one on loopback."""
    if os.environ.get("RAY_ADDRESS"):
        require("ray", "ray").init()
        return
    # Read on import. Despite its name, the second gives the node a loopback address on every system.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # Ray's 5 s is too short for its own proxy to start on a small or busy machine.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    ray = require("ray", "ray")
    # With the dashboard and usage stats off, Ray still starts their process, which asks the clouds'
    # metadata addresses where it runs. Serve does not need that process, and no option leaves it out.
    require("ray._private.node", "ray").Node.start_api_server = lambda *_, **__: None
    ray.init("local", include_dashboard=False, num_cpus=max(os.cpu_count() or 1, math.ceil(least_cpus)))


@flags.with_options(Serving)
def run(
    bundles: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Bundles, or folders of bundles.")],
    options: dict[str, Any],
    replicas: Annotated[int, typer.Option(min=1)] = 2,
    cpus: Annotated[float, typer.Option(min=0, help="Cores for each replica.")] = 1,
    gpus: Annotated[float, typer.Option(min=0, help="GPUs for each replica, such as 1 or 0.5.")] = 0,
    host: Annotated[
        str, typer.Option(help="0.0.0.0 listens to other machines, and needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback with no token.")
    ] = False,
) -> None:
    """Serve bundles from several Ray Serve replicas, until SIGTERM or Ctrl-C."""
    from dag.bundle.reader import Bundle

    settings = build(Serving, **options)
    require("cloud_server.listen", "server").check_exposure(host, settings, insecure)
    for folder in require("cloud_server.models.folders", "server").Folders(bundles).bundles().values():
        Bundle(folder)  # a wrong path is one line here, and a retry loop in a replica
    _start_ray(replicas * cpus)
    serve = require("ray.serve", "ray")
    serve.start(http_options={"host": host, "port": port, "keep_alive_timeout_s": 600})
    try:
        serve.run(
            application([one.absolute() for one in bundles], settings, replicas, cpus, gpus), name="cutline"
        )
        print(f"Serving at http://{host}:{port} from {replicas} replicas", file=sys.stderr, flush=True)
        threading.Event().wait()
    finally:
        serve.delete("cutline")


if __name__ == "__main__":
    try:
        typer.run(run)
    except CutlineError as error:
        sys.exit(f"error: {error}")
