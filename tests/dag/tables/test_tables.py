import csv
import io
import os
import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from dag.capture.build import Recipe, build_bundle
from dag.planning.costs import bundle_costs
from dag.planning.planner import Planner
from dag.planning.report import make_plan
from dag.planning.timing import Conditions
from dag.tables.costs import read_costs
from dag.tables.profiles import profile_csv
from shared.errors import BadInput, BadOption, WeightsMismatch
from shared.messages import CodecSpeed, LayerCost, Profile
from shared.options import Goal, Link

TABLE = """\
,Loading Time(ms),Data Size(MB),Execute Time Local(ms),Execute Time Server(ms), Energy(J)
input,0,0.5,0.001,1000,0
conv,1,0.25,1234.5,1.125,0
fc,1,0.0625,3,0.5,0
"""
PROFILE = ",Parameters Loading Time(ms),Model Loading Time(ms),Data Size(MB),Execute Time(ms)\n"


def plan(costs, mbps, **goal):
    return make_plan(Planner(costs, Goal(**goal)), Conditions(Link(bandwidth_mbps=mbps, rtt_ms=0)))


def read(folder, *tables, dag="input conv\nconv flatten\nflatten fc\nfc"):
    if isinstance(dag, str):
        (folder / "dag").write_text(dag)
        dag = folder / "dag"
    paths = [folder / f"{index}.csv" for index in range(len(tables))]
    for path, text in zip(paths, tables, strict=True):
        path.write_text(text, encoding="utf-8")
    return read_costs(dag, paths[0], None, None) if len(paths) == 1 else read_costs(dag, None, *paths)


def german(text):
    """As a spreadsheet saves it there: whatever looks like a number becomes one."""
    saved = io.StringIO()
    for row in csv.reader(io.StringIO(text)):
        cells = (f"{float(c):.12g}".replace(".", ",") if re.fullmatch(r"[\d.e]+", c) else c for c in row)
        csv.writer(saved, delimiter=";").writerow(cells)
    return "\ufeff" + saved.getvalue()


@pytest.mark.parametrize(("mbps", "cut"), [(18.88, "output"), (50, "features.12"), (100, "features.2")])
def test_pytorchtools_sample_gives_the_known_cuts(mbps, cut):
    if "CUTLINE_TEST_DATA" not in os.environ:
        pytest.skip("CUTLINE_TEST_DATA does not name the folder that holds pytorchtool's sample")
    folder = Path(os.environ["CUTLINE_TEST_DATA"], "pytorchtool")
    assert plan(read_costs(folder / "dag", folder / "cpu.csv", None, None), mbps).cut == cut


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        german(TABLE),
        german(TABLE).replace("1234,5", "1.234,5"),
        TABLE.replace("1234.5", '"1,234.5"'),
        "AlexNet on the Pi\n\n" + TABLE.replace(",", "\t").replace("(", " (") + "\nTotal\t2\t1\t1237\t2\t0\n",
    ],
)
def test_a_cost_table_reads_the_same_however_it_was_saved(tmp_path, text):
    costs = read(tmp_path, text)
    assert costs.device.layer_ms == {"conv": 1234.5, "flatten": 0, "fc": 3}
    assert costs.server.layer_ms == {"conv": 1.125, "flatten": 0, "fc": 0.5}
    assert costs.payloads["flatten", 0].size_bytes == 2**18


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((TABLE.replace("1234.5", bad), "line 3: Execute Time Local") for bad in ("-1", "nan", "1e999", "")),
        (TABLE.replace("1234.5", "1234,5"), "line 3: there are more values"),
        (TABLE.replace("1234.5", '"12,5"'), "other decimal mark"),
        (TABLE.partition("fc")[0], "no row for 'fc'"),
        (TABLE.replace("conv", "cnov"), "no layer 'cnov'"),
        (TABLE + "fc,1,1,1,1,0", "lines 4 and 5"),
        (TABLE.replace("(MB)", "(kB)"), "no columns headed 'Data Size"),
        (re.sub(r"\d+\.\d+", "1.500", TABLE).replace(",", ";"), "decimal mark or a thousands mark"),
    ],
)
def test_a_faulty_cost_table_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)


def test_pytorchtools_profiles_are_read_unless_shifted(tmp_path):
    good = PROFILE + "input,0,0,0.5,0.01\nconv,1,1,0.25,8\nfc,1,1,0.125,2\n"
    costs = read(tmp_path, good, good.replace(",8", ",4"))
    assert (costs.device.layer_ms["conv"], costs.server.layer_ms["conv"]) == (8, 4)
    with pytest.raises(BadInput, match="three values under four headers"):
        read(tmp_path, PROFILE + "input,0,0,0.5,0.01\nconv,1,0.25,8,\nfc,1,0.125,2,\n", good)
    with pytest.raises(BadInput, match="same model and input size"):
        read(tmp_path, good, good.replace("0.25", "1"))
    with pytest.raises(BadOption, match="--device-costs"):
        read(tmp_path, good)
    with pytest.raises(BadOption, match="as --costs"):
        read(tmp_path, TABLE, good)


