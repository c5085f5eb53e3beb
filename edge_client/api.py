"""The client as the commands and `cutline.connect` use it. Each function imports only what it needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_client.network.remote import NO_DEADLINE, Remote
from shared.errors import BadOption, NoProfile
from shared.messages import Profile
from shared.options import ClientOptions, Connection, as_list

if TYPE_CHECKING:
    from torch import nn

    from dag.planning.plan import Plan
    from edge_client.cache.bundle import CachedBundle
    from edge_client.cache.store import Store
    from edge_client.device import Device, LocalDevice
    from edge_client.split import Opened, Split

_MAX_SERVERS = 16


@contextmanager
def open_served(url: str, name: str, connection: Connection) -> Iterator[CachedBundle]:
    """Yields a server's bundle, whose layers are downloaded only if they are read."""
    from edge_client.versions import find_bundle

    with closing(Remote(url, name, connection)) as remote:
        yield find_bundle(remote)


def stored_profile(bundle: CachedBundle, options: ClientOptions) -> Profile:
    """Returns the profile that the server would plan with. If there is none, the server's error says how to make it."""
    remote, engine = bundle.remote, options.placement.engine
    edge = remote.plan({"link": "lan", "edge": options.connection.edge, "engine": engine}).edge
    if profile := remote.profile(edge, engine, "auto", bundle.fingerprint, NO_DEADLINE):
        return profile
    raise NoProfile(f"The profile of {edge!r} has just been deleted. Run cutline profile on that device.")


def open_store() -> Store:
    from edge_client.cache.store import Store

    return Store()


def open_split(
    kind: type[Opened],
    urls: str | Iterable[str],
    name: str,
    model: nn.Module | None,
    options: ClientOptions,
    follow: bool = False,
) -> Opened:
    """Connects to the servers. With `follow`, the split switches to each new version of the model."""
    from dag.engines.backend import backend_named
    from edge_client.client import reach
    from edge_client.versions import Versions

    if not options.placement.runs_own_model:
        backend_named(options.placement.engine)
    listed = as_list(urls)
    if not 0 < len(listed) <= _MAX_SERVERS:
        raise BadOption(f"Give the addresses of 1 to {_MAX_SERVERS} servers, not of {len(listed)}.")
    with ExitStack() as failing:
        opened = (failing.enter_context(closing(Remote(url, name, options.connection))) for url in listed)
        remotes = {remote.key: remote for remote in opened}.values()
        split = kind(
            reach([Versions(remote, model, options, follow, len(remotes) > 1) for remote in remotes])
        )
        failing.pop_all()
    return split


def open_folder(folder: Path, model: nn.Module | None, options: ClientOptions) -> LocalDevice:
    from dag.bundle.reader import Bundle
    from edge_client.device import LocalDevice

    return LocalDevice(Bundle(folder), model, options)


@contextmanager
def open_device(url: str, name: str, model: nn.Module | None, options: ClientOptions) -> Iterator[Device]:
    """Sets this machine up for a served model, to measure it or to share its layers among several splits."""
    from edge_client.cache.bundle import remember
    from edge_client.device import Device
    from edge_client.versions import find_bundle

    with closing(Remote(url, name, options.connection)) as remote:
        device = Device(find_bundle(remote), model, options)
        yield device
        remember(remote, device.bundle.served)


@contextmanager
def split_on(
    device: Device, options: ClientOptions, tunnel: str | None = None, plan: Plan | None = None
) -> Iterator[Split]:
    """Opens a split on a device. Calls go through `tunnel`, and downloads directly. With a `plan`, it runs no other."""
    from edge_client.client import Client
    from edge_client.connect import open_replica
    from edge_client.split import Split

    with (
        closing(device.bundle.remote.again(tunnel)) as remote,
        Split(Client([open_replica(device, remote, options, fixed=plan)])) as split,
    ):
        yield split


def patient_options(**values: Any) -> ClientOptions:
    """Returns the options of a split that always waits for the server, so that the device never answers unnoticed."""
    return ClientOptions.of(**values, fallback=False, deadline_ms=600_000)
