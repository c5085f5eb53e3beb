"""The page and the reference, in Chromium. They share one file so that they share a browser and a server."""

import itertools
import os
import re
import shlex
import shutil
import signal
import socket
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import httpx
import pytest
import torch
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount
from torch import nn

import cutline
from benchmarks.fuzz import Gated
from cutline.server_process import ServerProcess
from shared.calibration import Calibration, Precisions, Threshold, Trial
from shared.machine import using_home
from shared.tokens import add_token
from tests import zoo
from tests.proxies import behind_nginx

TOKEN = "open-sesame"
MARKUP = "<img src=x>"
PHONE = {"width": 360, "height": 740}
REDOC_LOGO = "redoc/logo-mini.svg"  # on its makers' site, so the policy refuses it
BRANCHES = [f"inception_branch{index}.0" for index in range(4)]

expect.set_options(timeout=30_000)  # it only bounds a failure


class Wide(nn.Module):
    """Four branches that each begin by shrinking the input, and then a layer with two outputs."""

    def __init__(self):
        super().__init__()
        for name in BRANCHES:
            rest = (layer for _ in range(3) for layer in (nn.Conv2d(2, 2, 1), nn.Tanh()))
            self.add_module(name.removesuffix(".0"), nn.Sequential(nn.Conv2d(3, 2, 8, 8), *rest))

    def forward(self, x):
        first, second = torch.cat([branch(x) for branch in self.children()], 1).chunk(2, 1)
        return first * second


def gated():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Gated().eval()


def calibrate(folder, fingerprint, samples=500):
    """q4 is expected above 99% and not sure of it, but reaches it as a draft."""

    def trial(codec, sent_bytes, low, agreement, **more):
        shares = {"low": low, "agreement": agreement, "observed": agreement, "high": 1}
        return Trial(cut="stem.1", codec=codec, sent_bytes=sent_bytes, reply_bytes=9, **shares, **more)

    checks = [Threshold(0, 0, 4, 0.008, 0.013), Threshold(0.5, 0.02, 0, 0.001, 0.004)]
    calibration = Calibration(
        fingerprint=fingerprint,
        metric="top1",
        samples=samples,
        rows=samples,
        scores=0,
        trials=[
            trial("q4", 9, 0.987, 0.992, checks=checks),
            trial("q8", 900, 0.995, 0.999),
            trial("q6", 90, 0.95, 0.96, precisions=Precisions("int8")),
            trial("raw", 10**6, 0.96, 0.97, precisions=Precisions(server="int8")),
        ],
    )
    (folder / "next.json").write_text(calibration.model_dump_json())
    (folder / "next.json").replace(folder / "calibration.json")


def register(api, model, edge, time_ms=lambda layer: 20):
    profile = api.get(f"/models/{model}").json()["profile"]
    profile["layers"] = [layer | {"time_ms": time_ms(layer["name"])} for layer in profile["layers"]]
    api.put(f"/models/{model}/profiles/{edge}", json=profile).raise_for_status()


