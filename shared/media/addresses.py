"""A camera's address as people type it, and how to name one without its password."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from urllib.parse import quote

from shared.errors import BadInput

# `Path` halves the slashes of an address, turns them round on Windows, and may put a folder in front.
_AS_PATH = re.compile(r"(?is)(?:.*[/\\])?[\s'\"]*(rtsps?|rtmps?|rtp|udp|tcp|srt|https?):[/\\](?![/\\])(.*)")
_QUOTES = " \t\r\n'\"<>\u2018\u2019\u201c\u201d"


def address_in(given: object) -> str | None:
    """The network address that a text or a path spells, without spaces or quotes round it. None if it is no address."""
    if not isinstance(given, str | os.PathLike):
        return None
    text = os.fsdecode(given).strip(_QUOTES)
    if found := re.match(r"(?s)(\w+)://(.*)", text):
        return f"{found[1].lower()}://{found[2]}"
    if found := _AS_PATH.match(text):
        return f"{found[1].lower()}://" + found[2].replace("\\", "/")
    return None


def name_of(source: str | int | os.PathLike[str]) -> str:
    """A file's or a camera's name for a message, without a user, a password or a query.

    Some cameras take their password in the path, so an address loses that too.
    """
    if isinstance(source, int):
        return f"the camera {source}"
    if address := address_in(source):
        return re.sub(r"(?s)(\w+://)(?:.*@)?(\[.*?\]|[^/?#:]*)(:\d+(?![^/?#]))?.*", r"\1\2\3", address)
    return re.sub(r"(?s)[^\s/\\:]{2,}:.*@", "", os.fsdecode(source))  # an address with a mistyped beginning


def distinct_names(sources: Sequence[str | int]) -> list[str]:
    """Returns each source's `name_of`. Equal ones, as of one recorder's channels, end in #1, #2 and so on."""
    names = list(map(name_of, sources))
    return [
        f"{name}#{names[: at + 1].count(name)}" if names.count(name) > 1 else name
        for at, name in enumerate(names)
    ]


def with_password_encoded(address: str) -> str:
    """The address with `/`, `?` and `#` in its password percent-encoded, since FFmpeg would end the host at them."""
    scheme, _, rest = address.partition("://")
    login, _, place = rest.rpartition("@")
    user, _, password = login.partition(":")
    if not password or re.search("[/?#]", user) or not re.search("[/?#]", password):
        return address
    host_and_port = re.split("[/?]", login)[0].rpartition("@")[2]
    if re.fullmatch(r"(localhost|[\w-]+(\.[\w-]+)+|\[.*\])(:\d+)?", host_and_port):
        return address  # the last @ belongs to the path or the query
    if re.fullmatch(r"[\w-]+:\d+", host_and_port):
        raise BadInput(
            f"It is not clear where the password ends in the address of {name_of(address)}. "
            "In a password, write / as %2F and ? as %3F. In a path or a query, write @ as %40."
        )
    return f"{scheme}://{user}:{quote(password, safe='%')}@{place}"
