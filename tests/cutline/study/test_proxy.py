import pytest

from cutline.files.traces import read_trace
from cutline.study.proxy import _Wire
from shared.errors import BadInput


def test_bytes_queue_at_the_links_rate_and_idle_time_is_not_saved_up():
    wire = _Wire(mbps=8)
    start = wire._started + 100
    assert [wire.send(500_000, start) - start for _ in range(2)] == pytest.approx([0.5, 1.0])


def test_a_trace_passes_one_packet_per_line_and_repeats():
    wire = _Wire(1, trace_ms=[10, 10, 40, 100])
    start = wire._started
    left_ms = [(wire.send(1500, start + 0.015) - start) * 1000 for _ in range(4)]
    assert left_ms == pytest.approx([40, 100, 110, 110])


@pytest.mark.parametrize("text", ["0\n5\n5\n9\n", "\ufeffLTE uplink\r\nms\r\n0\r\n\r\n 5\r\n5.0\r\n9,"])
def test_a_trace_reads_as_people_save_it(tmp_path, text):
    (tmp_path / "t").write_text(text, encoding="utf-8")
    assert read_trace(tmp_path / "t") == [0, 5, 5, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no time"), ("0\n", "no time"), ("5\n3\n", "line 2"), ("1\n2.5\n", "whole number")],
)
def test_a_bad_trace_is_named(tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_trace(tmp_path / "t")
