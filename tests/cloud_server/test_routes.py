import pytest

from tests import zoo
from tests.cloud_server.live import fields, infer, metric, refusal


@pytest.fixture
def profile(live):
    return live.http.get("/models/words").json()["profile"]


def test_a_plan_needs_a_profile_and_takes_the_newest(live, profile):
    http, best = live.http, "/partition/best?model=words&link=4g"
    missing = http.get(best)
    assert refusal(missing) == (409, "no_profile")
    assert "cutline profile" in missing.json()["message"]
    assert http.put("/models/words/profiles/pi 4", json=profile).status_code == 204
    assert http.get("/models/words/profiles/pi 4").json() == profile | {"edge": "pi 4"}
    plan = http.get(best).json()
    assert plan["edge"] == "pi 4"
    assert {"input", "output"} <= {choice["cut"] for choice in (plan, *plan["runners_up"])}
    assert refusal(http.get(f"{best}&edge=other")) == (409, "no_profile")


@pytest.mark.parametrize("rate", ["0", "-1", "nan", "inf", "1e-320", "fast"])
def test_bad_rates(live, profile, rate):
    response = live.http.post(f"/partition/best?model=words&rtt_ms=1&bandwidth_mbps={rate}", json=profile)
    assert refusal(response) == (422, "bad_option")


def test_a_faster_server_shortens_its_own_stage_alone(live, profile):
    asked = "/partition/best?model=words&link=4g&cut=input&codec=raw&server_speedup="
    own, faster = (live.http.post(f"{asked}{times}", json=profile).json() for times in (1, 49))
    assert (own["server_speedup"], faster["server_speedup"]) == (1, 49)
    assert "49 times faster" in faster["reason"] and "faster" not in own["reason"]
    work_ms = [plan["predicted_ms"]["server"] - profile["call_ms"] for plan in (own, faster)]
    assert work_ms[1] == pytest.approx(work_ms[0] / 49)
    assert faster["predicted_ms"]["upload"] == own["predicted_ms"]["upload"]


@pytest.mark.parametrize("times", ["0", "-1", "nan", "inf", "fast"])
def test_bad_server_speedups(live, profile, times):
    response = live.http.post(f"/partition/best?model=words&link=4g&server_speedup={times}", json=profile)
    assert refusal(response) == (422, "bad_option") and "server_speedup" in response.json()["message"]


def test_profiles_that_are_refused(live, profile, monkeypatch):
    http = live.http
    assert refusal(http.put("/models/tiny/profiles/pi", json=profile)) == (409, "weights_mismatch")
    assert refusal(http.post("/partition/best?model=tiny&link=4g", json=profile)) == (409, "weights_mismatch")
    assert refusal(http.put("/models/words/profiles/.hidden", json=profile)) == (422, "bad_option")
    monkeypatch.setattr("dag.profiling.store.MAX_PROFILES", 0)
    assert refusal(http.put("/models/words/profiles/another", json=profile)) == (413, "too_large")


def test_a_home_that_cannot_be_written_is_no_500(live, profile, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(live.state, "_home", tmp_path / "file")
    assert refusal(live.http.put("/models/words/profiles/pi", json=profile)) == (503, "unavailable")


def test_metrics_count_stages_bytes_and_errors(live, tiny):
    http = live.http
    wanted = [
        ("cutline_requests_total", {"model": "tiny"}),
        ("cutline_batch_size_count", {}),
        ("cutline_errors_total", {"code": "unknown_model"}),
        *(("cutline_bytes_total", {"direction": way}) for way in ("sent", "received")),
        *(("cutline_stage_seconds_count", {"stage": stage}) for stage in ("receive", "queue", "compute")),
        ("cutline_request_seconds_count", {}),
    ]
    before = [metric(http, name, **labels) for name, labels in wanted]
    infer(http, fields(tiny))
    infer(http, fields(tiny), "no-such-model")
    for (name, labels), count in zip(wanted, before, strict=True):
        zoo.eventually(lambda name=name, labels=labels, count=count: metric(http, name, **labels) > count)
    assert "no-such-model" not in http.get("/metrics").text


def test_request_ids_are_in_headers_errors_and_the_log(http, server):
    first, second = http.get("/models/none"), http.get("/health/live")
    assert first.headers["x-request-id"] == first.json()["request_id"] != second.headers["x-request-id"]
    assert http.get("/models/none", headers={"x-request-id": "mine-7"}).json()["request_id"] == "mine-7"
    assert http.get("/models/none", headers={"x-request-id": "a b"}).json()["request_id"] != "a b"
    zoo.eventually(lambda: any("mine-7" in line for line in list(server.log)))


def test_every_json_reply_is_typed_in_openapi(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert {"/partition/best", "/models/{name}/infer", "/device", "/probe"} <= paths.keys()
    for path, operations in paths.items():
        for operation in operations.values():
            assert "ErrorReply" in str(operation["responses"]["4XX"]), path
            if typed := operation["responses"].get("200", {}).get("content", {}).get("application/json"):
                assert "$ref" in str(typed["schema"]), path