@pytest.fixture(scope="module")
def browser():
    """One that can reach nothing but loopback, and whose clock a test can move."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        context = playwright.chromium.launch(executable_path=chromium, args=[offline]).new_context(
            ignore_https_errors=True
        )
        context.clock.install()
        yield context


@pytest.fixture(scope="module")
def bundles(browser, tiny, tmp_path_factory):
    """`classifier` is calibrated, `gated` is split by replay, and `lonely` never has a device."""
    folder = tmp_path_factory.mktemp("page")
    for name in ("classifier", "lonely"):
        shutil.copytree(tiny.folder, folder / name)
    calibrate(folder / "classifier", tiny.fingerprint)
    cutline.prepare(Wide().eval(), (zoo.image(),), folder / "wide")
    cutline.prepare(gated(), (zoo.image(),), folder / "gated")
    return folder


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return os.environ | {"CUTLINE_TOKEN": TOKEN, "CUTLINE_HOME": str(tmp_path_factory.mktemp("page-home"))}


@pytest.fixture(scope="module")
def served(bundles, env):
    with ServerProcess(bundles, "--engine", "walker", "--trust-code", env=env) as server:
        yield server


@pytest.fixture(scope="module")
def api(served):
    with httpx.Client(
        base_url=served.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60
    ) as client:
        for edge in ("older", "slow"):
            register(client, "classifier", edge, lambda layer: 10 if layer.startswith("stem") else 20)
            register(client, "wide", edge, lambda layer: 0.1 if layer in BRANCHES else 100)
        yield client


@pytest.fixture
def tab(browser):
    """It may neither throw, break its policy, ask another host, nor put the token in an address."""
    page, faults, asked = browser.new_page(), [], []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("request", lambda request: asked.append(request.url))
    page.on("framenavigated", lambda frame: asked.append(frame.url))
    yield page
    page.close()
    assert [fault for fault in faults if not re.search(f"Failed to load|{REDOC_LOGO}", str(fault))] == []
    assert [
        url for url in asked if not re.match(rf"(blob:)?https?://127\.0\.0\.1:|.*{REDOC_LOGO}", url)
    ] == []
    assert [url for url in asked if TOKEN in url] == []


def sign_in(page, token=TOKEN):
    page.fill("#token", token)
    page.press("#token", "Enter")


def settled(page):
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")
    return page


@pytest.fixture
def visit(tab, served, api):
    def visit(url=served.url, **view):
        tab.goto(f"{url}/?{urlencode(view)}")
        sign_in(tab)
        expect(tab.locator("#controls")).to_be_visible()
        return settled(tab)

    return visit


def poll(page):
    page.clock.fast_forward(2000)


def address(page):
    return dict(parse_qsl(urlsplit(page.url).query))


def boxes(page, selector):
    """The text and the place of each match."""
    script = (
        "nodes => nodes.map(node => ({text: node.textContent, ...node.getBoundingClientRect().toJSON()}))"
    )
    return page.locator(selector).evaluate_all(script)


def test_without_the_token_the_root_is_a_401_that_carries_only_the_static_page(api):
    refused, allowed = httpx.get(api.base_url), api.get("/")
    assert (refused.status_code, allowed.status_code) == (401, 200)
    assert refused.text == allowed.text and "lonely" not in refused.text
    assert refused.headers["www-authenticate"] == "Bearer"
    assert refused.headers["content-security-policy"].startswith("default-src 'none'")
    assert httpx.post(api.base_url).json()["code"] == "unauthorized"


def test_only_the_static_files_are_open(served):
    def status(path):
        return httpx.get(served.url + path, headers={"Accept": "text/html"}).status_code

    assert status("/static/main.js") == 200
    assert status("/static/%2E%2E/index.html") == status("/static/%2E%2E/models") == 404
    assert status("/openapi.json") == status("/models") == 401


def test_a_wrong_token_is_named_and_shows_nothing_and_signing_out_forgets_the_right_one(tab, served):
    tab.goto(served.url)
    sign_in(tab, "guess")
    expect(tab.locator("#refused")).to_contain_text("token is wrong")
    expect(tab.locator("#controls")).to_be_hidden()
    sign_in(tab)
    tab.click("#logout")
    expect(tab.locator("#login")).to_be_visible()
    expect(tab.locator("#refused")).to_be_hidden()


def test_a_devices_token_is_named_and_the_form_stays(tab, served, env):
    with using_home(Path(env["CUTLINE_HOME"])):
        token = add_token("porch")
    zoo.eventually(
        lambda: httpx.get(f"{served.url}/models", headers={"Authorization": f"Bearer {token}"}).is_success
    )
    for path, shown in (("/", "#controls"), ("/docs", ".opblock")):
        tab.goto(served.url + path)
        sign_in(tab, token)
        expect(tab.locator("#refused")).to_contain_text("a device's")
        sign_in(tab)
        expect(tab.locator(shown).first).to_be_visible()
        tab.evaluate("sessionStorage.clear()")


def test_signing_in_while_the_server_is_down_is_tried_again(tab, bundles, env):
    arguments = bundles / "classifier", "--engine", "walker"
    with ServerProcess(*arguments, env=env) as first:
        tab.goto(first.url)
        expect(tab.locator("#login")).to_be_visible()
    sign_in(tab)
    expect(tab.locator("#error")).to_contain_text("does not answer")
    with ServerProcess(*arguments, port=first.port, env=env):
        poll(tab)
        expect(tab.locator("#controls")).to_be_visible()


def test_a_server_with_no_operators_token_asks_for_none(tab, bundles, fresh_home):
    add_token("porch")
    with ServerProcess(bundles / "classifier", "--engine", "walker") as server:
        tab.goto(server.url)
        expect(tab.locator("#refused")).to_contain_text("it has no operator's token")
        expect(tab.locator("#token")).to_be_hidden()


def test_a_faster_server_takes_the_work(visit):
    page = visit(model="classifier", bandwidth_mbps=1000, rtt_ms=1, server_speedup=0.001)
    expect(page.locator("#headline")).to_contain_text("Run everything on the device")
    page.fill("#server_speedup-slider", "1")
    expect(page.locator("#headline")).to_contain_text("Send the input")
    expect(page.locator("#reason")).to_contain_text("10 times faster")
    assert address(page)["server_speedup"] == "10"


def test_the_plan_follows_the_link_the_slower_device_and_a_limit(visit):
    page = visit(model="classifier")
    page.click("#links >> text=lan")
    expect(page.locator("#headline")).to_contain_text("Send the input")
    expect(page.locator("#bandwidth_mbps")).to_have_value("1000")
    page.fill("#rtt_ms-slider", "300")
    expect(page.locator("#headline")).to_contain_text("Run everything on the device")
    page.fill("#slowdown-slider", "1")
    expect(page.locator("#headline")).to_contain_text("Send the input")
    expect(page.locator("#reason")).to_contain_text("10 times slower")
    page.check("#keep_input")
    expect(page.locator("#ranking")).to_contain_text("input (all on the server): ruled out by keep_input")


def test_a_reload_and_back_give_the_same_view(visit, served):
    page = visit()
    selects = {"model": "wide", "edge": "older", "objective": "throughput", "min_agreement": "0.95"}
    numbers = {"bandwidth_mbps": "0.25", "rtt_ms": "700", "slowdown": "3"}
    for key, value in selects.items():
        page.select_option(f"#{key}", value)
    for key, value in numbers.items():
        page.fill(f"#{key}", value)
    settled(page).select_option("#cut", BRANCHES[3])
    page.check("#keep_input")  # a cut that is named is obeyed, though this one hides little
    values, shown = selects | numbers | {"cut": BRANCHES[3]}, settled(page).inner_text("#result")
    assert address(page) == values | {"keep_input": "true"}

    for leave, come_back in (
        (lambda: None, page.reload),
        (lambda: page.goto(f"{served.url}/health/live"), page.go_back),
        (lambda: (page.click("#links >> text=lan"), settled(page)), page.go_back),
    ):
        leave()
        come_back()
        for key, value in values.items():
            expect(page.locator(f"#{key}")).to_have_value(value)
        expect(page.locator("#keep_input")).to_be_checked()
        expect(page.locator("#links [aria-pressed=true]")).to_have_count(0)
        assert settled(page).inner_text("#result") == shown


def test_a_typed_number_is_one_step_back_and_a_bad_one_is_not_used(visit):
    page = visit(bandwidth_mbps=2)
    field = page.locator("#bandwidth_mbps")
    field.clear()
    field.press_sequentially("12.5")
    field.fill("-1")
    assert address(page)["bandwidth_mbps"] == "12.5"
    page.go_back()
    expect(field).to_have_value("2")


def test_an_address_that_cannot_be_shown_says_why(visit, served):
    page = visit(cut="nowhere")
    expect(page.locator("#cut-refusal")).to_contain_text("Unknown cut 'nowhere'")
    for query, message in ((f"model={MARKUP}", f"no model {MARKUP}"), ("slowdown=much", "slowdown")):
        page.goto(f"{served.url}/?{query}")
        expect(page.locator("#refusal")).to_contain_text(message)


def test_a_frozen_server_shows_as_waiting_and_then_as_silent_until_it_thaws(visit, served):
    page = visit(model="classifier", rtt_ms=300)
    served.process.send_signal(signal.SIGSTOP)
    try:
        page.click("#links >> text=lan")
        expect(page.locator("#waiting")).to_be_visible()
        expect(page.locator("#answers")).to_have_attribute("aria-busy", "true")
        page.clock.fast_forward(5000)
        expect(page.locator("#error")).to_contain_text("does not answer")
        with page.expect_event("requestfailed"):
            page.clock.fast_forward(30_000)
    finally:
        served.process.send_signal(signal.SIGCONT)
    poll(page)
    expect(page.locator("#headline")).to_contain_text("Send the input")
    expect(settled(page).locator("#error")).to_be_hidden()


def test_the_page_notices_a_stopped_server_and_its_return(visit, bundles, env):
    arguments = bundles / "classifier", "--engine", "walker"
    with ServerProcess(*arguments, env=env) as first:
        page = visit(first.url)
    poll(page)
    expect(page.locator("#error")).to_contain_text("does not answer")
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "true")
    with ServerProcess(*arguments, port=first.port, env=env):
        poll(page)
        expect(page.locator("#error")).to_be_hidden()
        expect(settled(page).locator("#headline")).to_be_visible()


def test_a_cut_across_four_branches_shows_four_tensors_and_each_layer_on_its_side(visit, api):
    page = visit(model="wide", bandwidth_mbps=0.5)
    expect(page.locator("#headline")).to_contain_text("Cut across branches")
    (frame,), (band,) = boxes(page, ".scroll:has(#graph)"), boxes(page, "#graph .band")
    device, sent, server = (boxes(page, f"#nodes .{kind}") for kind in ("device", "upload", "server"))
    assert [row["text"] for row in device] == ["input", *BRANCHES]
    assert [row["text"] for row in sent] == [f"{name}: 128 B" for name in BRANCHES]
    assert len(device) + len(server) == api.get("/models/wide").json()["layers"] + 1
    assert all(row["bottom"] < band["top"] for row in device)
    assert all(row["top"] > band["bottom"] for row in server)
    assert frame["top"] <= band["top"] and band["bottom"] <= frame["bottom"]
    expect(page.locator("#graph path.upload")).to_have_count(8)  # into each tensor, and out of it


def test_the_graph_opens_at_the_cut_scrolls_to_every_layer_and_stays_there(visit, api):
    cuts = api.get("/models/wide").json()["cuts"]
    page = visit(model="wide", cut=cuts[-2])
    frame, first = page.locator(".scroll:has(#graph)"), page.locator("#nodes g").first
    frame.scroll_into_view_if_needed()
    tensors = page.locator("#nodes .upload")
    expect(tensors).to_have_text([f"{cuts[-2]}[{index}]: 256 B" for index in (0, 1)])
    expect(tensors.last).to_be_in_viewport()
    expect(first).not_to_be_in_viewport()
    frame.hover()
    page.mouse.wheel(0, -5000)
    expect(first).to_be_in_viewport()
    page.wait_for_function("frame => frame.scrollTop === 0", arg=frame.element_handle())
    page.fill("#rtt_ms", "7")
    assert settled(page).evaluate("frame => frame.scrollTop", frame.element_handle()) == 0


def test_a_click_on_a_column_inspects_its_cut(visit):
    page = visit(model="classifier")
    page.click("#times [data-cut='block.conv1']")
    expect(page.locator("#nodes .upload")).to_contain_text(["stem.1", "block.conv1"])


def test_a_drafts_column_keeps_its_plan_when_it_is_inspected(tab, visit, api):
    """The pinned answer is made to differ, as it does whenever the best redo is at another cut."""

    def pin(route):
        plan = route.fetch().json()
        route.fulfill(
            json=plan | {"redo": None, "codec": "zstd"} if "cut=stem.1" in route.request.url else plan
        )

    tab.route("**/partition/best?*", pin)
    page = visit(model="classifier", min_agreement=0.99, bandwidth_mbps=0.1, rtt_ms=1)
    column = page.locator("#times [data-cut='stem.1'] title")
    before = column.text_content()
    page.click("#times [data-cut='stem.1']")
    expect(settled(page).locator("#cut")).to_have_value("stem.1")
    assert "redone" in before and column.text_content() == before and before in page.inner_text("#inspected")


def test_a_lossless_pass_has_the_size_that_would_be_sent(visit, api):
    asked = {"model": "classifier", "cut": "stem.1", "bandwidth_mbps": 0.001, "rtt_ms": 0}
    size_kb = api.get("/partition/best", params=asked).json()["bytes_sent"] / 1000
    row = visit(model="classifier").locator("#trials > div", has_text="lossless")
    assert float(re.search(r"([\d.]+) kB", row.inner_text())[1]) == pytest.approx(size_kb, 0.01)


def test_long_times_fit_beside_the_chart(visit):
    page = visit(model="classifier", slowdown=10_000, bandwidth_mbps=0.0001)
    (chart,), labels = boxes(page, "#times"), boxes(page, "#times > text")
    assert any(re.fullmatch(r"[\d,]{7,} ms", label["text"]) for label in labels)
    assert all(label["left"] >= chart["left"] for label in labels)


def test_the_ranking_is_in_the_order_of_its_figures_and_explains_a_choice_that_is_not_first(tab, visit, api):
    plan = api.get("/partition/best", params={"model": "classifier", "link": "4g", "runners_up": 99}).json()
    plan["runners_up"][-2]["predicted_ms"]["total"] = 0.5
    tab.route("**/partition/best?*", lambda route: route.fulfill(json=plan))
    page = visit(model="classifier")
    figures = [float(text.removesuffix(" ms")) for text in page.locator("#ranking .figure").all_inner_texts()]
    assert figures == sorted(figures) and figures[0] == 0.5
    expect(page.locator("#ranking > div").nth(1)).to_have_class("chosen")
    expect(page.locator("#ranking-note")).to_contain_text("chosen over a lower mean")


def test_the_device_stays_chosen_under_another_model(visit, served):
    page = visit(model="classifier")
    expect(page.locator("#edge")).to_have_value("slow")
    page.select_option("#edge", "older")
    page.select_option("#model", "lonely")
    expect(page.locator("#missing")).to_contain_text("The device older has no profile of lonely")
    expect(page.locator("#command")).to_contain_text(f"--server {served.url} --model lonely --edge older")
    expect(page.locator("#result")).to_be_hidden()
    page.select_option("#model", "wide")
    expect(settled(page).locator("#edge")).to_have_value("older")


def test_the_page_follows_a_new_model_its_devices_its_calibration_and_a_reload(visit, api, bundles, tiny):
    page, folder = visit(model="young"), bundles / "young"

    def reload(source):
        shutil.rmtree(folder, ignore_errors=True)
        if source:
            shutil.copytree(source, folder)
        api.post("/models/young/reload").raise_for_status()

    def sees(place, text):
        poll(page)
        expect(page.locator(place)).to_contain_text(text)
        expect(page.locator(place)).to_be_visible()

    reload(tiny.folder)
    sees("#missing", "No device has a profile of young")
    register(api, "young", "first")
    sees("#calibration", "Only exact plans")
    register(api, "young", "second")
    sees("#edge", "second")
    expect(page.locator("#edge")).to_have_value("first")
    register(api, "young", "first", lambda layer: 0)
    page.clock.fast_forward(15_000)
    sees("#headline", "Run everything on the device: 0 ms")
    calibrate(folder, tiny.fingerprint, samples=77)
    sees("#calibration", "77 samples")
    reload(bundles / "wide")
    register(api, "young", "first")
    sees("#graph", BRANCHES[0])
    expect(page.locator("#calibration")).to_contain_text("Only exact plans")
    reload(None)
    sees("#refusal", "no model young")


def test_the_agreement_chart_names_its_dots_and_places_them_as_the_planner_judges_them(visit):
    page = visit(model="classifier", min_agreement=0.99, bandwidth_mbps=0.1, rtt_ms=1)
    expect(page.locator("#trials .chosen")).to_have_text("99%")
    for name, figures, meets in (
        ("stem.1, q4", "sure of 98.7%, expects 99.2%", False),
        ("stem.1, q8", "sure of 99.5%", True),
        ("stem.1, q6, int8 device", "sure of 95%", False),
        ("This plan: stem.1, q4, with its redos", "sure of 99.6%", True),
    ):
        row = page.locator("#trials > div").filter(has=page.get_by_text(name, exact=True))
        expect(row).to_contain_text(figures)
        expect(row).to_have_class(re.compile("meets" if meets else "misses"))
        dot, level = (row.locator(part).bounding_box() for part in (".dot", ".level"))
        assert (dot["x"] + dot["width"] / 2 > level["x"]) == meets
    expect(page.locator("#headline")).to_contain_text("Cut after stem.1, as a draft")
    expect(page.locator("#inspected")).to_contain_text("2% of calls are redone by cutting at")


def test_the_command_for_a_replayed_model_asks_for_its_source(visit, cli, monkeypatch):
    page = visit(model="gated", edge="board")
    _, _, *command, flag, _ = shlex.split(page.inner_text("#command"))
    assert flag == "--source"
    monkeypatch.setenv("CUTLINE_TOKEN", TOKEN)

    bare = cli(*command)
    assert bare.returncode == 0 and "--source" in bare.stderr
    poll(page)
    expect(page.locator("#reason")).to_contain_text("add --source")

    whole = cli(*command, flag, f"{__file__}:gated", "--repeats", 1)
    assert whole.returncode == 0 and "--source" not in whole.stderr
    page.reload()
    expect(page.locator("#cut")).to_contain_text("second")
    expect(page.locator("#reason")).not_to_contain_text("--source")


def test_under_throughput_the_charts_measure_frames_per_second(visit, api):
    view = {"model": "classifier", "objective": "throughput", "bandwidth_mbps": 5, "rtt_ms": 300}
    page, plan = visit(**view), api.get("/partition/best", params=view).json()
    expect(page.locator("#times-title")).to_contain_text("frames per second")
    assert " ms" not in page.text_content("#times") + page.text_content("#ranking")
    local = next(choice for choice in plan["runners_up"] if choice["cut"] == "output")
    (best,), (alone,) = (
        boxes(page, f"#times [data-cut='{one['cut']}'] rect[class]") for one in (plan, local)
    )
    assert best["height"] / alone["height"] == pytest.approx(
        plan["frames_per_s"] / local["frames_per_s"], 0.05
    )
    bars = [bar["width"] for bar in boxes(page, "#ranking .bar i")]
    assert bars[0] == pytest.approx(max(bars), abs=1) and bars[0] > 2 * bars[-1]


def test_a_phone_has_a_short_headline_whole_words_and_controls_that_can_be_tapped(tab, visit):
    tab.set_viewport_size(PHONE)
    page = visit(model="wide", bandwidth_mbps=0.5)
    assert page.locator("#headline").bounding_box()["height"] < 60
    assert page.locator("#keep_input").bounding_box()["width"] >= 20
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    broken_words = """nodes => nodes.flatMap(node => [...node.childNodes]).filter(text => {
        const range = new Range();
        range.selectNode(text);
        return text.length && !/[ -]/.test(text.data) && range.getClientRects().length > 1;
    }).map(text => text.data)"""
    expect(page.locator("#ranking .name").first).to_have_text("+".join(BRANCHES))
    assert page.locator("#result :is(p, span)").evaluate_all(broken_words) == []


def test_300_layers_fit_a_phone_in_order_and_names_stay_text(tab, visit, api):
    """The answers are a real plan's, stretched, since preparing such a model would take most of a minute."""
    names = ["input", MARKUP, *map(str, range(299))]
    info = api.get("/models/classifier").json() | {"cuts": [*names[:-1], "output"]}
    plan = api.get("/partition/best", params={"model": "classifier", "link": "lan", "cut": "input"}).json()
    plan["runners_up"] = [plan | {"cut": name} for name in info["cuts"][1:]]
    plan["layer_states"] = dict.fromkeys(names, 2) | {"input": 1}
    dag = "".join(f"{quote(a)} {quote(b)}\n" for a, b in itertools.pairwise([*names, "output"]))
    tab.route("**/models/classifier", lambda route: route.fulfill(json=info))
    tab.route("**/partition/best?*", lambda route: route.fulfill(json=plan))
    tab.route("**/files/dag", lambda route: route.fulfill(body=dag))
    tab.set_viewport_size(PHONE)
    page = visit(model="classifier")
    expect(page.locator("#times g")).to_have_count(301)
    assert page.locator("#nodes .server").all_text_contents() == names[1:]
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def row_of(page, name):
    return page.locator("#devices tbody tr").filter(has=page.get_by_text(name, exact=True))


