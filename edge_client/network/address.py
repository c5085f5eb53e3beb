"""Parses a server's address, and finds the proxy, the credentials and the certificate authorities for it."""

from __future__ import annotations

import base64
import ipaddress
import os
import re
import ssl
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import httpcore
import httpx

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
        with suppress(ValueError, httpx.InvalidURL):  # its message may quote a password
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host = (parts.hostname or "").encode("idna").decode()
            if parts.scheme in _PORTS and re.fullmatch(r"[\w.:%-]+", host) and url.isprintable():
                port = _PORTS[parts.scheme] if parts.port is None else parts.port
                path = quote(parts.path, safe="/%:@!$&'()*+,;=").rstrip("/")
                address = cls(parts.scheme, parts.netloc.rpartition("@")[0], host, port, path)
                httpx.URL(address.url())
                return address
        shown = re.sub(r"(?s)^(\w+://)?.*@", r"\1", url)
        raise BadOption(f"{shown!r} is not a server's address. It should look like http://127.0.0.1:8000.")

    def url(self, with_user: bool = False) -> str:
        """Returns the address as a URL. The device's notes on a server are named by it, so its spelling must not change."""
        user = f"{self.user}@" if with_user and self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port == _PORTS[self.scheme] else f":{self.port}"
        return f"{self.scheme}://{user}{host}{port}{self.path}"

    def authorization(self, token: str | None) -> dict[str, str]:
        """Returns the header for the token, or for the address's user and password, which a proxy may ask for."""
        token = (token or os.environ.get("CUTLINE_TOKEN", "")).strip()
        if not token.isprintable():
            raise BadOption("CUTLINE_TOKEN holds a control character. Set it to the token alone.")
        if token and self.user:
            raise BadOption(
                "A request can carry a token or a password, not both. Take the user out of the address."
            )
        if self.user:
            pair = unquote(self.user if ":" in self.user else f"{self.user}:")
            return {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        return {"authorization": f"Bearer {token}"} if token else {}


def proxy_for(url: httpx.URL) -> httpcore.Proxy | None:
    """Returns the proxy that the environment names, or None if the address is this machine's or is in NO_PROXY."""
    proxies, host = urllib.request.getproxies_environment(), url.raw_host.decode()
    named = proxies.get(url.scheme) or proxies.get("all")
    if not named or re.fullmatch(r"(.+\.)?localhost\.?|(::ffff:)?127(\.\d+)+", host):
        return None
    if urllib.request.proxy_bypass_environment(url.netloc.decode(), proxies):  # type: ignore[attr-defined]
        return None
    for network in ("::/127", "0.0.0.0", *proxies.get("no", "").split(",")):  # the first holds :: and ::1
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    with suppress(ValueError, httpx.InvalidURL):
        proxy = httpx.Proxy(named if "://" in named else f"http://{named}")
        if proxy.url.scheme == "http":
            return httpcore.Proxy(str(proxy.url), proxy.raw_auth)
    raise BadOption(
        f"The proxy in {url.scheme.upper()}_PROXY or ALL_PROXY should look like http://proxy:3128. "
        f"Correct it, or add {host} to NO_PROXY."
    )


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Returns a context that trusts the authority in `ca_file`, or else the system's authorities."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise BadOption(f"Cannot read the CA file {ca_file}: {one_line(error)}. Give a PEM file.") from error
    system = ssl.get_default_verify_paths()
    if not (ca_file or context.get_ca_certs() or (system.capath and any(Path(system.capath).iterdir()))):
        import certifi  # python.org's Python for macOS knows no authority

        context.load_verify_locations(certifi.where())
    return context
