"""The devices' tokens, as a server's machine stores them. Only their hashes are kept."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import secrets
import shlex
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock
from pydantic import AwareDatetime, BaseModel, StringConstraints, ValidationError

from shared.errors import BadInput, BadOption, NotFound, one_line, suggest
from shared.machine import home, state_home, write_atomically
from shared.options import EdgeName
from shared.wire import DEVICE_TOKEN

_warn_once = cache(logging.getLogger("cutline").warning)  # a server looks for its tokens every second


class _Holder(BaseModel, extra="forbid"):
    name: EdgeName
    sha256: Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{64}$", to_lower=True)]


class RevokedToken(_Holder):
    """A token that opens nothing. It is kept so that the server can name the device that still sends it."""

    at: AwareDatetime


class DeviceToken(_Holder):
    models: list[str] | None  # None for all. It has no default, so that a lost line opens nothing.
    added: str = ""


class Tokens(BaseModel, extra="forbid"):
    format_version: Literal[1] = 1
    devices: list[DeviceToken]
    revoked: list[RevokedToken] = []


def digest(token: bytes) -> str:
    """Returns a token's SHA-256. A token is 256 random bits, so a plain hash cannot be reversed."""
    return hashlib.sha256(token).hexdigest()


def tokens_path() -> Path:
    """Returns the path of the tokens' file. One that version 0.2 left in the cache is first moved out of it."""
    path, cached = state_home() / "tokens.json", home() / "tokens.json"
    if path == cached or not os.path.lexists(cached):
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not os.path.lexists(path):
                _move(cached, path)
                _warn_once("The tokens were moved from %s to %s.", cached, path)
            elif os.path.lexists(cached):
                _warn_once("%s is ignored, because the tokens are in %s. Delete it.", cached, path)
    except OSError as error:
        _warn_once("Cannot move %s to %s: %s. Move it by hand.", cached, path, error.strerror)
    return path if os.path.lexists(path) else cached


def _move(source: Path, target: Path) -> None:
    """Moves a file, and deletes the source only once the target is whole. A link still points to the same file."""
    if source.is_symlink():
        target.symlink_to(source.resolve())
    else:
        write_atomically(target, source.read_bytes())
        shutil.copymode(source, target)
    source.unlink()


def _refuse_repeats(kind: str, names: Iterable[str]) -> None:
    """Raises ValueError for a name that is given twice, since the later entry could allow more than the earlier."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the {kind} {name!r} is given {count} times")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats("key", (key for key, _ in pairs))
    return dict(pairs)


def read_tokens(path: Path) -> Tokens | None:
    """Reads the tokens, or returns None if none was ever added. A file that is not wholly understood is refused."""
    try:
        tokens = Tokens.model_validate(json.loads(path.read_bytes(), object_pairs_hook=_json_object))
        _refuse_repeats("sha256", (one.sha256 for one in (*tokens.devices, *tokens.revoked)))
        return tokens
    except ValidationError as error:  # a misspelt key is both a missing one and an unknown one
        fault = "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:4])
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not path.is_symlink():
            return None
        fault = one_line(error)
    raise BadInput(
        f"Cannot read the tokens in {path} ({fault.removeprefix(': ')}). Mend it, or delete it and add them again."
    )


@contextmanager
def _changing() -> Iterator[Tokens]:
    """Yields the stored tokens under a lock, and writes them back."""
    path = tokens_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        tokens = read_tokens(path) or Tokens(devices=[])
        yield tokens
        unused = None if tokens.revoked else {"revoked"}
        write_atomically(path, tokens.model_dump_json(indent=2, exclude=unused).encode())


def _now() -> datetime:
    return datetime.now().astimezone().replace(microsecond=0)


def add_token(name: str, models: list[str] | None = None) -> str:
    """Stores a new token for a device, and returns it."""
    token, added = DEVICE_TOKEN + secrets.token_urlsafe(32), _now().isoformat()
    try:
        new = DeviceToken(name=name, sha256=digest(token.encode()), models=models, added=added)
    except ValidationError as error:
        raise BadOption(f"Bad {one_line(error)}.") from None
    with _changing() as tokens:
        # Profiles are files, and some disks do not tell the cases apart.
        for taken in (one.name for one in tokens.devices if one.name.casefold() == name.casefold()):
            raise BadOption(
                f"{taken!r} has a token already. To replace it, first run: cutline token revoke {shlex.quote(taken)}"
            )
        tokens.devices.append(new)
    return token


def revoke_token(name: str) -> None:
    with _changing() as tokens:
        if name not in (names := [one.name for one in tokens.devices]):
            raise NotFound(
                f"No device named {name[:64]!r} has a token in {tokens_path()}. {suggest(name, names)}"
            )
        for one in [one for one in tokens.devices if one.name == name]:
            tokens.devices.remove(one)
            tokens.revoked.append(RevokedToken(name=name, sha256=one.sha256, at=_now()))
