"""Devices and servers are upgraded at different times, so the first release is taken from git and run beside today's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cutline
from benchmarks.faults import FaultyLink
from cutline.server_process import ServerProcess
from edge_client.api import ask_plan
from shared.options import Connection
from tests import awkward, zoo

RELEASE, ROOT = "6577386", Path(__file__).parents[2]
X = zoo.image(7, batch=2)
CODECS = {"raw": 1e-4, "zstd": 1e-4, "pixels": 1e-4, "float16": 1e-2, "q8": 2e-2, "jpeg98": 5e-2}

# It runs in the old tree, with that tree's tests for its models.
_STORE = """
import sys, torch, cutline
from tests import awkward
torch.manual_seed(0)
cutline.prepare(awkward.ValueBranch().eval(), awkward.ValueBranch.inputs(), sys.argv[1])
"""
_CALL = """
import json, sys, torch, cutline
from tests import awkward, zoo
url, codecs, x, answers = sys.argv[1], sys.argv[2:], zoo.image(7, batch=2), {}
for codec in codecs:
    for own in (None, zoo.tiny_model()):
        cut = "input" if codec[0] in "pj" else "block.conv2"
        with cutline.connect(url, "tiny", own, cut=cut, codec=codec, fallback=False, device="cpu") as split:
            answers.setdefault(codec, []).append(split(x).tolist())
with cutline.connect(url, "tiny", edge="old", device="cpu") as split:
    answers["raw"] += [split(x).tolist(), *(y.tolist() for y in split.stream([x] * 3))]
torch.manual_seed(0)
model, rows = awkward.ValueBranch().eval(), torch.rand(2, 6)
with cutline.connect(url, "branch", model, cut="a", fallback=False) as split:
    torch.testing.assert_close(split(rows).scores, model(rows).scores.detach())
print(json.dumps([cutline.__file__, answers]))
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The release's tree, with the bundles that it made in `bundles`."""
    tree = tmp_path_factory.mktemp("release")
    archive = shutil.which("git") and subprocess.run(
        ["git", "archive", RELEASE], cwd=ROOT, capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip(f"this checkout has no git history that holds {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
    shutil.copytree(tree / "tests/golden/v1/tiny", tree / "bundles/tiny")
    subprocess.run([sys.executable, "-c", _STORE, "bundles/branch"], cwd=tree, check=True)
    return tree


def serve(old, tree):
    return ServerProcess(*(old / "bundles").iterdir(), "--trust-code", "--device", "cpu", cwd=tree)


def test_its_client_works_against_todays_server_and_its_cache_is_taken_over(old, fresh_home):
    with serve(old, ROOT) as server, FaultyLink(server.port) as link:
        command = [sys.executable, "-c", _CALL, link.url, *CODECS]
        source, answers = json.loads(
            subprocess.run(command, cwd=old, check=True, stdout=subprocess.PIPE).stdout
        )
        assert Path(source).is_relative_to(old)
        for codec, tolerance in CODECS.items():
            for answer in answers[codec]:
                zoo.assert_same(torch.tensor(answer), zoo.tiny_model()(X).detach(), tolerance)

        stored = {path: path.read_bytes() for path in (fresh_home / "profiles").rglob("*.json")}
        link.mode, link.cut_after_bytes = "cut_request", 0
        with cutline.connect(link.url, "tiny", edge="old", device="cpu") as split:
            zoo.assert_same(split(X), zoo.tiny_model()(X).detach())
        assert stored and all(path.read_bytes() == data for path, data in stored.items())
        assert {path.read_bytes() for path in (fresh_home / "profiles").rglob("*.json")} == {*stored.values()}


@torch.no_grad()
def test_todays_client_works_against_its_server(old, fresh_home):
    with serve(old, old) as server:
        for codec, tolerance in CODECS.items():
            cut = "input" if codec[0] in "pj" else "block.conv2"
            for own in (None, zoo.tiny_model()):
                with cutline.connect(server.url, "tiny", own, cut=cut, codec=codec, fallback=False) as split:
                    zoo.assert_same(split(X), zoo.tiny_model()(X), tolerance)
        with cutline.connect(server.url, "tiny", edge="new") as split:
            zoo.assert_same(list(split.stream([X] * 3)), [zoo.tiny_model()(X)] * 3)
        assert (
            ask_plan(
                server.url, "tiny", Connection(), {"link": "3g", "cut": "block", "min_agreement": 0.9}
            ).edge
            == "new"
        )
        torch.manual_seed(0)
        model, rows = awkward.ValueBranch().eval(), torch.rand(2, 6)
        with cutline.connect(server.url, "branch", model, cut="a", fallback=False) as split:
            zoo.assert_same(split(rows).scores, model(rows).scores)
