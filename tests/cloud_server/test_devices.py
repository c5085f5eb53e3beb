"""The devices' statuses, against a real server process."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing

import pytest

import cutline
from benchmarks.faults import FaultyLink
from cloud_server.fleet import Fleet, Model
from cutline.files.inputs import PHOTO
from dag.bundle.reader import Bundle
from edge_client.network.remote import Remote
from shared.calibration import Calibration, Trial
from shared.errors import DeadlineExceeded, Unauthorized
from shared.messages import Audited, DeviceReport
from shared.tokens import add_token, revoke_token
from tests import zoo
from tests.clips import write_clip
from tests.cloud_server.live import metric
from tests.edge_client.rtsp import camera_of_units, units_in
from tests.fleet import operating
from tests.zoo import eventually

OPERATOR, X = "the-operators-secret", zoo.image()


@pytest.fixture(autouse=True)
def _quick_reports(monkeypatch):
    monkeypatch.setattr("edge_client.client.REPORT_EVERY_S", 0.2)
    monkeypatch.setattr("edge_client.client.IDLE_REPORT_EVERY_S", 0.3)


@pytest.fixture
def start(tiny, tmp_path, fresh_home):
    return lambda: operating(tmp_path / "bundles", tiny, token=OPERATOR)


def statuses(operator):
    return [(name, row["status"]) for name, row in operator.devices().items()]


def test_every_device_has_its_status_with_trouble_first_also_after_a_restart(start):
    tokens = {name: add_token(name) for name in ("busy", "quiet", "closed", "dead", "stolen", "unboxed")}
    with start() as operator, ExitStack() as stack:
        link = stack.enter_context(FaultyLink(operator.server.port))

        def connect(name, url=operator.url):
            return stack.enter_context(cutline.connect(url, "tiny", token=tokens[name], cut="output"))

        operator.http.put("/models/tiny/profiles/measured", json=operator.model()["profile"])
        for split in (connect("busy"), connect("dead", link.url), connect("stolen")):
            split(X)
        connect("quiet"), connect("closed").close()
        eventually(lambda: all(operator.devices()[name]["calls"] for name in ("dead", "stolen")))
        link.mode = "cut_request"
        revoke_token("stolen")
        expected = [("dead", "silent"), ("unboxed", "silent"), ("stolen", "revoked"), ("busy", "active")]
        expected += [("quiet", "idle"), ("closed", "stopped"), ("measured", "stopped")]
        eventually(lambda: statuses(operator) == expected)
        for name, status in (("dead", "silent"), ("closed", "stopped")):
            assert metric(operator.http, "cutline_device_status", device=name, status=status) == 1
            assert metric(operator.http, "cutline_device_status", device=name) == 1
        assert list(operator.devices(limit=1)) == ["dead"] and "unboxed" not in operator.devices(model="tiny")
    with start() as operator:
        expected[3:] = [(name, "stopped") for name in ("busy", "closed", "measured", "quiet")]
        assert statuses(operator) == expected
        assert operator.devices()["busy"]["calls"] == 1 and operator.devices()["dead"]["seen_s_ago"] > 0


def test_a_device_with_no_calls_goes_on_reporting_even_after_a_timeout(start, monkeypatch):
    monkeypatch.setattr("edge_client.client.ACTIVE_S", 0)
    monkeypatch.setattr("edge_client.adapt.controller.ACTIVE_S", 0)
    with start() as operator, cutline.connect(operator.url, "tiny", token=OPERATOR, edge="quiet") as split:
        split._session.health.lose(DeadlineExceeded("The server did not answer in time."))
        since = time.monotonic() + 1
        eventually(lambda: time.monotonic() - since > (operator.devices()["quiet"]["seen_s_ago"] or 9))
        eventually(lambda: statuses(operator) == [("quiet", "idle")])
        split.close()
        assert statuses(operator) == [("quiet", "stopped")]


@pytest.mark.parametrize("active_s", [60, 0], ids=["active", "idle"])
def test_a_device_that_runs_alone_hears_that_it_is_revoked_and_the_log_names_it(
    start, monkeypatch, warnings, active_s
):
    monkeypatch.setattr("edge_client.client.ACTIVE_S", active_s)
    token = add_token("attic")
    with start() as operator:
        with cutline.connect(operator.url, "tiny", token=token, cut="output") as split:
            assert split.run(X).ran_locally
            revoke_token("attic")
            eventually(lambda: split._client.controller.routes["call"][0].outage)
            with pytest.raises(Unauthorized, match="'attic' was revoked"):
                split(X)
            eventually(lambda: any("'attic' was revoked" in line for line in list(operator.server.log)))
        assert sum("was revoked" in line for line in warnings) == 1
        fresh = add_token("attic")
        eventually(
            lambda: operator.http.get("/models", headers={"authorization": f"Bearer {fresh}"}).is_success
        )
        cutline.connect(operator.url, "tiny", token=fresh, cut="output").close()
        assert statuses(operator) == [("attic", "stopped")]
        assert operator.http.get("/models", headers={"authorization": f"Bearer {token}"}).status_code == 401


def test_a_device_names_its_camera_that_is_down_until_it_is_back(start, tmp_path):
    units = units_in(write_clip(tmp_path / "clip.h264", 200, bf="0"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        start() as operator,
        camera_of_units(*units) as door,
        cutline.connect(operator.url, "tiny", token=OPERATOR, edge="shop", cut="output") as split,
        closing(split.watch({"door": door, "till": f"rtsp://me:secret@127.0.0.1:{port}/till"})) as answers,
    ):

        def problems():
            return next(answers) and operator.devices().get("shop", {}).get("problems")

        assert eventually(problems) == ["Its source till is down."]
        assert metric(operator.http, "cutline_source_down", device="shop", source="till") == 1
        with camera_of_units(*units, port=port):
            eventually(lambda: problems() == [])
            assert metric(operator.http, "cutline_source_down") == 0


def test_a_program_that_ends_with_an_error_turns_silent(start):
    with start() as operator:
        with (
            pytest.raises(KeyError),
            cutline.connect(operator.url, "tiny", token=OPERATOR, edge="shop") as split,
        ):
            split(X)
            raise KeyError
        eventually(lambda: statuses(operator) == [("shop", "silent")])


def test_a_profile_of_a_model_that_a_device_does_not_run_raises_no_alarm(fresh_home):
    add_token("cam")
    fleet = Fleet(fresh_home / "tokens.json")
    fleet.add(DeviceReport(name="cam", model="a", version="1", calls=1, fallbacks=0, redos=0))
    found = fleet.statuses({name: Model("1", ["cam"]) for name in "ab"})
    assert [(one.model, one.status) for one in found] == [("a", "active"), ("b", "stopped")]


def test_a_client_that_only_posts_photos_is_not_silent(start):
    headers = {"authorization": f"Bearer {add_token('script')}"}
    with start() as operator:
        operator.http.post(
            "/models/tiny/predict", content=PHOTO.read_bytes(), headers=headers
        ).raise_for_status()
        assert statuses(operator) == [("script", "active")]


def test_a_forgotten_device_stays_gone_and_a_damaged_file_loses_only_its_own(start, fresh_home):
    with start() as operator:
        for name in ("kept", "sold", "damaged"):
            operator.http.post("/devices", json={"name": name, "model": "tiny", "version": ""})
        assert operator.http.delete("/models/tiny/profiles/sold").status_code == 204
    (path,) = (path for path in (fresh_home / "devices").iterdir() if "damaged" in path.read_text())
    path.write_text("{")
    with start() as operator:
        assert list(operator.devices()) == ["kept"] and any(str(path) in line for line in operator.server.log)


@pytest.mark.skipif(sys.platform == "win32", reason="there SIGTERM cannot be caught")
def test_infer_says_goodbye_when_its_service_is_stopped(start, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", 600)
    with start() as operator:
        command = [sys.executable, "-m", "cutline", "infer", *[clip] * 50, "--server", operator.url, "--json"]
        command += ["--model", "tiny", "--cut", "output", "--token", OPERATOR, "--edge", "box"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as infer:
            assert json.loads(infer.stdout.readline())
            infer.send_signal(signal.SIGTERM)
            infer.communicate()
        assert statuses(operator) == [("box", "stopped")] and infer.returncode == 130


def test_a_goodbye_waits_for_the_report_under_way_and_no_call_counts_twice(start, monkeypatch):
    send, heard, closing = Remote.report, threading.Event(), threading.Event()

    def slow(remote, report, deadline):
        """The server has counted the calls, and the device does not know that yet."""
        served = send(remote, report, deadline)
        if report.calls and not heard.is_set():
            heard.set()
            closing.wait(30)
            time.sleep(0.2)
        return served

    monkeypatch.setattr(Remote, "report", slow)
    monkeypatch.setattr("edge_client.client._GOODBYE_S", 30)
    with start() as operator:
        with cutline.connect(operator.url, "tiny", token=OPERATOR, edge="door", cut="output") as split:
            split(X)
            assert heard.wait(30)
            split(X)
            closing.set()
        assert statuses(operator) == [("door", "stopped")] and operator.devices()["door"]["calls"] == 2


def test_a_rollout_to_an_uncalibrated_version_is_marked_and_logged_at_both_ends(
    tiny, retrained, tmp_path, fresh_home, warnings
):
    shares = dict.fromkeys(("observed", "agreement", "low", "high"), 0.999)
    trial = Trial(cut=tiny.cut("block").key, codec="q8", sent_bytes=9, reply_bytes=9, **shares)
    calibration = Calibration(fingerprint=tiny.fingerprint, metric="top1", samples=5000, trials=[trial])
    folder = shutil.copytree(tiny.folder, tmp_path / "tiny")
    (folder / "calibration.json").write_text(calibration.model_dump_json())
    with (
        operating(tmp_path / "bundles", Bundle(folder)) as operator,
        cutline.connect(operator.url, "tiny", edge="door", cut="block", min_agreement=0.99) as split,
    ):
        assert eventually(lambda: operator.devices().get("door"))["problems"] == []
        assert not any("drafts" in line for line in warnings)
        operator.roll_out(retrained)
        (problem,) = eventually(lambda: split(X) is not None and operator.devices()["door"]["problems"])
        assert "not calibrated" in problem and any("sends no drafts" in line for line in warnings)
        assert any("the new version is not calibrated" in line for line in list(operator.server.log))
        assert 'cutline_drafting{device="door",model="tiny"} 0.0' in operator.http.get("/metrics").text


@pytest.mark.parametrize(
    ("audits", "misses", "words"),
    [
        (0, 0, "Too few audits (0) to tell whether it keeps the level of 99%"),
        (1, 1, "Too few audits (1)"),
        (9, 1, "Too few audits (9)"),
        (99, 0, "Too few audits (99)"),
        (100, 0, "100.0% in 100 audits (95% interval 50.0% to 100.0%), for the level of 99%"),
        (500, 8, "for the level"),
        (500, 20, "below the level of 99%"),
        (9, 4, "below the level of 99%"),
    ],
)
def test_audits_are_said_to_be_below_their_level_only_when_chance_cannot_explain_them(audits, misses, words):
    agreement = 1 - misses / audits if audits else None
    audited = Audited(audits=audits, agreement=agreement, low=0.5, high=1, drafting=True, level=0.99)
    assert words in audited.summary and audited.is_below == ("below" in words)


def test_the_list_forgets_the_longest_silent_and_shares_follow_recent_calls(monkeypatch, tmp_path):
    monkeypatch.setattr("cloud_server.fleet.MAX_DEVICES", 2)
    fleet = Fleet(tmp_path / "tokens.json")
    for name, calls, fallbacks in [("a", 10**6, 0), ("b", 1, 0), ("a", 1000, 1000), ("c", 0, 0)]:
        fleet.add(DeviceReport(name=name, model="m", version="v", calls=calls, fallbacks=fallbacks))
    rows = fleet.statuses({"m": Model("v", ())})
    assert [(row.name, row.fallback_share) for row in rows] == [("a", 0.5), ("c", 0)]
    assert len(list((tmp_path / "devices").iterdir())) == 2
