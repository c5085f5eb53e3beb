import hashlib
import json
import shutil

import pytest

from cutline.server_process import ServerProcess
from shared.calibration import Calibration
from tests import zoo
from tests.cloud_server.live import answer, assert_answers, fields, infer, refusal
from tests.fleet import operating

GONE = (409, "weights_mismatch")


@pytest.fixture
def operator(tiny, tmp_path, fresh_home):
    with operating(tmp_path / "bundles", tiny) as running:
        yield running


def test_a_version_is_whole_whatever_becomes_of_its_folder(operator, tiny, retrained):
    shutil.copytree(retrained.folder, operator.folder / "tiny", dirs_exist_ok=True)
    assert_answers(infer(operator.http, fields(tiny, cut="stem")))
    assert operator.reload().json()["old_versions"] == [tiny.fingerprint]
    assert_answers(infer(operator.http, fields(tiny, cut="left")))
    zoo.assert_same(answer(infer(operator.http, fields(retrained))), zoo.tiny_model(1)(zoo.image()).detach())
    file = tiny.manifest.nodes["fc"].file
    for bundle in (tiny, retrained):
        data = operator.http.get(f"/models/tiny/files/{file}", params={"version": bundle.fingerprint}).content
        assert hashlib.sha256(data).hexdigest() == bundle.manifest.files[file].sha256
    assert refusal(infer(operator.http, fields(tiny, fingerprint=""))) == GONE


def test_an_idle_version_and_its_files_are_let_go(tiny, retrained, tmp_path, fresh_home):
    with operating(tmp_path / "bundles", tiny, "--keep-old-s", 0.5) as operator:
        operator.roll_out(retrained)
        zoo.eventually(lambda: not operator.model()["old_versions"])
        assert refusal(infer(operator.http, fields(tiny))) == GONE
        zoo.eventually(lambda: len(list((fresh_home / "serving").iterdir())) == 1)
    (killed,) = (fresh_home / "serving").iterdir()
    with ServerProcess(tiny.folder):
        assert not killed.exists()


def test_an_old_version_gives_way_when_memory_is_short(tiny, retrained, tmp_path, fresh_home):
    with operating(tmp_path / "bundles", tiny, "--engine-cache-mb", 5) as operator:
        operator.roll_out(retrained)
        assert refusal(infer(operator.http, fields(tiny))) == GONE
        assert operator.http.get("/device").json()["engines"] == 1


def test_a_calibration_stays_with_its_weights(operator, tiny, retrained):
    def calibration(bundle):
        return operator.http.get("/models/tiny", params={"version": bundle.fingerprint}).json()["calibration"]

    stored = Calibration(fingerprint=tiny.fingerprint, metric="top1", samples=1, trials=[]).model_dump_json()
    (operator.folder / "tiny/calibration.json").write_text(stored)
    zoo.eventually(lambda: operator.http.get("/models").json()[0]["calibration_id"])
    (operator.put(retrained) / "calibration.json").write_text(stored)
    assert calibration(tiny) and operator.reload().json()["calibration_id"] is None
    assert calibration(tiny) and calibration(retrained) is None


def test_models_come_and_go(operator, tiny, retrained):
    def served():
        return sorted(model["name"] for model in operator.http.get("/models").json())

    (operator.folder / "notes").mkdir()
    for name in ("second", "third", ".hidden", "../outside"):
        operator.put(retrained, name)
    (operator.put(tiny, "damaged") / "dag").write_text("input")
    assert operator.reload("second").json()["fingerprint"] == retrained.fingerprint
    assert served() == ["second", "third", "tiny"]
    assert operator.reload("damaged").json()["code"] == "bad_bundle"
    for name in ("notes", ".hidden", "..%2Foutside", "%2E%2E"):
        assert operator.reload(name).status_code == 404
    for name in ("second", "third"):
        shutil.rmtree(operator.folder / name)
    (operator.folder / "tiny/manifest.json").unlink()
    assert operator.reload("third").status_code == 204
    assert served() == ["tiny"]
    assert refusal(infer(operator.http, fields(retrained), "second")) == (404, "unknown_model")
    assert operator.reload().json()["code"] == "bad_bundle"
    assert_answers(infer(operator.http, fields(tiny)))


def test_profiles_outlive_weights_but_not_an_architecture_or_a_delete(
    operator, tiny, retrained, odd, fresh_home
):
    profile = operator.model()["profile"] | {"edge": "by the gate"}
    (folder := fresh_home / "registered/tiny" / tiny.fingerprint).mkdir(parents=True)
    (folder / "by%20the%20gate=onnx=cpu.json").write_text(json.dumps(profile))
    operator.http.put("/models/tiny/profiles/door", json=profile)
    operator.roll_out(retrained)
    assert sorted(operator.model()["edges"]) == ["by the gate", "door"]
    assert operator.http.get("/partition/best?model=tiny&link=4g&edge=door").status_code == 200
    assert [operator.http.delete("/models/tiny/profiles/by the gate").status_code for _ in range(2)] == [
        204,
        404,
    ]
    operator.roll_out(tiny)
    assert operator.model()["edges"] == ["door"]
    operator.roll_out(odd["words"][1])
    assert operator.model()["edges"] == []


def test_reports_are_checked(http, tiny):
    report = {"name": "door", "model": "tiny", "version": "0" * 32, "calls": 4, "redos": 1}
    assert http.post("/devices", json=report).json()["fingerprint"] == tiny.fingerprint
    (row,) = (row for row in http.get("/devices?model=tiny").json() if row["name"] == "door")
    assert (row["current"], row["redo_share"]) == (False, 0.25)
    assert http.get("/devices?model=other").json() == []
    for change in (
        {"name": "<b>"},
        {"redos": 5},
        {"plan": {"cut": "x" * 5000, "codec": "raw"}},
        {"model": "no"},
    ):
        assert http.post("/devices", json=report | change).status_code in (404, 422)
