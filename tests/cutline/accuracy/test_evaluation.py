"""`evaluate` for every task, against figures that are worked out here from the outputs. The weights are random."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import cutline
from cutline.accuracy import evaluation
from cutline.calibration.agreement import BoxTally, sure_score
from cutline.cli.evaluate import _cells
from cutline.server_process import ServerProcess
from dag.tasks.detections import detections_in
from tests import zoo

INPUTS = [zoo.image(seed, 1, 24, 24) for seed in range(30)]


class Net(nn.Module):
    def __init__(self, task):
        super().__init__()
        self.task, self.body, self.head = task, nn.Conv2d(3, 16, 2, 2), nn.Conv2d(16, 8, 1)

    def forward(self, x):
        made = self.head(self.body(x))
        cells = made.flatten(2).transpose(1, 2)
        if self.task == "detection":
            return {"logits": 30 * cells[:, :6, :4], "pred_boxes": cells[:, :6, 4:].sigmoid()}
        if self.task in ("segmentation", None):
            return made if self.task else (made[:, :3], made[:, 3:])
        return cells[:, 5] if self.task == "embedding" else cells[:, 5] - cells[:, 6]


def share(same):
    return lambda exact, lossy: np.mean(
        [same(*pair).double().mean() for pair in zip(exact, lossy, strict=True)]
    )


def l2(exact, lossy):
    return 1 - (exact - lossy).norm() / exact.norm()


SAME_CLASS = share(lambda exact, lossy: exact.argmax(1) == lossy.argmax(1))
TASKS = {
    "classification": ("top1", SAME_CLASS),
    "multi-label": ("labels", share(lambda exact, lossy: ((exact > 0) == (lossy > 0)).all())),
    "segmentation": ("pixels", SAME_CLASS),
    "detection": ("boxes", None),
    "embedding": ("l2", share(l2)),
    None: ("l2", share(lambda exact, lossy: min(map(l2, exact, lossy)))),
}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("tasks")
    return {
        task: cutline.prepare(Net(task).eval(), (INPUTS[0],), folder / (task or "other"), task=task)
        for task in TASKS
    }


@pytest.fixture(scope="module")
def url(bundles):
    with ServerProcess(*(bundle.folder for bundle in bundles.values())) as server:
        yield server.url


@pytest.fixture
def unlabelled(tmp_path):
    for index, x in enumerate(INPUTS):
        np.save(tmp_path / f"{index:02}.npy", x.numpy())
    return tmp_path


def outputs(url, name, codec):
    with cutline.connect(url, name, cut="body", codec=codec, fallback=False) as split:
        return [split(x) for x in INPUTS]


def as_calibrated(meaning, exact, lossy):
    tally = BoxTally(meaning, sure_score(detections_in(one, meaning)[0] for one in exact))
    for pair in zip(exact, lossy, strict=True):
        tally.add(*pair)
    return tally.estimate().observed


@pytest.mark.parametrize("task", TASKS)
def test_each_task_has_its_agreement_without_labels(cli, bundles, url, unlabelled, task):
    bundle, (metric, measure) = bundles[task], TASKS[task]
    at = "--server", url, "--model", bundle.name, "--cuts", "body"
    report = json.loads(cli("evaluate", unlabelled, *at, "--codec", "raw,q2", "--json").stdout)
    answers = [outputs(url, bundle.name, codec) for codec in ("raw", "q2")]
    expected = measure(*answers) if measure else as_calibrated(bundle.manifest.meaning, *answers)
    assert (report["samples"], report["metric"]) == (30, metric) and 0 < expected < 1
    assert [row["agreement"] for row in report["rows"]] == pytest.approx([1, 1, expected], abs=1e-4)
    assert not any("top1_error" in row for row in report["rows"])


def test_a_segmenter_ignores_class_labels_and_its_table_names_the_measure(cli, url, unlabelled):
    (unlabelled / "labels.csv").write_text("file,class_index\n00.npy,999")
    ran = cli("evaluate", unlabelled, "--server", url, "--model", "segmentation", "--cuts", "body")
    assert "30 samples" in ran.stdout and "share of pixels" in ran.stdout and "error" not in ran.stdout


def test_outputs_too_large_to_hold_are_refused_at_the_first(cli, url, unlabelled, monkeypatch):
    monkeypatch.setattr(evaluation, "_MOST_HELD_BYTES", 7 * 8 * 4)
    ran = cli("evaluate", unlabelled, "--server", url, "--model", "embedding")
    assert ran.returncode == 1 and "at most 7 samples" in ran.stderr


def test_a_row_names_every_lower_precision():
    engines = {"device": "onnx-int7", "server": "openvino-bfloat16"}
    row = {"cut": "body", "codec": "q4", "agreement": None, "bytes_sent": 0, "p50_ms": 1, "engines": engines}
    assert _cells(row, has_drafts=False)["codec"] == "q4, int7 device, bfloat16 server"
