"""A device that has NumPy arrays and photos, and perhaps no torch."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification

import cutline
from cutline.files.inputs import PHOTO
from cutline.server_process import ServerProcess
from tests import zoo

X = zoo.image(3, batch=2)
_WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
import json, numpy as np, cutline
from cutline.cli import main
url, photo = sys.argv[1:]

def command(*words, model="tiny"):
    sys.argv = ["cutline", *words, "--server", url, "--model", model]
    try:
        main()
    except SystemExit as ended:
        return ended.code
"""
_EVERYTHING = """
answers, cpu = [], {"device": "cpu" if %r else "auto"}
for options in [{"cut": "input"}, {"cut": "block"}, {"cut": "output"}, {}, {"min_agreement": 0.5}]:
    with cutline.connect(url, "tiny", **options, **cpu) as split:
        x = split.preprocess(photo)
        answers += [split(x), *split.stream([x] * 3)][: 1 if "min_agreement" in options else 4]
with cutline.connect(url, "tiny", cut="block", deadline_ms=1e-3, **cpu) as split:
    result = split.run(x)
    assert result.fallback
with cutline.connect(url, "resnet", cut="input", **cpu) as split:
    assert split(pixel_values=x).logits.shape == (1, 2)
flag = "--device", cpu["device"]
assert not any([
    command("infer", photo, *flag), command("infer", photo, photo, "--json", *flag), command("profile", *flag),
    command("plan", "--link", "4g"), command("bench", "--link", "lan", "--repeats", "1", "--cuts", "block", *flag),
])
assert not sys.modules.get("torch") and all(type(answer) is np.ndarray for answer in answers)
print(json.dumps([x.tolist(), [answer.tolist() for answer in [result.output, *answers[:-1]]]]))
"""
_NEEDING_TORCH = """
def refusal(*args, name="tiny", **options):
    try:
        with cutline.connect(url, name, **options) as split:
            split(*args)
    except cutline.CutlineError as error:
        assert error.code == "missing_extra" and 'pip install ".[torch]"' in str(error), error
    else:
        raise AssertionError(options)

refusal(engine="walker"), refusal(device="cuda"), refusal(name="recurrent", cut="output")
refusal(name="recurrent", keep_input=True), refusal(np.full((1, 3, 32, 32), np.nan, "float32"), cut="output")
with cutline.connect(url, "recurrent") as split:
    result = split.run(np.ones((2, 3, 4), "float32"))
    assert (result.cut, split.cuts, result.output[0].shape) == ("input", ["input"], (2, 3, 5))
assert command("infer", photo, "--out", "scores.pt") == command("infer", photo, "--source", "timm:resnet18") == 1
"""


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrays")
    shutil.copytree(tiny.folder, folder / "tiny")
    resnet = ResNetForImageClassification(ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1]))
    cutline.prepare(resnet, (X,), folder / "resnet")
    cutline.prepare(
        nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 5)), (torch.ones(2, 3, 4),), folder / "recurrent"
    )
    with ServerProcess(*folder.iterdir(), "--device", "cpu") as process:
        process.folder = folder
        yield process


def run_without(modules, script, served):
    command = [sys.executable, "-c", _WITHOUT + script, modules, served.url, PHOTO]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_whole_client_works_without_importing_torch(served, cli, tmp_path, fresh_home):
    for seed in range(20):
        np.save(tmp_path / f"{seed}.npy", zoo.image(seed))
    assert (
        cli("calibrate", served.folder / "tiny", tmp_path, "--cuts", "block", "--device", "cpu").returncode
        == 0
    )
    done = run_without("fastapi", _EVERYTHING % torch.cuda.is_available(), served)
    x, answers = json.loads(done.stdout.splitlines()[-1])
    expected = zoo.tiny_model()(torch.tensor(x)).detach()
    zoo.assert_same(list(map(torch.tensor, answers)), [expected] * 17)


def test_what_needs_torch_names_it_or_keeps_to_the_input_cut(served, fresh_home):
    done = run_without("torch", _NEEDING_TORCH, served)
    assert "can only send its inputs" in done.stderr and done.stderr.count("error: This needs torch") == 2


def test_hooks_and_the_walker_never_import_onnx_runtime(served):
    script = """
from tests.zoo import tiny_model
for options in [{"model": tiny_model()}, {"engine": "walker"}]:
    with cutline.connect(url, "tiny", cut="block", **options) as split:
        assert split(split.preprocess(photo)).shape == (1, 10)
"""
    run_without("onnxruntime onnx", script, served)


@pytest.mark.parametrize("cut", ["input", "block", "output"])
@pytest.mark.parametrize("engine", ["onnx", "walker", "hooks"])
def test_arrays_give_arrays_and_tensors_give_tensors(server, engine, cut):
    model, awkward = zoo.tiny_model(), X.numpy()[::-1].copy()[::-1]
    awkward.flags.writeable = False
    with cutline.connect(
        server.url, "tiny", model if engine == "hooks" else None, cut=cut, engine=engine
    ) as split:
        answer = split(x=awkward)
        assert type(answer) is np.ndarray
        zoo.assert_same([torch.tensor(answer), split(X)], [model(X).detach()] * 2)
        with pytest.raises(cutline.CutlineError, match="float64"):
            split(X.numpy().astype(float))


def test_preprocess_takes_a_path_bytes_or_an_image(server):
    with cutline.connect(server.url, "tiny", cut="input") as split:
        first, *others = map(split.preprocess, [PHOTO, str(PHOTO), PHOTO.read_bytes(), Image.open(PHOTO)])
        assert first.shape == (1, 3, 32, 32) and all(np.array_equal(first, other) for other in others)
        for bad, why in [
            (b"text", "not a readable photo"),
            ("absent.jpg", "absent.jpg"),
            (io.BytesIO(), "BytesIO"),
        ]:
            with pytest.raises(cutline.CutlineError, match=why):
                split.preprocess(bad)