def test_devices_in_trouble_come_first_and_are_named_at_the_top_among_many(visit, api, tiny):
    def report(name, **fields):
        fields |= {"name": name, "model": "lonely", "version": tiny.fingerprint}
        api.post("/devices", json=fields).raise_for_status()

    audited = {"audits": 9, "agreement": 8 / 9, "low": 0.565, "high": 0.98, "drafting": True, "level": 0.99}
    stopped = audited | {
        "audits": 200,
        "agreement": 0.98,
        "drafting": False,
        "why_no_drafts": "unlike_inputs",
    }
    reports = {
        "dead": {"next_report_s": 0.001},
        "shop": {"sources_down": [MARKUP]},
        "few": {"audited": audited},
        "drifted": {"audited": stopped},
    } | {f"cam{index}": {"calls": 1} for index in range(110)}
    try:
        for name, fields in reports.items():
            report(name, **fields)
        page = visit()
        expect(page.locator("#devices tbody th", has_text=re.compile(r"^cam\d"))).to_have_count(110)
        expect(page.locator("#devices tbody th").first).to_have_text("dead")
        expect(page.locator("#trouble")).to_contain_text("dead is silent")
        expect(row_of(page, "shop")).to_contain_text(f"Its source {MARKUP} is down")
        expect(row_of(page, "few")).to_contain_text(
            "Too few audits (9) to tell whether it keeps the level of 99%"
        )
        for words in ("drafts have stopped", "98.0% in 200 audits", "no drafts at present"):
            expect(row_of(page, "drifted")).to_contain_text(words)
        assert page.locator("img").count() == 0 and "exact" not in page.inner_text("#devices")
    finally:
        for name in reports:
            api.delete(f"/models/lonely/profiles/{name}")


