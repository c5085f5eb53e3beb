"""Each provider of ONNX Runtime that this machine can really run, on small models with random weights."""

import gc
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import cutline
from dag.devices import pick_device
from dag.engines import choice
from dag.engines.choice import choose_backend, survey
from dag.engines.providers.catalogue import SETTINGS
from dag.engines.trust import answer_of, drafters
from dag.profiling.kept import forget
from dag.profiling.layers import layer_costs
from shared.calibration import Calibration
from shared.errors import LayerFailed
from tests import providers, zoo

MODEL, X = zoo.tiny_model().requires_grad_(False), zoo.image(5)


def opened(bundle, device="auto", engine=None, calibration=None):
    engine = engine or ("auto" if device == "auto" else "onnx")
    return choose_backend(bundle, engine, device, bundle.cut("output"), calibration)


def whole(backend, precision="float32"):
    return backend.part(backend.bundle.inputs, backend.bundle.graph.outputs, precision)


def answering(part, x=X, model=MODEL):
    """The engine that gave the model's answer."""
    zoo.assert_same(part([x], [x.shape])[0], model(x))
    return str(part.engine_for([x.shape]))


def test_both_halves_of_a_cut_equal_the_model(tiny, provider, warnings):
    backend = opened(tiny, provider)
    for cut in ("input", "block.conv1", "block", "left"):
        zoo.assert_same(zoo.run_split(tiny, backend, cut, X), MODEL(X))
    assert not warnings


def test_other_sizes_and_several_threads_stay_on_it(tiny, provider):
    part = whole(opened(tiny, provider))
    inputs = [zoo.image(seed, batch=1 + seed % 2) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda x: answering(part, x), inputs)) == {provider}


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_gets_torchs_answer(tiny, provider, special):
    part, x = whole(opened(tiny, provider)), X.clone()
    x[0, 0, :5] = special
    answering(part, x)
    assert answering(part) == provider


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.fc = nn.Embedding(10, 8), nn.Linear(8, 4)

    def forward(self, ids):
        scores = self.fc(self.words(ids[:, 1:]))
        return scores.mean(1).gather(1, ids[:, :1])


@pytest.fixture(scope="module")
def lookups(tmp_path_factory):
    model, folder = Lookups().requires_grad_(False), tmp_path_factory.mktemp("providers")
    return model, cutline.prepare(model, (torch.tensor([[1, 2, 3], [2, 3, 0]]),), folder / "lookups")


@pytest.mark.parametrize("stray", [[1, 10, 2], [4, 1, 2], [1, -1, 2], [1, 2**32 + 1, 2]])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_stray_index_is_refused_and_costs_later_calls_nothing(lookups, provider, stray, is_first, warnings):
    """A GPU's kernels would clamp it, or read zeros."""
    (model, bundle), good = lookups, torch.tensor([[3, 9, 0]])
    part = whole(opened(bundle, provider))
    assert is_first or answering(part, good, model) == provider
    with pytest.raises(LayerFailed):
        part([torch.tensor([stray])], [(1, 3)])
    assert answering(part, good, model) == provider and not any(provider in line for line in warnings)


def test_half_precision_is_a_draft_that_needs_a_calibrated_answer(tmp_path, provider):
    model = zoo.tiny_model().requires_grad_(False)
    (
        model.block.bn.running_var.fill_(1e6),
        model.block.bn.weight.fill_(900),
        model.block.bn.running_mean.normal_(),
    )
    bundle = cutline.prepare(model, (X,), tmp_path / "wide")
    calibration = Calibration(fingerprint="", metric="none", samples=0, trials=[])
    backend, local = opened(bundle, provider, calibration=calibration), bundle.cut("output")
    assert not list(drafters(backend, local))
    answer = answer_of(bundle, whole(backend), whole(backend, "float16"))
    calibration.answers["float16"] = {"output": answer}
    (draft,) = drafters(backend, local)
    (scores,) = draft.head([X], [X.shape])
    assert str(draft.head.engine_for([X.shape])) == f"{provider}-float16"
    assert 1e-5 < (scores - model(X)).abs().max() / model(X).abs().max() < 1e-2
    answer.values = [value + 20 * answer.noise + 0.01 for value in answer.values]
    assert not list(drafters(backend, local))


@pytest.mark.parametrize("fault", providers.FAULTS)
def test_a_faulty_provider_costs_no_call_and_is_never_chosen(
    tiny, contender, fault, tmp_path, monkeypatch, warnings
):
    providers.inject(providers.FAULTS[fault], tmp_path / "fault", monkeypatch)
    providers.make_fastest(contender, monkeypatch)
    assert answering(whole(opened(tiny, contender))) == "onnx"
    assert len(warnings) == 1 and f"in place of {contender}" in warnings[0]
    assert opened(tiny).name != contender
    cause = {"falls back": "to the CPU", "is wrong": "differs"}.get(fault, "Aborted")
    assert any(f"does not use {contender}" in line and cause in line for line in warnings)


def test_a_provider_that_dies_later_costs_no_call(tiny, provider):
    backend = opened(tiny, provider)
    part = whole(backend)
    assert answering(part) == provider
    backend._worker.process.kill()
    assert [answering(part), answering(part, zoo.image(batch=2))] == ["onnx", "onnx"]
    assert answering(whole(backend)) == provider


def test_a_provider_that_hangs_is_ended(tiny, provider, tmp_path, monkeypatch, warnings):
    hang = tmp_path / "hang"
    code = f"Session.run = lambda *args: time.sleep(600) if os.path.exists({str(hang)!r}) else run(*args)"
    providers.inject(code, tmp_path / "fault", monkeypatch)
    part = whole(backend := opened(tiny, provider))
    assert answering(part) == provider
    hang.touch()
    backend._worker._patience_s = 0.2
    assert answering(part) == "onnx" and "no answer" in warnings[0] and not backend._worker.is_alive


