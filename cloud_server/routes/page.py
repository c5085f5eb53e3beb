"""The page at the root and the reference at /docs: static documents, which hold nothing about the server's models.

Their addresses are all relative, since a proxy may strip a prefix that the server never sees.
"""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

import fastapi_offline
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from shared.options import LINKS

router = APIRouter(include_in_schema=False)

STATIC = "/static"

# Relative addresses would drop the last part of a prefix that was typed without its slash.
_ADD_SLASH = (
    'if (!location.pathname.endsWith("/")) location.replace(`${location.pathname}/${location.search}`)'
)
_SWAGGER = (
    '<link rel="stylesheet" href="static/swagger-ui.css"><script src="static/swagger-ui-bundle.js"></script>'
)
_REDOC = '<script src="static/redoc.standalone.js"></script>'
_POLICY = (
    "default-src 'none'; img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)


class Assets(StaticFiles):
    """The documents' scripts and styles, and the two viewers that `fastapi_offline` ships."""

    def __init__(self) -> None:
        super().__init__(packages=[("cloud_server", "page/static"), (fastapi_offline.__name__, "static")])

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"  # or an upgrade would mix old scripts with new ones
        return response


@cache
def _read(name: str) -> str:
    return (files("cloud_server") / "page" / name).read_text(encoding="utf-8")


def _document(name: str, allowed: str, **parts: str) -> HTMLResponse:
    html = Template(_read(name)).substitute(parts, login=_read("login.html"))
    return HTMLResponse(html, headers={"Content-Security-Policy": f"{_POLICY}; {allowed}"})


@router.get("/")
def page() -> HTMLResponse:
    links = "".join(
        f'<button data-bandwidth_mbps="{link.bandwidth_mbps:g}" data-rtt_ms="{link.rtt_ms:g}">{name}</button>'
        for name, link in LINKS.items()
    )
    digest = base64.b64encode(hashlib.sha256(_ADD_SLASH.encode()).digest()).decode()
    allowed = f"script-src 'self' 'sha256-{digest}'; style-src 'self'"
    return _document("index.html", allowed, slash=_ADD_SLASH, links=links)


def _reference(viewer: str) -> HTMLResponse:
    allowed = "script-src 'self'; style-src 'self' 'unsafe-inline'; worker-src blob:"
    return _document("docs.html", allowed, viewer=viewer)


@router.get("/docs")
def docs() -> HTMLResponse:
    return _reference(_SWAGGER)


@router.get("/redoc")
def redoc() -> HTMLResponse:
    return _reference(_REDOC)


def locked_page(path: str, accept: bytes) -> HTMLResponse | None:
    """Returns the document at `path` as a 401, if there is one, since a browser needs it to ask for the token."""
    documents = {"/": page} | ({"/docs": docs, "/redoc": redoc} if b"text/html" in accept else {})
    if path not in documents:
        return None
    response = documents[path]()
    response.status_code = 401
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
