"""What `calibrate` fits, for which models, and on which samples. The weights are random."""

import shutil

import pytest
import torch
from torch import nn

import cutline
from cutline.calibration import mixes
from cutline.calibration.fits import block_for
from cutline.calibration.gradients import Gradients
from cutline.server_process import ServerProcess
from dag.engines.backend import open_backend
from dag.tasks.agreement import agreement
from shared.calibration import Calibration
from shared.codecs import Fitted
from tests import zoo

SAMPLES = torch.cat([zoo.image(seed) for seed in range(36)])


class Patches(nn.Module):
    """Tokens of 7 x 7 patches, as a transformer makes them, and then the task's head."""

    def __init__(self, task):
        super().__init__()
        self.task, self.embed = task, nn.Conv2d(3, 24, 7, 7)
        self.mix, self.head = nn.Sequential(nn.Linear(24, 24), nn.Tanh()), nn.Linear(24, 8)

    def forward(self, x):
        grid = self.embed(x)
        made = self.head(self.mix(grid.flatten(2).transpose(1, 2)))
        if self.task == "detection":
            return {"logits": 30 * made[:, :6, :4], "pred_boxes": made[:, :6, 4:].sigmoid()}
        if self.task == "segmentation":
            return made.transpose(1, 2).unflatten(2, grid.shape[2:])
        return made.mean(1)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "tiny")


def codecs_at(calibration, cut):
    return {trial.codec for trial in calibration.trials if trial.cut == cut}


@pytest.mark.parametrize(
    ("task", "metric"), [("embedding", "l2"), ("segmentation", "pixels"), ("detection", "boxes")]
)
def test_it_serves_other_tasks_at_other_sizes(task, metric, tmp_path):
    model, pictures = (
        Patches(task).eval().requires_grad_(False),
        [zoo.image(seed, 1, 56, 56) for seed in range(36)],
    )
    bundle = cutline.prepare(model, (pictures[0],), tmp_path / task, task=task)
    blocks = [block_for(bundle, bundle.cut(cut).crossing[0], 12) for cut in ("input", "mix")]
    assert blocks == [(1, 3, 7, 7), (1, 1, 24)]
    assert cutline.calibrate(bundle, pictures, cuts="input,mix").calibration.metric == metric
    x = zoo.image(100, 1, 60, 75)
    with ServerProcess(bundle.folder) as server:
        for cut in ("input", "mix"):
            with cutline.connect(server.url, task, cut=cut, codec="fitted", fallback=False) as split:
                result = split.run(x)
            assert (
                result.codec == "fitted1"
                and 0.8 < agreement("l2", bundle.manifest.meaning, model(x), result.output) < 1
            )
            assert agreement(metric, bundle.manifest.meaning, model(x), result.output) > 0.97


def test_no_trial_of_it_sees_a_sample_that_it_was_fitted_on(tiny, folder, monkeypatch):
    fitted_on, sent = [], {True: [], False: []}
    gather, send = Gradients.of, mixes.over_the_wire
    monkeypatch.setattr(Gradients, "of", lambda *args: fitted_on.append(args[1]) or gather(*args))
    monkeypatch.setattr(
        mixes,
        "over_the_wire",
        lambda *args: sent[isinstance(args[1], Fitted)].extend(args[0]) or send(*args),
    )
    for metric in ("top1", "l2"):
        for seen in (fitted_on, *sent.values()):
            seen.clear()
        cutline.calibrate(folder, SAMPLES, cuts="input", metric=metric)
        own = {x.sum().item() for (x,) in fitted_on}
        assert len(own) == 12 and sent[True] and not own & {x.sum().item() for x in sent[True]}
    assert own <= {x.sum().item() for x in sent[False]}


def test_it_takes_the_place_of_other_trials_unless_they_are_named(cli, folder):
    usual = cutline.calibrate(folder, SAMPLES, cuts="input").calibration
    assert {"fitted1", "jpeg98"} <= codecs_at(usual, "input") and not {"jpeg100", "jpeg75"} & codecs_at(
        usual, "input"
    )
    named = cutline.calibrate(folder, SAMPLES[6:], cuts="input,block", codecs="jpeg100,q7").calibration
    assert "jpeg100" in codecs_at(named, "input") and "q7" in codecs_at(named, "block.relu@1")
    files = {digest for fit in named.every_fit for digest in (fit.encoder, fit.decoder)}
    assert {path.name for path in (folder / "fits").iterdir()} == files
    with pytest.raises(cutline.CutlineError, match="Unknown codec 'q9'"):
        cutline.calibrate(folder, SAMPLES, codecs="q9")


def test_a_calibration_that_has_lost_its_fits_keeps_its_other_trials(folder):
    whole = cutline.calibrate(folder, SAMPLES, cuts="input").calibration
    stripped = Calibration.model_validate(whole.model_dump(exclude={"fits"}))
    assert (
        stripped.trials == [one for one in whole.trials if not one.codec.startswith("fitted")] != whole.trials
    )


def test_a_gradient_counts_only_the_servers_use_of_a_value(tiny):
    cut, x = tiny.cut("block.conv2"), zoo.image()
    backend, (skip, _) = open_backend(tiny, "walker"), cut.crossing
    found = {
        value: (array, gradient)
        for (_, value), array, gradient in Gradients(tiny, [cut], "l2", "cpu").of([x])
    }
    head = backend.part(tiny.inputs, cut.crossing)([x], [x.shape])
    assert all(
        torch.equal(torch.tensor(found[value][0]), leaf)
        for value, leaf in zip(cut.crossing, head, strict=True)
    )
    first, second = (found[value][1] for value in cut.crossing)  # the server only adds the two
    assert skip[0] == "stem.1" and first.any() and (first == second).all()


class Steps(nn.Module):
    def __init__(self, stop):
        super().__init__()
        self.stop, self.tiny = stop, zoo.tiny_model()

    def forward(self, x):
        return self.tiny(self.stop(x))


@pytest.mark.parametrize(
    "stop", [lambda x: (x * 64).round() / 64, lambda x: (x * 64).int() / 64], ids=["zero", "none"]
)
def test_without_a_gradient_it_says_so_and_the_other_codecs_are_tried(stop, tmp_path):
    bundle = cutline.prepare(Steps(stop).eval(), (zoo.image(),), tmp_path / "steps", labels=zoo.LABELS)
    done = cutline.calibrate(bundle, SAMPLES, cuts="input")
    assert "The codec fitted was left out" in done.notes[0] and not done.calibration.fits
    assert {"jpeg100", "jpeg99"} <= codecs_at(done.calibration, "input")


def test_it_is_fitted_whatever_the_caller_has_switched_off(folder):
    with torch.inference_mode():
        assert cutline.calibrate(folder, SAMPLES.clone(), cuts="input").calibration.fits
