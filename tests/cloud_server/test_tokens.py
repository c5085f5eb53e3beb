"""Devices' tokens, against a real server process."""

import json
import os
import re
import shutil
from types import SimpleNamespace

import httpx
import pytest

import cutline
from cloud_server.app import ROUTERS
from cutline.server_process import ServerProcess
from shared.machine import using_home
from shared.tokens import add_token
from tests import zoo

OPERATOR = "the-operators-secret"
HEALTH = {
    f"{method} {root}/health/{kind}"
    for method in ("GET", "HEAD")
    for root in ("", "/v2")
    for kind in ("live", "ready")
}
FOR_ANY_MODEL = {"POST /probe", "GET /models", "GET /v2"}
FOR_ITS_MODELS = {
    "POST /devices",
    "GET /models/{name}",
    "GET /models/{name}/files/{file:path}",
    "POST /models/{name}/infer",
    "POST /models/{name}/predict",
    "GET /models/{name}/profiles/{edge}",
    "PUT /models/{name}/profiles/{edge}",
    *(
        f"{method} /v2/models/{{name}}{version}{rest}"
        for version in ("", "/versions/{version}")
        for method, rest in (("GET", ""), ("GET", "/ready"), ("GET", "/config"), ("POST", "/infer"))
    ),
}


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("server-home")
    with using_home(home):
        tokens = {"gate": add_token("gate"), "shed": add_token("shed", ["other"])}
    env = os.environ | {"CUTLINE_TOKEN": OPERATOR, "CUTLINE_HOME": str(home)}
    with ServerProcess(tiny.folder, env=env) as server, httpx.Client(base_url=server.url) as http:

        def ask(token, method, path, **options):
            return http.request(
                method, path, headers={"authorization": f"Bearer {token}"} if token else {}, **options
            )

        yield SimpleNamespace(server=server, home=home, ask=ask, **tokens)


def test_every_route_with_every_kind_of_token(fleet):
    routes = {
        f"{method} {route.path}" for router in ROUTERS for route in router.routes for method in route.methods
    }
    assert routes > HEALTH | FOR_ANY_MODEL | FOR_ITS_MODELS
    for route in sorted(routes | {"GET /openapi.json", "GET /nothing"}):
        method, path = route.split()

        def refusal(token, edge="gate", method=method, path=path):
            filled = path.replace(":path", "").format(name="tiny", edge=edge, version="1", file="dag")
            report = {"name": edge, "model": "tiny", "version": ""}
            status = fleet.ask(token, method, filled, json=report).status_code
            return status if status in (401, 403) else None

        is_open, is_personal = route in HEALTH, "{edge}" in route or route == "POST /devices"
        assert refusal(OPERATOR) is None, route
        assert refusal(None) == refusal("cutline_wrong") == (None if is_open else 401), route
        assert refusal(fleet.gate) == (None if route in HEALTH | FOR_ANY_MODEL | FOR_ITS_MODELS else 403), (
            route
        )
        assert refusal(fleet.shed, "shed") == (None if route in HEALTH | FOR_ANY_MODEL else 403), route
        assert not is_personal or refusal(fleet.gate, "shed") == 403, route


def test_a_device_takes_its_tokens_name_and_sees_no_other(fleet, tiny, fresh_home):
    profile = fleet.ask(OPERATOR, "GET", "/models/tiny").json()["profile"]
    fleet.ask(OPERATOR, "PUT", "/models/tiny/profiles/attic", json=profile).raise_for_status()
    with cutline.connect(fleet.server.url, "tiny", token=fleet.gate) as split:
        split(zoo.image())
    assert {row["name"]: row["calls"] for row in fleet.ask(OPERATOR, "GET", "/devices").json()}["gate"] == 1
    assert set(fleet.ask(OPERATOR, "GET", "/models/tiny").json()["edges"]) == {"gate", "attic"}
    assert fleet.ask(fleet.gate, "GET", "/models").json()[0]["edges"] == ["gate"]
    assert fleet.ask(fleet.shed, "GET", "/models").json() == []
    with pytest.raises(cutline.CutlineError, match="is only for other"):
        cutline.connect(fleet.server.url, "tiny", token=fleet.shed)