@pytest.mark.parametrize("given", ["000", "010", "110", "111"])
def test_other_combinations_of_tables_are_refused(tmp_path, given):
    with pytest.raises(BadOption, match="either --costs, or both"):
        read_costs(tmp_path, *(tmp_path if flag == "1" else None for flag in given))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.conv(x).sin().cos() * x


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    block = nn.Sequential(OrderedDict([("1", nn.ReLU()), ("10", nn.MaxPool2d(4))]))
    layers = [("0", nn.Conv2d(3, 4, 3)), ("1", block), ("=x", Gate()), ("dec1", nn.Flatten())]
    images = torch.randint(256, (1, 3, 32, 32), generator=torch.Generator().manual_seed(0)) / 255
    out = tmp_path_factory.mktemp("tables") / "tiny"
    return build_bundle(nn.Sequential(OrderedDict(layers)), (images,), {}, out, Recipe())


def profile(bundle, scale, engine="walker", count=None):
    layers = [LayerCost(name=n, time_ms=scale * (i + 1) ** 2) for i, n in enumerate(bundle.graph.layers)]
    speeds = {"zstd": CodecSpeed(encode_ms_per_mb=scale * 2.5, decode_ms_per_mb=scale)}
    return Profile(
        edge="007",
        fingerprint=bundle.fingerprint,
        engine=engine,
        device="cpu",
        layers=layers[:count],
        codecs=speeds,
    )


@pytest.mark.parametrize("save", [str, german])
@pytest.mark.parametrize(("engine", "count"), [("walker", None), ("hooks", None), ("walker", 3)])
def test_two_tables_give_the_servers_plan(tmp_path, bundle, save, engine, count):
    profiles = profile(bundle, 0.5, engine, count), profile(bundle, 0.0625)
    offline = read(tmp_path, *(save(profile_csv(p, bundle)) for p in profiles), dag=bundle.folder / "dag")
    online = bundle_costs(bundle, *profiles)
    assert offline.offered == online.offered
    assert offline.hiding(()).private == online.hiding(()).private
    for mbps in (0.01, 1, 1000):
        for goal in (
            {},
            {"keep_input": count is None},
            {"earliest_cut": "1"},
        ):  # no early cut hides the picture
            assert plan(offline, mbps, **goal) == plan(online, mbps, **goal)


def test_a_profile_is_rectangular_and_its_names_stay_text(bundle):
    header, *rows = csv.reader(io.StringIO(profile_csv(profile(bundle, 1), bundle)))
    assert {len(row) for row in rows} == {len(header)}
    assert [row[0] for row in rows[:5]] == ["input", "[0]", "[1.1]", "[1.10]", "[%3Dx.conv]"]
    assert rows[-1][0] == "[dec1]"


def test_profiles_that_do_not_belong_together_are_refused(tmp_path, bundle):
    whole, dag = profile_csv(profile(bundle, 1), bundle), bundle.folder / "dag"
    with pytest.raises(WeightsMismatch, match="different weights"):
        read(tmp_path, whole, whole.replace(bundle.fingerprint, "f" * 64), dag=dag)
    with pytest.raises(BadInput, match="no memory limit"):
        read(tmp_path, whole, profile_csv(profile(bundle, 1, count=2), bundle), dag=dag)


class TwoInputs(nn.Module):
    """Its inputs are read by different layers, and so are the outputs of `pool`."""

    def __init__(self):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(3, 4, 3, 2), nn.MaxPool2d(2, return_indices=True)
        self.act, self.fc = nn.ReLU(), nn.Linear(50, 7)

    def forward(self, image, extra):
        pooled, places = self.pool(self.act(self.conv(image)))
        return pooled.mean() + self.fc(extra).sum() + places.sum()


@pytest.mark.parametrize("save", [str, german])
def test_each_input_and_each_output_of_a_layer_is_charged_by_itself(tmp_path, save):
    example = torch.rand(1, 3, 32, 32), torch.rand(1, 50)
    bundle = build_bundle(TwoInputs().eval(), example, {}, tmp_path / "two", Recipe())
    profiles = profile(bundle, 0.5), profile(bundle, 0.0625)
    tables = [save(profile_csv(one, bundle)) for one in profiles]
    offline, online = read(tmp_path, *tables, dag=bundle.folder / "dag"), bundle_costs(bundle, *profiles)
    assert offline.payloads == online.payloads and offline.graph.consumers == online.graph.consumers
    for mbps in (0.01, 1, 1000):
        for goal in ({}, {"earliest_cut": "pool"}, {"keep_input": True, "may_send": ["extra"]}):
            assert plan(offline, mbps, **goal) == plan(online, mbps, **goal)
    with pytest.raises(BadInput, match="line 2: its outputs are damaged"):
        read(tmp_path, tables[0].replace("users", "x"), tables[1], dag=bundle.folder / "dag")
