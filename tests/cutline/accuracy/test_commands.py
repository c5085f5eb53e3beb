import json

import pytest
import torch
from PIL import Image

from cutline.models.checkpoints import load_weights
from tests import zoo

SPEC = f"{zoo.__file__}:tiny_model"
PHOTOS = ("--size", 32, "--mean", "0.5,0.4,0.3", "--std", "0.2,0.2,0.25")


@pytest.fixture
def data(tmp_path):
    """Ten photos, each labelled with the model's n-th choice: 90% top-1 error and 50% top-5 error."""
    folder, model, lines = tmp_path / "data", zoo.tiny_model(), ["file,class_index"]
    folder.mkdir()
    for rank in range(10):
        image = zoo.image(rank)
        pixels = ((image[0] * zoo.STD + zoo.MEAN) * 255).round().byte().permute(1, 2, 0)
        Image.fromarray(pixels.numpy()).save(folder / f"{rank}.png")
        lines.append(f"{rank}.png,{model(image)[0].argsort(descending=True)[rank]}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


def report(ran):
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def convolutions(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.ndim == 4])


def pruned(path):
    model = zoo.tiny_model()
    load_weights(model, path)
    return model


@pytest.mark.parametrize("hooks", [(), ("--source", SPEC)])
def test_evaluate_sets_each_codec_beside_the_unsplit_model(cli, server, data, hooks):
    served = ("--server", server.url, "--model", "tiny", *hooks)
    ran = cli("evaluate", data, *served, "--cuts", "block", "--codec", "raw", "--codec", "q2", "--json")
    unsplit, raw, lossy = report(ran)["rows"]
    assert [unsplit["cut"], raw["cut"], lossy["codec"]] == ["output", "block", "q2"]
    for row in (unsplit, raw):
        assert (row["top1_error"], row["top5_error"], row["agreement"]) == (0.9, 0.5, 1)
    assert unsplit["bytes_sent"] == 0 < lossy["bytes_sent"] < raw["bytes_sent"]


def test_evaluate_serves_a_bundle_itself(cli, tiny, data):
    ran = cli("evaluate", tiny.folder, data)
    rows = [line.split() for line in ran.stdout.splitlines() if "%" in line]
    assert [row[0] for row in rows[:2]] == ["output", "input"], ran.stderr
    assert all(row[2:5] == ["90.00%", "50.00%", "100.00%"] for row in rows)


def test_evaluate_stops_at_an_unreadable_photo(cli, server, data):
    (data / "3.png").write_text("damaged")
    ran = cli("evaluate", data, "--server", server.url, "--model", "tiny")
    assert ran.returncode == 1 and "3.png is not a readable photo" in ran.stderr and not ran.stdout


def test_prune_zeroes_the_globally_smallest_convolution_weights(cli, data, tmp_path):
    ran = cli("prune", SPEC, "--rate", 50, "--out", tmp_path / "p.pth", "--data", data, *PHOTOS, "--json")
    original, model = zoo.tiny_model(), pruned(tmp_path / "p.pth")
    before = convolutions(original)
    assert torch.equal(convolutions(model), before * (before.abs() > before.abs().median()))
    assert torch.equal(model.fc.weight, original.fc.weight)
    first, last = report(ran)["rows"]
    assert (first["top1_error"], first["top5_error"], last["nonzero"]) == (0.9, 0.5, len(before) // 2)


def test_fine_tuning_moves_the_weights_and_holds_the_masks(cli, data, tmp_path):
    cli("prune", SPEC, "--rate", 50, "--out", tmp_path / "p.pth")
    tuning = ("--data", data, "--steps", 3, *PHOTOS, "--json")
    result = report(cli("prune", SPEC, "--rate", 50, "--out", tmp_path / "t.pth", *tuning))
    once, tuned = (convolutions(pruned(tmp_path / name)) for name in ("p.pth", "t.pth"))
    assert torch.equal(once == 0, tuned == 0) and not torch.equal(once, tuned)
    assert (result["trained_on"], result["held_out"], result["rows"][-1]["stage"]) == (8, 2, "fine-tuned")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--rate", 101), "from 0 to 100"),
        (("--rate", -1), "from 0 to 100"),
        (("--rate", "nan"), "from 0 to 100"),
        (("--rate", 50, "--steps", 1), "Add --data"),
    ],
)
def test_prune_refuses_bad_flags(cli, tmp_path, flags, message):
    ran = cli("prune", SPEC, "--out", tmp_path / "p.pth", *flags)
    assert ran.returncode == 1 and message in ran.stderr and not (tmp_path / "p.pth").exists()


def test_prune_overwrites_none_of_its_inputs(cli, data, tmp_path):
    code, weights = tmp_path / "net.py", tmp_path / "w.pth"
    code.write_text("from tests.zoo import tiny_model")
    torch.save(zoo.tiny_model().state_dict(), weights)
    for out in (code, weights, data / "labels.csv", data / "0.png"):
        ran = cli(
            "prune", f"{code}:tiny_model", "--rate", 5, "--weights", weights, "--data", data, "--out", out
        )
        assert "not overwritten" in ran.stderr
