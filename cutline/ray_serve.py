"""The same app as several Ray Serve replicas behind one port: `python -m cutline.ray_serve DIR...`."""

from __future__ import annotations

import math
import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags
from cutline.cli.serve import Bundles, Host, Insecure
from shared import heap
from shared.errors import CutlineError, naming_shortages, require
from shared.logs import log_to_stderr
from shared.machine import home
from shared.options import Serving, build
from shared.scratch import scratch_folder
from shared.tokens import tokens_path


def _keep_replica_on_loopback() -> None:
    """Moves a replica's port for other replicas to loopback. Ray opens it on every interface, and has no option for that."""
    replica: Any = require("ray.serve._private.replica", "ray")
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )


def application(hub: Any, settings: Serving, replicas: int, cpus: float, gpus: float) -> Any:
    """Returns the deployment for `serve.run`. A built app cannot be pickled, so each replica builds its own."""
    serve, private = require("ray.serve", "ray"), not os.environ.get("RAY_ADDRESS")
    from cutline.ray_cluster import DEPLOYMENT, RayCluster, Replica

    @serve.ingress()
    class Cutline(Replica):
        def __serve_build_asgi_app__(self) -> Any:
            heap.own_process()
            log_to_stderr()
            if private:
                _keep_replica_on_loopback()
            with ThreadPoolExecutor(1) as aside:  # Ray warns of waiting on the replica's event loop
                self.number, copies = aside.submit(require("ray", "ray").get, hub.rollout.remote()).result()
            app = require("cloud_server.app", "server").create_app(
                list(copies.values()), settings, partial(RayCluster, hub)
            )
            self.hub, self.state = hub, app.state.cutline
            return app

    return serve.deployment(
        Cutline,
        name=DEPLOYMENT,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        max_ongoing_requests=4 * settings.max_queue,  # so that the replica's own queue batches and refuses
        max_queued_requests=settings.max_queue,
        logging_config={"enable_access_log": False},
    ).bind()


def gpu_share(device: str, replicas: int, gpu_count: int) -> float:
    """Returns each replica's share of one GPU, so that they spread over them all. It is 0 for a device like cuda:1."""
    if device not in ("auto", "cuda") or not gpu_count:
        return 0
    return math.floor(10_000 / math.ceil(replicas / gpu_count)) / 10_000  # Ray counts in such steps


@contextmanager
def _start_ray(least_cpus: float) -> Iterator[Any]:
    """Joins the cluster at RAY_ADDRESS, or starts a private one that nobody else can join."""
    if os.environ.get("RAY_ADDRESS"):
        (ray := require("ray", "ray")).init()
        yield ray
        return
    # Read on import. Despite its name, the second gives the node a loopback address on every system.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # Ray's processes inherit the token, so it is in no file, and no other cluster shares it.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Ray's 5 s is too short for its own proxy to start on a small or busy machine.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    ray = require("ray", "ray")
    # With the dashboard and usage stats off, Ray still starts their process, which asks the clouds'
    # metadata addresses where it runs. Serve does not need that process, and no option leaves it out.
    require("ray._private.node", "ray").Node.start_api_server = lambda *_, **__: None
    cpus = max(os.cpu_count() or 1, math.ceil(least_cpus))
    # Ray opens its folder, which holds sockets that take no token, to every user. A socket's path must be short.
    with scratch_folder(Path("/tmp" if os.name == "posix" else tempfile.gettempdir()), "ray") as private:
        ray.init("local", include_dashboard=False, num_cpus=cpus, _temp_dir=str(private / "ray"))
        try:
            yield ray
        finally:
            ray.shutdown()


@flags.with_options(Serving)
def run(
    bundles: Bundles,
    options: dict[str, Any],
    replicas: Annotated[int, typer.Option(min=1)] = 2,
    cpus: Annotated[float, typer.Option(min=0, help="Cores for each replica.")] = 1,
    gpus: Annotated[
        float | None,
        typer.Option(min=0, help="GPUs for each replica, such as 0.5. By default they share all."),
    ] = None,
    host: Host = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    insecure: Insecure = False,
) -> None:
    """Serve bundles from several Ray Serve replicas, until SIGTERM or Ctrl-C."""
    settings = build(Serving, **options)
    require("cloud_server.listen", "server").check_exposure(host, settings, insecure)
    with _start_ray(replicas * cpus) as ray:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Ray's handler aborts a shutdown after 3 s
        if gpus is None:
            gpus = gpu_share(settings.device, replicas, int(ray.cluster_resources().get("GPU", 0)))
        serve = require("ray.serve", "ray")
        from cutline.ray_cluster import APPLICATION, Hub, plain_errors

        here = require("ray.util.scheduling_strategies", "ray").NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        folders = [folder.absolute() for folder in bundles]
        stored = home().absolute(), tokens_path().absolute()
        hub = ray.remote(Hub).options(num_cpus=0, scheduling_strategy=here).remote(folders, *stored)
        with plain_errors():
            ray.get(hub.start.remote())
        serve.start(http_options={"host": host, "port": port, "keep_alive_timeout_s": 600})
        try:
            serve.run(application(hub, settings, replicas, cpus, gpus), name=APPLICATION)
            print(f"Serving at http://{host}:{port} from {replicas} replicas", file=sys.stderr, flush=True)
            while True:  # if the hub dies, this raises, and whatever restarts the server can do so
                time.sleep(1)
                ray.get(hub.follow_calibrations.remote())
        finally:
            serve.delete(APPLICATION)
            ray.wait([hub.close.remote()], timeout=10)


if __name__ == "__main__":
    try:
        with naming_shortages():
            typer.run(run)
    except CutlineError as error:
        sys.exit(f"error: {error}")
