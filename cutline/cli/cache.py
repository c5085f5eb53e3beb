"""The command `cutline cache`."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any

import typer

from cutline.cli import flags, show
from shared.errors import NotFound, suggest


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the versions that no client is using.")
    ] = False,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's versions.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """List or clear the models that this device has fetched.

    Example:
        cutline cache --clear --model resnet18
    """
    from edge_client.api import open_store

    store = open_store()
    names = [version.record.name for version in store.versions()]
    if model and model not in names:
        raise NotFound(f"The cache has no model {model!r}. {suggest(model, names)}")
    if clear:
        before = store.size_bytes()
        store.remove([version.key for version in store.versions() if model in (None, version.record.name)])
        show.err.print(f"Freed {(before - store.size_bytes()) / 1e6:,.1f} MB.")
    rows: list[dict[str, Any]] = [
        {
            "model": version.record.name,
            "version": version.record.fingerprint,
            "size_bytes": store.size_bytes(version),
            "last_used": datetime.fromtimestamp(version.used_at).astimezone().isoformat(timespec="seconds"),
            "in_use": version.in_use,
        }
        for version in reversed(store.versions())
        if model in (None, version.record.name)
    ]
    size_bytes, limit_bytes = store.size_bytes(), round(store.limit_bytes)
    if as_json:
        return show.print_json({"versions": rows, "size_bytes": size_bytes, "limit_bytes": limit_bytes})
    lines = [
        (name, version, "in use" if in_use else str(used)[:16].replace("T", " "), f"{size / 1e6:,.1f}")
        for name, version, size, used, in_use in map(dict.values, rows)
    ]
    if lines:
        show.out.print(show.table(("model", "version", "last used", "MB"), lines, left=3))
    held = f"{store.home} holds {size_bytes / 1e6:,.1f} MB of models."
    return show.out.print(show.plain(f"{held} The limit, CUTLINE_CACHE_MB, is {limit_bytes / 1e6:,.0f}."))
