import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import torch
from torch import nn

import cutline
from benchmarks.faults import FaultyLink
from cutline.study.links import Scenario, through
from shared.options import Link
from tests import zoo
from tests.edge_client.links import held
from tests.zoo import assert_same

both_clients = pytest.mark.parametrize("own", [lambda: None, zoo.tiny_model], ids=["fetched", "hooks"])


@torch.no_grad()
def unsplit(x):
    return zoo.tiny_model()(x)


@both_clients
@pytest.mark.parametrize("codec", ["raw", "zstd", "pixels", "auto"])
def test_lossless_codecs_give_the_same_answer(server, own, codec):
    x = zoo.image(1, batch=2, height=48)
    for cut in ("input", "block.conv2", "input+right"):
        with cutline.connect(server.url, "tiny", own(), cut=cut, codec=codec) as split:
            result = split.run(x)
        assert_same(result.output, unsplit(x))
        assert (result.cut, result.ran_locally, result.engines["server"]) == (cut, False, zoo.AUTO_ENGINE)


def test_each_delay_is_booked_to_its_own_stage(server):
    """Delays only ever run long, so each stage has a floor, and together they have the clock for a ceiling."""
    model, x = zoo.tiny_model(), zoo.image(height=64, width=64)
    slow = Scenario("slow", Link(bandwidth_mbps=2, rtt_ms=120))
    options = {"cut": "block", "codec": "raw", "deadline_ms": 60_000}
    with through(server.url, slow) as (url, _), cutline.connect(url, "tiny", model, **options) as split:
        model.stem.register_forward_hook(lambda *_: time.sleep(0.15))
        started = time.perf_counter()
        result = split.run(x)
        clock_ms = (time.perf_counter() - started) * 1000
    *stages, total = result.timings.values()
    on_the_wire_ms = slow.link.upload_ms(result.bytes_sent)
    assert result.timings["device"] >= 150 and result.timings["round_trip"] >= 110
    assert result.timings["upload"] + result.timings["round_trip"] >= on_the_wire_ms + 110
    assert result.timings["upload"] >= on_the_wire_ms / 3
    assert result.timings["server"] > 0 and result.timings["encode"] > 0
    assert min(stages) >= 0 and sum(stages) <= clock_ms and 150 + 110 + on_the_wire_ms <= total <= clock_ms


def test_pixels_are_sent_for_a_normalised_image(server):
    sizes = {}
    for codec in ("raw", "pixels"):
        with cutline.connect(server.url, "tiny", cut="input", codec=codec) as split:
            sizes[codec] = split.run(zoo.image(height=128, width=128)).bytes_sent
    assert sizes["pixels"] < sizes["raw"] / 4


def test_calls_share_one_connection(server):
    with (
        FaultyLink(server.port) as link,
        cutline.connect(link.url, "tiny", cut="block", codec="raw") as split,
    ):
        assert not any(split.run(zoo.image()).ran_locally for _ in range(10))
    assert link.connections <= 2  # a report may overlap a call


def test_hooks_stop_the_pass_and_leave_the_model_as_it_was(server, monkeypatch):
    model = zoo.tiny_model().train()
    ran, linear = [], nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *args: ran.append("fc") or linear(*args))
    with cutline.connect(server.url, "tiny", model, cut="block", codec="raw") as split:
        ran.clear()
        output = split(zoo.image(3))
        assert not ran
        assert_same(output, unsplit(zoo.image(3)))
        assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
        assert model.block.bn.num_batches_tracked == 0


def test_other_weights_or_other_code_are_refused(server):
    heavier, rewired, drifting = zoo.tiny_model(), zoo.tiny_model(), zoo.tiny_model()
    heavier.fc.bias.data += 1e-3
    rewired.stem[1] = nn.Sigmoid()
    for model, message in ((heavier, "weights differ"), (rewired, "answers its example differently")):
        with pytest.raises(cutline.CutlineError, match=message):
            cutline.connect(server.url, "tiny", model)
    with cutline.connect(server.url, "tiny", drifting, cut="stem") as split:
        drifting.load_state_dict(heavier.state_dict())
        with pytest.raises(cutline.CutlineError, match="weights differ"):
            split(zoo.image())
    swapped = zoo.tiny_model()
    with cutline.connect(server.url, "tiny", swapped, cut="stem") as split:
        swapped.fc = nn.Linear(16, 10)
        with pytest.raises(cutline.CutlineError, match="weights differ"):
            split(zoo.image())


