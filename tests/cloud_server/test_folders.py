"""A server's folders, when they are damaged, replaced or deleted."""

import gc
import shutil
import threading
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from cloud_server.models.captured import CapturedModel
from cloud_server.models.folders import open_each
from cutline.server_process import ServerProcess
from shared.calibration import Calibration
from shared.errors import BadOption, Unavailable
from tests import zoo
from tests.cloud_server.live import answer, assert_answers, fields, infer, refusal, running
from tests.fleet import operating


def names(http):
    return sorted(model["name"] for model in http.get("/models").json())


def put(bundle, folder, samples=1):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(bundle.folder, folder)
    stored = Calibration(fingerprint=bundle.fingerprint, metric="top1", samples=samples, trials=[])
    (folder / "calibration.json").write_text(stored.model_dump_json())
    return folder


def test_a_damaged_bundle_does_not_stop_the_others_unless_there_are_none(tiny, tmp_path):
    for name in ("a", "z"):
        (put(tiny, tmp_path / name) / "dag").write_text("input")
    with pytest.raises(Unavailable, match="is damaged"):
        ServerProcess(tmp_path)
    put(tiny, tmp_path / "tiny")
    with ServerProcess(tmp_path) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        assert names(http) == ["tiny"]
        assert_answers(infer(http, fields(tiny)))
        assert any("z is not served" in line and "is damaged" in line for line in server.log)


def test_nor_does_a_model_that_fails_as_it_first_runs(tiny, tmp_path, monkeypatch):
    take_profile = CapturedModel.take_profile
    measure = CapturedModel.measure

    def fail(real):
        def run(self, *args):
            if self.bundle.name.startswith("bad"):
                raise RuntimeError("no kernel")
            return real(self, *args)

        return run

    monkeypatch.setattr(CapturedModel, "take_profile", fail(take_profile))
    monkeypatch.setattr(CapturedModel, "measure", fail(measure))
    put(tiny, tmp_path / "bad"), put(tiny, tmp_path / "tiny")
    with running(tmp_path, device="cpu") as live:
        assert names(live.http) == ["tiny"]
        put(tiny, tmp_path / "bad2"), put(tiny, tmp_path / "new")
        assert live.http.post("/models/tiny/reload").is_success
        assert names(live.http) == ["new", "tiny"]


def test_a_failed_reload_frees_what_it_made_without_waiting_for_the_collector():
    class Engine:
        pass

    def fail(_):
        made.append(weakref.ref(engine := Engine()))
        raise MemoryError(id(engine))

    made = []
    with ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        with suppress(MemoryError):
            open_each({"tiny": Path("tiny")}, fail, {}, "tiny")
        assert made[0]() is None


def test_a_model_that_has_gone_makes_room_before_a_new_one_is_loaded(tiny, tmp_path, monkeypatch):
    put(tiny, tmp_path / "served/old")
    with running(tmp_path / "served", device="cpu") as live:
        (tmp_path / "served/old").rename(tmp_path / "served/new")
        served_meanwhile = []
        monkeypatch.setattr(
            CapturedModel,
            "read_calibration",
            lambda *_: served_meanwhile.append([*live.state.versions.current]),
        )
        assert live.state.reload("new")
        assert served_meanwhile == [[]]


def test_a_replica_switches_to_a_version_that_lies_behind_a_link(tiny, retrained, tmp_path, fresh_home):
    put(retrained, tmp_path / "real/tiny")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    folders = {"tiny": tmp_path / "link/tiny"}
    with running(tiny.folder, device="cpu") as live:
        live.state.stage(folders)
        assert infer(live.http, fields(retrained)).is_success
        assert live.http.get("/models/tiny").json()["fingerprint"] == tiny.fingerprint
        live.state.switch(folders)
        assert live.http.get("/models/tiny").json()["fingerprint"] == retrained.fingerprint


def test_a_bundle_that_a_replica_cannot_serve_holds_up_no_other_rollout(tiny, retrained, odd, tmp_path):
    folders = {"gated": odd["gated"][1].folder, "tiny": put(retrained, tmp_path / "tiny")}
    with running(tiny.folder, device="cpu") as live:
        with pytest.raises(BadOption, match="--trust-code"):
            live.state.stage(folders, "gated")
        live.state.stage(folders, "tiny")
        live.state.switch(folders)
        assert [one["fingerprint"] for one in live.http.get("/models").json()] == [retrained.fingerprint]


@pytest.mark.parametrize("moment", ["copying", "copying slowly", "measuring"])
def test_a_bundle_that_is_replaced_during_the_start_is_served_whole(
    moment, tiny, retrained, tmp_path, monkeypatch, fresh_home
):
    folder = put(tiny, tmp_path / "tiny")
    owner, step = (CapturedModel, "measure") if moment == "measuring" else (shutil, "copyfile")
    real = getattr(owner, step)

    def replace_first(*args):
        monkeypatch.setattr(owner, step, real)
        if moment == "copying slowly":
            shutil.rmtree(folder)
            threading.Timer(0.1, put, (retrained, folder, 2)).start()
        else:
            put(retrained, folder, 2)
        return real(*args)

    monkeypatch.setattr(owner, step, replace_first)
    seed, bundle = (0, tiny) if moment == "measuring" else (1, retrained)
    with running(folder, device="cpu") as live:
        info = live.http.get("/models/tiny").json()
        assert (info["fingerprint"], info["calibration"]["samples"]) == (bundle.fingerprint, seed + 1)
        zoo.assert_same(answer(infer(live.http, fields(bundle))), zoo.tiny_model(seed)(zoo.image()).detach())


def test_a_server_goes_on_when_its_home_is_deleted(tiny, tmp_path, fresh_home):
    with operating(tmp_path / "bundles", tiny) as operator:
        for cut in ("stem", "left"):
            shutil.rmtree(fresh_home)
            assert_answers(infer(operator.http, fields(tiny, cut=cut)))
        shutil.rmtree(fresh_home)
        assert operator.http.get("/models/tiny/files/dag").content == (tiny.folder / "dag").read_bytes()
        shutil.rmtree(fresh_home)
        assert operator.http.get("/health/ready").is_success
        shutil.rmtree(operator.folder)
        assert_answers(infer(operator.http, fields(tiny, cut="block")))


def test_it_is_unready_and_says_why_if_the_folder_has_moved_on_too(tiny, retrained, tmp_path, fresh_home):
    with operating(tmp_path / "bundles", tiny) as operator:
        operator.put(retrained)
        shutil.rmtree(fresh_home)
        for response in (operator.http.get("/health/ready"), infer(operator.http, fields(tiny, cut="stem"))):
            assert refusal(response) == (503, "unavailable")
            assert "CUTLINE_HOME" in response.json()["message"]
        assert operator.reload().is_success and operator.http.get("/health/ready").is_success
        zoo.eventually(lambda: not operator.model()["old_versions"])
