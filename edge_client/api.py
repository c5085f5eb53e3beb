"""The client as the commands and `cutline.connect` use it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_client.network.remote import Remote
from shared.messages import PlanReport
from shared.options import ClientOptions, Connection

if TYPE_CHECKING:
    from torch import nn

    from dag.planning.candidates import Candidate
    from edge_client.client import Client
    from edge_client.device import Device, LocalDevice
    from edge_client.network.store import Store


def ask_plan(url: str, name: str, connection: Connection, query: Mapping[str, Any]) -> PlanReport:
    with closing(Remote(url, name, connection)) as remote:
        return remote.plan(query)


def open_store() -> Store:
    from edge_client.network.store import Store

    return Store()


def open_client(
    url: str, name: str, model: nn.Module | None, options: ClientOptions, follow: bool = False
) -> Client:
    """With `follow`, it switches to each new version of the model, if it can."""
    from edge_client.client import Client
    from edge_client.versions import Versions

    return Client(Versions(Remote(url, name, options.connection), model, options, follow))


def open_folder(folder: Path, model: nn.Module | None, options: ClientOptions) -> LocalDevice:
    from dag.bundle.reader import Bundle
    from edge_client.device import LocalDevice

    return LocalDevice(Bundle(folder), model, options)


@contextmanager
def open_device(url: str, name: str, model: nn.Module | None, options: ClientOptions) -> Iterator[Device]:
    """For measuring this machine, and for several clients that share their layers."""
    from edge_client.contact import find_bundle
    from edge_client.device import Device
    from edge_client.network.cache import remember

    with closing(Remote(url, name, options.connection)) as remote:
        device = Device(find_bundle(remote), model, options)
        yield device
        remember(remote, device.info)


def client_on(
    device: Device, options: ClientOptions, tunnel: str | None = None, plan: Candidate | None = None
) -> Client:
    """Its calls go by way of the address `tunnel`, and its downloads directly. With a `plan`, it follows that alone."""
    from edge_client.client import Client
    from edge_client.session import open_session
    from edge_client.versions import OneVersion

    remote = device.remote.again(tunnel)
    return Client(OneVersion(remote, lambda: open_session(device, remote, options, fixed=plan)))


def patient_options(**values: Any) -> ClientOptions:
    """For a client that always waits for the server, so that no answer can come from the device unnoticed."""
    return ClientOptions.of(**values, fallback=False, deadline_ms=600_000)
