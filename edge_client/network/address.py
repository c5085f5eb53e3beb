"""A server's address, and what proves to each end who the other is."""

from __future__ import annotations

import base64
import os
import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from shared.errors import BadOption, one_line

_PORTS = {"http": 80, "https": 443}


class Address(NamedTuple):
    scheme: str
    user: str  # with its password, as the address spells them
    host: str
    port: int
    path: str

    @classmethod
    def of(cls, url: str) -> Address:
        with suppress(ValueError):  # its message may quote a password
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host = (parts.hostname or "").encode("idna").decode()
            if parts.scheme in _PORTS and re.fullmatch(r"[\w.:%-]+", host) and url.isprintable():
                port = _PORTS[parts.scheme] if parts.port is None else parts.port
                path = quote(parts.path, safe="/%:@!$&'()*+,;=").rstrip("/")
                return cls(parts.scheme, parts.netloc.rpartition("@")[0], host, port, path)
        shown = re.sub(r"(?s)^(\w+://)?.*@", r"\1", url)
        raise BadOption(f"{shown!r} is not a server's address. It should look like http://127.0.0.1:8000.")

    @property
    def netloc(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    def url(self, with_user: bool = False) -> str:
        user = f"{self.user}@" if with_user and self.user else ""
        return f"{self.scheme}://{user}{self.netloc}{self.path}"

    def authorization(self, token: str | None) -> dict[str, str]:
        """A user and password in the address are for a proxy in front of the server."""
        token = (token or os.environ.get("CUTLINE_TOKEN", "")).strip()
        if not token.isprintable():
            raise BadOption("CUTLINE_TOKEN holds a control character.")
        if token and self.user:
            raise BadOption(
                "A request can carry a token or a password, not both. Take the user out of the address."
            )
        if self.user:
            pair = unquote(self.user if ":" in self.user else f"{self.user}:")
            return {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        return {"authorization": f"Bearer {token}"} if token else {}


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise BadOption(f"Cannot read the CA file {ca_file}: {one_line(error)}.") from error
    system = ssl.get_default_verify_paths()
    if not (ca_file or context.get_ca_certs() or (system.capath and any(Path(system.capath).iterdir()))):
        import certifi  # python.org's Python for macOS knows no authority

        context.load_verify_locations(certifi.where())
    return context
