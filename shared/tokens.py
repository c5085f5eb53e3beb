"""The devices' tokens, as a server's machine stores them. Only their hashes are kept."""

from __future__ import annotations

import hashlib
import secrets
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from shared.errors import BadInput, BadOption, NotFound, one_line, suggest
from shared.machine import home, write_atomically
from shared.options import EdgeName
from shared.wire import DEVICE_TOKEN


class DeviceToken(BaseModel):
    name: EdgeName
    sha256: str
    models: list[str] | None = None  # None for all
    added: str = ""


class Tokens(BaseModel):
    format_version: Literal[1] = 1
    devices: list[DeviceToken] = []


def digest(token: bytes) -> str:
    """A token is 256 random bits, so a plain hash cannot be reversed."""
    return hashlib.sha256(token).hexdigest()


def tokens_path() -> Path:
    return home() / "tokens.json"


def read_tokens(path: Path) -> Tokens | None:
    """None if no token was ever added."""
    try:
        return Tokens.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError) as error:
        raise BadInput(
            f"Cannot read the tokens in {path} ({one_line(error)}). Restore it, or delete it and add them again."
        ) from None


@contextmanager
def _changing() -> Iterator[list[DeviceToken]]:
    path = tokens_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        tokens = read_tokens(path) or Tokens()
        yield tokens.devices
        write_atomically(path, tokens.model_dump_json(indent=2).encode())


def add_token(name: str, models: Sequence[str] | None = None) -> str:
    token, added = (
        DEVICE_TOKEN + secrets.token_urlsafe(32),
        datetime.now().astimezone().isoformat(timespec="seconds"),
    )
    try:
        new = DeviceToken(
            name=name,
            sha256=digest(token.encode()),
            models=None if models is None else list(models),
            added=added,
        )
    except ValidationError as error:
        raise BadOption(f"Bad {one_line(error)}.") from None
    with _changing() as devices:
        # Profiles are files, and some disks do not tell the cases apart.
        for taken in (one.name for one in devices if one.name.casefold() == name.casefold()):
            raise BadOption(
                f"{taken!r} has a token already. To replace it, first run: cutline token revoke {shlex.quote(taken)}"
            )
        devices.append(new)
    return token


def revoke_token(name: str) -> None:
    with _changing() as devices:
        if name not in (names := [one.name for one in devices]):
            raise NotFound(
                f"No device named {name[:64]!r} has a token in {tokens_path()}. {suggest(name, names)}"
            )
        del devices[names.index(name)]
