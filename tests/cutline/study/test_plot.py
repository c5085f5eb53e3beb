import csv
import sys
from xml.etree import ElementTree

import pytest
from PIL import Image

from cutline.study.plot import plot_format
from shared.errors import MissingExtra


@pytest.fixture
def bench(cli, server):
    return lambda *more: cli("bench", "--server", server.url, "--model", "tiny", "--repeats", 1, *more)


def test_the_picture_names_every_link_and_cut_and_the_csv_has_their_rows(bench, tmp_path):
    picture, table = tmp_path / "bench.svg", tmp_path / "bench.csv"
    ran = bench("--link", "wifi,lan", "--cuts", "input,block,output", "--plot", picture, "--csv", table)
    assert ran.returncode == 0, ran.stderr
    assert ElementTree.parse(picture).getroot().tag.endswith("svg")
    for text in ("wifi: 18.88 Mbit/s", "lan: 1000 Mbit/s", "block", "chosen", "predicted", "best plan"):
        assert text in picture.read_text()
    rows = {(row["link"], row["cut"]) for row in csv.DictReader(table.read_text().splitlines())}
    assert rows >= {(link, cut) for link in ("wifi", "lan") for cut in ("input", "block", "output")}


def test_a_trace_row_with_no_prediction_is_drawn(bench, tmp_path):
    (tmp_path / "trace").write_text("1\n2\n3\n")
    ran = bench("--trace", tmp_path / "trace", "--rtt-ms", 1, "--cuts", "input", "--plot", tmp_path / "a.PNG")
    assert ran.returncode == 0, ran.stderr
    with Image.open(tmp_path / "a.PNG") as picture:
        assert (picture.format, picture.width) == ("PNG", 1400)


def test_a_bad_format_is_refused_before_measuring(bench, tmp_path):
    ran = bench("--plot", tmp_path / "bench.docx")
    assert ran.returncode == 1 and ".png, .svg, .pdf" in ran.stderr and "Measuring" not in ran.stderr


def test_an_input_photo_is_not_overwritten(bench, tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "photo.png")
    assert "not overwritten" in bench("--inputs", tmp_path, "--plot", tmp_path / "photo.png").stderr


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(MissingExtra, match=r"\[plot\]"):
        plot_format(tmp_path / "bench.png")
