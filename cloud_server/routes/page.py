"""The page at the root: one static document, which holds nothing about the server's models."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

router = APIRouter()


def _read(*names: str) -> str:
    folder = files("cloud_server") / "page"
    return "".join((folder / name).read_text(encoding="utf-8") for name in names)


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@cache
def _document() -> tuple[str, str]:
    """The HTML, and a policy that lets it run its own script and style and reach only this server."""
    style, script = _read("style.css"), _read("charts.js", "controls.js")
    html = _read("index.html").replace("/* style */", style).replace("/* script */", script)
    return html, (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )


@router.get("/", include_in_schema=False)
def page() -> HTMLResponse:
    html, policy = _document()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


def locked_page() -> HTMLResponse:
    """For a browser, which cannot send the token until the page has asked for it."""
    response = page()
    response.status_code = 401
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