def test_the_table_follows_the_devices_reports_and_marks_an_old_version(visit, api, tiny):
    page = visit()
    plan = {"cut": MARKUP, "codec": "q4", "device_precision": "int8", "server_precision": "float32"}
    current = {"name": "gate (north)", "version": tiny.fingerprint, "calls": 200, "fallbacks": 5, "redos": 20}
    for report in (
        {"name": "attic", "version": "f" * 32},
        current | {"plan": plan, "link": {"bandwidth_mbps": 4.2, "rtt_ms": 61}},
    ):
        api.post("/devices", json=report | {"model": "classifier"}).raise_for_status()
    poll(page)
    oldest, newest = (row_of(page, name).locator("th, td") for name in ("attic", "gate (north)"))
    recently = re.compile(r"\d+ seconds? ago")
    cells = [f"{MARKUP}, q4, int8 device", "4.2 Mbit/s, 61 ms", "200", "2.5%", "10%", "\N{EN DASH}", "Forget"]
    expect(newest).to_have_text(
        ["gate (north)", "active", recently, "classifier", tiny.fingerprint[:8], *cells]
    )
    expect(oldest.locator("mark")).to_have_text("old")
    assert page.locator("img").count() == 0


@pytest.mark.parametrize("button", ["#forget", "#devices button[data-edge=spare]"])
def test_a_profile_is_deleted_only_once_that_is_confirmed(visit, api, button):
    register(api, "wide", "spare")
    api.post("/devices", json={"name": "spare", "model": "wide", "version": ""}).raise_for_status()
    page = visit(model="wide", edge="spare")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.click(button)
    assert "spare" in api.get("/models/wide").json()["edges"]
    page.once("dialog", lambda dialog: dialog.accept())
    page.click(button)
    expect(page.locator("#edge option")).to_have_text(["slow", "older"])
    assert api.get("/models/wide").json()["edges"] == ["slow", "older"]