def test_its_process_ends_with_its_last_part(tiny, provider, monkeypatch):
    monkeypatch.setenv("ORT_OWN_PROCESS", "1")
    before = set(providers.workers())
    parts = [whole(opened(tiny, provider)) for _ in range(2)]
    (worker,) = set(providers.workers()) - before
    del parts
    gc.collect()
    assert not worker.is_running()


@pytest.mark.parametrize("wins", [False, True])
def test_auto_takes_the_fastest_and_a_warm_start_tries_nothing(tiny, contender, monkeypatch, wins):
    fastest = contender if wins else "onnx"
    providers.make_fastest(fastest, monkeypatch)
    backend = opened(tiny)
    assert answering(whole(backend)) == fastest
    assert {contender, "onnx"} <= {one.name for one in (backend, *backend.peers)}
    monkeypatch.delattr(choice, "_run")
    monkeypatch.delattr(subprocess, "Popen")
    assert opened(tiny).name == fastest


def test_the_choice_is_made_again_when_the_machine_changes_or_it_is_forgotten(tiny, contender, monkeypatch):
    with monkeypatch.context() as patch:
        providers.make_fastest(contender, patch)
        assert opened(tiny).name == contender
    providers.make_fastest("onnx", monkeypatch)
    with monkeypatch.context() as patch:
        patch.setenv("VK_ANOTHER_DRIVER", "1")
        assert opened(tiny).name == "onnx"
    assert opened(tiny).name == contender
    forget()
    rows = {one.engine: one for one in survey(opened(tiny), tiny.cut("output"), True)}
    assert opened(tiny).name == "onnx" and rows["onnx"].obstacle is None
    assert "faster" in rows[contender].obstacle and rows[contender].error < 1e-4


def test_a_plugin_that_kills_its_process_on_import_is_listed_and_passed_over(
    tiny, fresh_home, tmp_path, monkeypatch
):
    (package := tmp_path / "site" / "onnxruntime_ep_some_npu").mkdir(parents=True)
    (package / "__init__.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(package.parent)
    rows = {one.engine: one for one in survey(opened(tiny), tiny.cut("output"), True)}
    assert "Aborted" in rows["somenpu"].obstacle and set(SETTINGS) < rows.keys()
    assert answering(whole(opened(tiny, "somenpu"))) == "onnx"


def test_an_onnx_runtime_that_aborts_on_import_leaves_a_jetson_the_walker(
    tiny, fresh_home, tmp_path, monkeypatch
):
    providers.inject("os.abort()", tmp_path / "fault", monkeypatch)
    monkeypatch.setattr("dag.engines.providers.catalogue.has_nvidia_gpu", lambda: True)
    backend = opened(tiny)
    assert {one.name for one in (backend, *backend.peers)} == {"walker"}


def test_a_gpu_that_torch_has_no_kernels_for_gives_the_cpu_and_a_line(
    tiny, fresh_home, monkeypatch, warnings
):
    """As with a V100, which torch counts and cannot use."""
    ones = torch.ones

    def no_kernel(*args, device=None, **kwargs):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*args, device=device, **kwargs)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    providers.make_fastest("onnx", monkeypatch)
    assert pick_device("auto") == opened(tiny).device == "cpu"
    assert sum("no kernel image" in line for line in warnings) == 2
    with pytest.raises(cutline.CutlineError, match="no kernel image"):
        pick_device("cuda")


def test_layers_are_profiled_without_tf32_as_calls_run_them(tiny, monkeypatch):
    """The backend is said to be on CUDA, and computes on the CPU."""
    seen, backend = set(), opened(tiny, "cpu", "walker")
    part, convolve = whole(backend), nn.Conv2d.forward
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(
        nn.Conv2d, "forward", lambda *a: seen.add(torch.backends.cudnn.allow_tf32) or convolve(*a)
    )
    monkeypatch.setattr("dag.devices.device_kind", lambda device: "cuda")
    monkeypatch.setattr("dag.profiling.stopwatch.settle", lambda device: None)
    layer_costs(backend, tiny.cut("output"), part, repeats=1)
    assert seen == {False}


@zoo.needs_gpu
@pytest.mark.parametrize("fastest", ["walker", "onnx"])
def test_a_device_with_cuda_weighs_it_against_its_cpu_and_keeps_its_int8(
    tiny, fresh_home, monkeypatch, fastest
):
    calibration = Calibration(fingerprint="", metric="none", samples=0, trials=[])
    on_cpu = opened(tiny, "cpu", calibration=calibration)
    on_cpu.calibrate([[zoo.image(seed)] for seed in range(8)])
    calibration.answers["int8"] = {"output": answer_of(tiny, whole(on_cpu), whole(on_cpu, "int8"))}
    providers.make_fastest(fastest, monkeypatch)
    backend = opened(tiny, calibration=calibration)
    assert str(backend) == {"walker": "walker on cuda:0", "onnx": "onnx on cpu"}[fastest]
    assert [one.precision for one in drafters(backend, tiny.cut("output"))] == ["int8"]


def test_a_process_that_cannot_be_started_leaves_the_cpu_its_engine(tiny, fresh_home, monkeypatch):
    monkeypatch.setattr("dag.engines.providers.catalogue.has_nvidia_gpu", lambda: True)
    monkeypatch.setattr("sys.executable", "/nowhere/python")
    providers.make_fastest("onnx", monkeypatch)
    assert answering(whole(opened(tiny))) == "onnx"
