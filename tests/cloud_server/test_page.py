import itertools
import os
import shutil
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from cutline.server_process import ServerProcess
from shared.calibration import Calibration, Trial

TOKEN = "open-sesame"
MARKUP = "<img src=x>"

expect.set_options(timeout=30_000)  # it only bounds a failure


@pytest.fixture(scope="module")
def api(tiny, tmp_path_factory):
    """A server with a token. `tiny` is calibrated and `lonely` has no device."""
    root = tmp_path_factory.mktemp("page")
    for name in ("tiny", "lonely"):
        shutil.copytree(tiny.folder, root / name)
    shares = dict.fromkeys(("observed", "agreement", "low", "high"), 0.96)
    trial = Trial(cut="stem.1", codec="q4", sent_bytes=9, reply_bytes=9, **shares)
    calibration = Calibration(fingerprint=tiny.fingerprint, metric="top1", samples=50, trials=[trial])
    (root / "tiny" / "calibration.json").write_text(calibration.model_dump_json())
    env = os.environ | {"CUTLINE_TOKEN": TOKEN, "CUTLINE_HOME": str(root / "home")}
    with (
        ServerProcess(root / "tiny", root / "lonely", "--engine", "walker", env=env) as server,
        httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {TOKEN}"}) as client,
    ):
        profile = client.get("/models/tiny").json()["profile"]
        profile["layers"] = [layer | {"time_ms": 20} for layer in profile["layers"]]
        client.put("/models/tiny/profiles/slow", json=profile).raise_for_status()
        yield client


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def locked(browser, api):
    """The page before it has the token. It may neither throw, break its policy, nor ask another host."""
    page, faults, asked = browser.new_page(), [], []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: asked.append(request.url))
    page.goto(str(api.base_url))
    yield page
    page.close()
    assert faults == []
    assert all(url.startswith(str(api.base_url)) for url in asked)


@pytest.fixture
def page(locked):
    locked.fill("#token", TOKEN)
    locked.press("#token", "Enter")
    expect(locked.locator("#result")).to_be_visible()
    return locked


def test_without_the_token_the_root_is_a_401_that_carries_only_the_static_page(api):
    refused, allowed = httpx.get(api.base_url), api.get("/")
    assert (refused.status_code, allowed.status_code) == (401, 200)
    assert refused.text == allowed.text and "lonely" not in refused.text
    assert refused.headers["www-authenticate"] == "Bearer"
    assert refused.headers["content-security-policy"].startswith("default-src 'none'")
    assert httpx.post(api.base_url).json()["code"] == "unauthorized"


def test_a_wrong_token_is_named_and_shows_nothing(locked):
    locked.fill("#token", "guess")
    locked.press("#token", "Enter")
    expect(locked.locator("#error")).to_contain_text("token is wrong")
    expect(locked.locator("#controls")).to_be_hidden()


def test_the_plan_follows_the_link(page):
    page.click("#links >> text=lan")
    expect(page.locator("#headline")).to_contain_text("Send the input")
    expect(page.locator("#bandwidth-text")).to_have_text("1,000 Mbit/s")
    page.fill("#rtt", "300")
    expect(page.locator("#headline")).to_contain_text("Run everything on the device")


def test_limits_and_calibration_change_the_plan(page):
    page.fill("#bandwidth", "-1")
    page.check("#keep")
    expect(page.locator("#ranking")).to_contain_text("ruled out by keep_input")
    expect(page.locator("#trials .quantised")).to_have_text("stem.1: q4, 9 B, 96%")
    page.select_option("#agreement", "0.95")
    expect(page.locator("#headline")).to_contain_text("Cut after stem.1")


def test_an_inspected_cut_shows_every_tensor_that_crosses(page):
    page.select_option("#cut", "block.conv1")
    expect(page.locator("#graph .strong")).to_contain_text(["stem.1 (sent)", "block.conv1 (sent)"])


def test_a_model_with_no_device_says_what_to_run(page, api):
    page.select_option("#model", "lonely")
    url = str(api.base_url).rstrip("/")
    expect(page.locator("#command")).to_contain_text(f"cutline profile --server {url} --model lonely")
    expect(page.locator("#result")).to_be_hidden()


def test_300_layers_fit_a_phone_in_order_and_names_stay_text(page, api):
    """The answers are a real plan's, stretched, since preparing such a model would take most of a minute."""
    names = ["input", MARKUP, *map(str, range(299))]
    plan = api.get("/partition/best", params={"model": "tiny", "link": "lan", "cut": "input"}).json()
    plan["runners_up"] = [plan | {"cut": name} for name in [*names[1:-1], "output"]]
    plan["layer_states"] = dict.fromkeys(names, 2) | {"input": 1}
    dag = "".join(f"{quote(a)} {quote(b)}\n" for a, b in itertools.pairwise([*names, "output"]))
    page.select_option("#model", "lonely")
    expect(page.locator("#empty")).to_be_visible()
    page.route("**/partition/best?*", lambda route: route.fulfill(json=plan))
    page.route("**/files/dag", lambda route: route.fulfill(body=dag))
    page.set_viewport_size({"width": 360, "height": 740})
    page.select_option("#model", "tiny")
    expect(page.locator("#times g")).to_have_count(301)
    expect(page.locator("#graph title")).to_contain_text(["input", MARKUP, "0", "1"])
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
