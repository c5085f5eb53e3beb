"""The files in deploy/. The page behind nginx is tested with the page."""

import re
import shlex
import ssl

import httpx
import numpy as np
import pytest
import typer.main

import cutline
from cutline.cli import app
from cutline.server_process import ServerProcess
from shared.tokens import add_token
from tests import zoo
from tests.clips import pictures, write_clip
from tests.manual import ROOT
from tests.proxies import behind_nginx


def test_a_device_fetches_and_watches_a_video_through_nginx(tiny, tmp_path, fresh_home):
    clip, token = write_clip(tmp_path / "clip.mp4", 60), add_token("gate")
    with ServerProcess(tiny.folder) as server, behind_nginx(server.port, tmp_path) as (url, certificate):
        options = {"token": token, "ca_file": certificate}
        with (
            cutline.connect(url, "tiny", cut="input", codec="source", fallback=False, **options) as remote,
            cutline.connect(url, "tiny", cut="output", **options) as local,
        ):
            for prediction, picture in zip(remote.watch(clip), pictures(clip), strict=True):
                assert prediction.result.codec == "source"
                np.testing.assert_allclose(
                    prediction.result.output, local(local.preprocess(picture)), atol=1e-5
                )
        with cutline.connect(url, "tiny", cut="block", codec="raw", fallback=False, **options) as split:
            assert split.run(zoo.image(batch=100)).bytes_sent > 2**20  # nginx's own limit


def test_a_trailing_slash_keeps_the_scheme_the_port_and_the_prefix_behind_nginx(server, tmp_path):
    with (
        behind_nginx(server.port, tmp_path) as (url, certificate),
        httpx.Client(verify=ssl.create_default_context(cafile=certificate), trust_env=False) as http,
    ):
        for typed, meant in {
            "": "/",
            "/docs/": "/docs",
            "/devices/?model=tiny": "/devices?model=tiny",
            "/models/tiny/": "/models/tiny",
        }.items():
            reply = http.get(url + typed, follow_redirects=True)
            assert (reply.status_code, reply.url) == (200, url + meant)
        assert http.post(f"{url}/probe/", content=b"abc", follow_redirects=True).json()["size_bytes"] == 3


@pytest.mark.parametrize("unit", ["server", "device"])
def test_a_units_command_parses(unit, monkeypatch):
    monkeypatch.setenv("CUTLINE_INPUT", "rtsp://user:secret@127.0.0.1/stream")
    text = (ROOT / f"deploy/cutline-{unit}.service").read_text(encoding="utf-8")
    _, name, *words = shlex.split(re.findall("ExecStart=(.*)", text)[0])
    parsed = typer.main.get_command(app).commands[name].make_context(name, words).params
    assert list(map(str, parsed.get("files") or parsed["bundles"])) in (
        ["rtsp://user:secret@127.0.0.1/stream"],
        ["/srv/cutline/bundles"],
    )