def test_a_running_server_takes_up_an_added_and_a_revoked_token(fleet, cli, monkeypatch):
    monkeypatch.setenv("CUTLINE_HOME", str(fleet.home))
    (token,) = cli("token", "add", "north door", "--model", "tiny,other").stdout.splitlines()
    assert all(
        token[8:].encode() not in path.read_bytes() for path in fleet.home.rglob("*") if path.is_file()
    )
    assert json.loads(cli("token", "list", "--json").stdout)[-1]["models"] == ["tiny", "other"]
    assert "has a token already" in cli("token", "add", "North Door").stderr
    assert "starts with a letter" in cli("token", "add", "../x").stderr
    zoo.eventually(lambda: fleet.ask(token, "GET", "/models").is_success)
    with cutline.connect(fleet.server.url, "tiny", token=token, cut="block", codec="raw") as split:
        assert not split.run(zoo.image()).ran_locally
        assert cli("token", "revoke", "north door").returncode == 0
        zoo.eventually(lambda: fleet.ask(token, "GET", "/models").status_code == 401)
        with pytest.raises(cutline.CutlineError, match="revoked"):
            split(zoo.image())
    assert (
        "north door" not in cli("token", "list").stdout
        and cli("token", "revoke", "north door").returncode == 1
    )


def test_the_log_names_who_changed_what_and_bounds_refusals_and_holds_no_token(fleet):
    profile = fleet.ask(OPERATOR, "GET", "/models/tiny").json()["profile"]
    fleet.ask(OPERATOR, "PUT", "/models/tiny/profiles/spare", json=profile)
    for _ in range(200):
        fleet.ask("cutline_guessed", "GET", "/models")
    for method, path in (("POST", "unload"), ("DELETE", "profiles/spare"), ("POST", "reload")):
        fleet.ask(OPERATOR, method, f"/models/tiny/{path}").raise_for_status()
    log = zoo.eventually(
        lambda: "deleted" in (text := "".join(fleet.server.log)).rpartition("reloaded")[0] and text
    )
    for deed in ("unloaded 'tiny'", "reloaded 'tiny'", "deleted the profile of 'spare'"):
        assert f"The operator at 127.0.0.1 {deed}" in log
    assert 0 < len(re.findall(" 401 unauthorized", log)) <= 30
    assert not any(secret in log for secret in (OPERATOR, fleet.gate, fleet.shed, "guessed"))


def status(server, token):
    return httpx.get(f"{server.url}/models", headers={"authorization": f"Bearer {token}"}).status_code


def test_devices_tokens_lock_a_server_that_has_no_operators(tiny, fresh_home):
    with ServerProcess(tiny.folder) as server:
        assert status(server, "any") == 200
        token = add_token("gate")
        zoo.eventually(lambda: (status(server, "any"), status(server, token)) == (401, 200))
        (fresh_home / "tokens.json").unlink()
        zoo.eventually(lambda: status(server, token) == 401)
        assert status(server, "any") == 401


@pytest.mark.parametrize("stored_in_cache", [False, True])
def test_tokens_outlive_the_cache_and_the_server_stays_closed(tiny, default_home, stored_in_cache):
    if stored_in_cache:  # as version 0.2 did
        with using_home(default_home / ".cache" / "cutline"):
            token = add_token("gate")
    else:
        token = add_token("gate")
    with ServerProcess(tiny.folder):
        pass
    shutil.rmtree(default_home / ".cache")
    with ServerProcess(tiny.folder) as server:
        assert (status(server, "any"), status(server, token)) == (401, 200)


@pytest.mark.parametrize(
    ("typed", "named"), [('"modles"', "devices.1.modles"), ("models", "line 13")], ids=["misspelt", "damaged"]
)
def test_devices_fall_back_while_the_tokens_cannot_be_read(fleet, fresh_home, typed, named):
    path, x = fleet.home / "tokens.json", zoo.image()
    whole = path.read_text()
    with cutline.connect(fleet.server.url, "tiny", token=fleet.gate, cut="block", codec="raw") as split:
        try:
            path.write_text(whole.replace('"models": [', f"{typed}: ["))
            zoo.eventually(lambda: status(fleet.server, fleet.gate) == 503)
            assert [status(fleet.server, one) for one in (fleet.shed, "any", OPERATOR)] == [503, 503, 200]
            result = split.run(x)
            assert result.ran_locally and "tokens.json" in result.fallback
            zoo.assert_same(result.output, zoo.tiny_model()(x).detach())
            zoo.eventually(lambda: any(named in line and str(path) in line for line in fleet.server.log))
        finally:
            path.write_text(whole)
        zoo.eventually(lambda: not split.run(x).ran_locally)
    assert fleet.ask(fleet.shed, "GET", "/models/tiny").status_code == 403