@contextmanager
def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


@pytest.fixture(scope="module")
def prefixes(bundles, env, api):
    """One app, under /mounted as Starlette mounts it and under /proxied with the prefix stripped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_HOME", env["CUTLINE_HOME"])
        app = cutline.create_app(bundles / "classifier", engine="walker", token=TOKEN)
    mounting = Starlette(routes=[Mount("/mounted", app)])

    async def front(scope, receive, send):
        if not scope["path"].startswith("/proxied"):
            return await mounting(scope, receive, send)
        return await app(scope | {"path": scope["path"].removeprefix("/proxied") or "/"}, receive, send)

    with listening(front) as url:
        yield url
    app.state.cutline.close()


def assert_try_it_out_works(page, root):
    route = page.locator(".opblock").filter(has=page.locator("[data-path='/models']"))
    for button in (".opblock-summary-control", ".try-out__btn", ".execute"):
        route.locator(button).click()
    expect(route.locator(".live-responses-table")).to_contain_text('"name": "classifier"')
    expect(route.locator(".request-url")).to_contain_text(f"{root}/models")
    assert TOKEN not in page.content()


def test_docs_ask_for_the_token_and_send_it_with_no_internet_and_redoc_shares_it(tab, served):
    tab.goto(f"{served.url}/docs")
    sign_in(tab)
    assert_try_it_out_works(tab, served.url)
    tab.goto(f"{served.url}/redoc")
    expect(tab.locator("h2", has_text="Best Partition").first).to_be_visible()


@pytest.mark.parametrize("prefix", ["/mounted", "/proxied"])
def test_the_page_and_docs_work_under_a_prefix_that_is_typed_without_its_slash(tab, prefixes, prefix):
    tab.goto(f"{prefixes}{prefix}?edge=absent")
    sign_in(tab)
    expect(tab.locator("#command")).to_contain_text(f"--server {prefixes}{prefix} --model classifier")
    tab.click("nav a")
    assert_try_it_out_works(tab, prefixes + prefix)


def test_the_page_and_the_reference_work_behind_nginx_and_link_to_each_other(visit, served, tmp_path):
    with behind_nginx(served.port, tmp_path) as (url, _):
        page = visit(url, model="classifier")
        expect(page.locator("#ranking")).to_be_visible()
        page.get_by_text("Routes", exact=True).click()
        assert_try_it_out_works(page, url)
        page.click("#back a")
        assert settled(page).url.startswith(f"{url}/")


def test_the_controls_show_what_the_address_says(visit):
    page = visit(model="classifier", keep_input=1, objective="energy")
    expect(page.locator("#keep_input")).to_be_checked()
    expect(page.locator("#objective")).to_have_value("energy")
    expect(page.locator("#power_w")).to_have_value("5")
    expect(page.locator("#ranking .figure").first).to_contain_text(" J")
    page.goto(page.url.replace("energy", "speed"))
    expect(page.locator("#refusal")).to_contain_text("'latency', 'throughput' or 'energy'")


def test_a_phone_shows_each_devices_status_and_version(visit, api, tiny):
    api.post(
        "/devices", json={"name": "a camera at the north gate", "model": "wide", "version": tiny.fingerprint}
    )
    page = visit()
    page.set_viewport_size(PHONE)
    assert all(box["right"] < PHONE["width"] for box in boxes(page, "#devices :is(code, mark, .status, td)"))
