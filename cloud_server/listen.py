"""Running the app on uvicorn."""

from __future__ import annotations

import gc
import ipaddress
import logging
import signal
import socket
import ssl
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import uvicorn

from cloud_server.app import create_app
from cloud_server.connections import TimedProtocol, most_connections
from cloud_server.scheduler import Scheduler
from dag.devices import usable_threads
from shared.errors import BadOption, one_line
from shared.options import Serving

log = logging.getLogger("cutline")

_KEEP_ALIVE_S = 600  # longer than the client's, so that the client is always the one to close
_DRAIN_S = 30


class _UntilBroken(uvicorn.Server):
    """Stops once the GPU has failed. Only a new process can use it again, and systemd or Docker then starts one."""

    def __init__(self, config: uvicorn.Config, scheduler: Scheduler) -> None:
        super().__init__(config)
        self._scheduler = scheduler

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._scheduler.broken is not None


def check_exposure(host: str, settings: Serving, insecure: bool) -> None:
    """Refuses to listen beyond loopback without a token, unless `insecure` is set."""
    try:
        addresses = {str(found[4][0]) for found in socket.getaddrinfo(host or "0.0.0.0", None)}
    except (OSError, UnicodeError) as error:
        raise BadOption(f"Cannot listen on {host!r}: {one_line(error)}. Choose another --host.") from error
    exposed = not all(ipaddress.ip_address(address).is_loopback for address in addresses)
    if exposed and not (settings.token or "").strip() and not insecure:
        raise BadOption(
            f"Listening on {host} lets other machines run and download the models. "
            "Set CUTLINE_TOKEN here and on the devices, or pass --insecure."
        )


def _bind(host: str, port: int) -> socket.socket:
    """Binds the port before the models load, so that one in use is reported at once. It listens only later."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    )
    # On Windows, SO_REUSEADDR would let two servers share the port.
    listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise BadOption(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from error
    return listener


def serve(
    folders: Sequence[Path],
    settings: Serving,
    host: str,
    port: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    insecure: bool,
) -> None:
    """Serves until SIGTERM or Ctrl-C, or raises if the GPU fails. The requests in flight are answered first."""
    check_exposure(host, settings, insecure)
    if tls_cert or tls_key:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls_cert or "", tls_key)
        except OSError as error:
            raise BadOption(
                f"--tls-cert and --tls-key must be a PEM certificate and its key: {one_line(error)}."
            ) from error
    with _bind(host, port) as listener:
        torch.set_num_threads(usable_threads())
        app = create_app(folders, settings)
        gc.freeze()  # a full collection over torch's objects would pause every request
        TimedProtocol.most = most_connections()
        config = uvicorn.Config(
            app,
            http=TimedProtocol,
            log_level="warning",
            access_log=False,
            server_header=False,
            date_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_DRAIN_S,
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
        )
        # uvicorn raises the signal again after draining; with this handler that is a clean exit.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        url = f"{'https' if tls_cert else 'http'}://{address}:{listener.getsockname()[1]}"
        log.info("Serving at %s", url)
        log.info("Open %s in a browser to see the plans and the devices.", url)
        scheduler = app.state.cutline.scheduler
        _UntilBroken(config, scheduler).run([listener])
    if scheduler.broken:
        raise scheduler.broken