def test_a_forked_process_may_not_share_the_connection(server, monkeypatch):
    with (
        cutline.connect(server.url, "tiny", cut="stem", codec="raw") as split,
        monkeypatch.context() as patch,
    ):
        patch.setattr("edge_client.split.os", SimpleNamespace(getpid=lambda: -1))
        with pytest.raises(cutline.CutlineError, match="before a fork"):
            split(zoo.image())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tinny", {}, "Did you mean 'tiny'"),
        ("tiny", {"cut": "blok"}, "Did you mean 'block'"),
        ("tiny", {"codec": "zsdt"}, "Did you mean 'zstd'"),
        ("tiny", {"engine": "hooks"}, "needs the model itself"),
        ("tiny", {"objective": "energy"}, "needs power_w"),
        ("tiny", {"min_agreement": 99}, "min_agreement"),
        ("tiny", {"cut": "input", "keep_input": True}, "would send the input"),
        ("tiny", {"codec": "q2", "cut": "block", "min_agreement": 0.99}, "not calibrated"),
        ("tiny", {"keep_input": True, "max_memory_mb": 0.001}, "No plan fits within max_memory_mb"),
    ],
)
def test_bad_options_are_named(server, name, options, message):
    with pytest.raises(cutline.CutlineError, match=message):
        cutline.connect(server.url, name, **options)


@both_clients
def test_bad_input_is_named_and_the_client_carries_on(server, own):
    x = zoo.image()
    with cutline.connect(server.url, "tiny", own(), cut="block", codec="raw") as split:
        for args, message in (
            ((x[0],), "has shape"),
            ((x[:, :2],), "has shape"),
            ((x.double(),), "dtype float64"),
            ((x, x), r"argument 'args\[1\]'"),
            ((x.tolist(),), "must be a tensor"),
        ):
            with pytest.raises(cutline.CutlineError, match=message):
                split(*args)
        with torch.autocast("cpu"), pytest.raises(cutline.CutlineError, match="autocast"):
            split(x)
        assert_same(split(x=x), unsplit(x))
    with pytest.raises(cutline.CutlineError, match="closed"):
        split(x)


def test_auto_registers_a_profile_and_a_fixed_raw_cut_does_not(server):
    with cutline.connect(server.url, "tiny", cut="block", codec="raw", edge="fixed"):
        pass
    with cutline.connect(server.url, "tiny", edge="adaptive") as split:
        assert_same(split(zoo.image()), unsplit(zoo.image()))
    edges = httpx.get(f"{server.url}/models/tiny").json()["edges"]
    assert "adaptive" in edges and "fixed" not in edges
    plan = httpx.get(
        f"{server.url}/partition/best", params={"model": "tiny", "link": "3g", "edge": "adaptive"}
    ).json()
    assert plan["cut"] == "output"


def test_a_layer_map_is_a_cut(server):
    with cutline.connect(
        server.url, "tiny", cut={"input": 0, "stem.0": 0, "stem.1": 1, "block.conv1": 2}
    ) as split:
        result = split.run(zoo.image())
    assert (result.cut, result.ran_locally) == ("stem.1", False)


@both_clients
def test_threads_each_get_their_own_answer(server, own):
    inputs = [zoo.image(seed) for seed in range(48)]
    with (
        cutline.connect(server.url, "tiny", own(), cut="block.conv2", fallback=False) as split,
        ThreadPoolExecutor(8) as pool,
    ):
        for x, output in zip(inputs, pool.map(split, inputs), strict=True):
            assert_same(output, unsplit(x))


@pytest.mark.parametrize(
    "options", [{"cut": "stem", "fallback": False}, {"max_memory_mb": 0.05, "earliest_cut": "stem.0"}]
)
def test_a_small_device_fetches_only_its_head(server, tiny, fresh_home, options):
    with cutline.connect(server.url, "tiny", **options) as split:
        result = split.run(zoo.image())
    assert not result.ran_locally
    assert_same(result.output, unsplit(zoo.image()))
    assert held(tiny, "layers/stem.0.pkl").exists()
    assert not any(held(tiny, f"layers/{name}.pkl").exists() for name in ("block.conv2", "left", "fc"))


def test_downloads_carry_on_after_a_break_and_mend_a_damaged_cache(server, tiny, fresh_home):
    with FaultyLink(server.port) as link:
        link.mode, link.cut_after_bytes = "cut_reply", 7000
        with cutline.connect(link.url, "tiny", cut="output") as split:
            assert_same(split(zoo.image()), unsplit(zoo.image()))
        assert link.connections > 5
        link.mode = "pass"
        held(tiny, "layers/fc.pkl").write_bytes(b"rot")
        link.requests.clear()
        with cutline.connect(link.url, "tiny", cut="output") as split:
            assert_same(split(zoo.image()), unsplit(zoo.image()))
    assert [line.split()[1].partition(b"?")[0] for _, line in link.requests if b"/files/" in line] == [
        b"/models/tiny/files/layers/fc.pkl"
    ]


def test_two_clients_can_fill_one_cache_at_once(server, fresh_home):
    def answer(_):
        with cutline.connect(server.url, "tiny", cut="output") as split:
            return split(zoo.image())

    with ThreadPoolExecutor(3) as pool:
        for output in pool.map(answer, range(3)):
            assert_same(output, unsplit(zoo.image()))
    assert not list(fresh_home.rglob("*.part"))
