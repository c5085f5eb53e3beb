from types import SimpleNamespace

import pytest

from dag.profiling import load
from shared.messages import Profile


@pytest.mark.parametrize(
    ("own_s", "idle_s", "busy_share"), [(2, 0, 0), (0.4, 1.6, 0), (1, 0, 0.5), (0.2, 0, 0.9)]
)
def test_a_profile_says_how_much_of_its_cores_others_took(monkeypatch, own_s, idle_s, busy_share):
    """A second on two cores, by made-up clocks. A device that is merely stopped or slow leaves its cores idle."""
    clocks = {"perf_counter": iter([0, 1]).__next__, "process_time": iter([0, own_s]).__next__}
    monkeypatch.setattr(load, "time", SimpleNamespace(**clocks))
    monkeypatch.setattr(load, "_idle_s", iter([0, idle_s]).__next__)
    measured = Profile(edge="pi", fingerprint="", engine="onnx", device="cpu", threads=2, layers=[])
    profile = load.watching_load(lambda: measured)
    assert profile.busy_share == busy_share
    assert (f"{busy_share:.0%} of its cores" in (profile.warning or "")) == bool(busy_share)
