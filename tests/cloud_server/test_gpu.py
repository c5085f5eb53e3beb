import gc
import itertools
import random
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import torch
from torch import nn

import cutline
from benchmarks.fuzz import infer_fields
from cloud_server.models.captured import CapturedModel
from cloud_server.models.folders import KeptBundle
from cutline.server_process import ServerProcess
from dag.engines.walker import WalkerBackend
from dag.engines.walker import cuda as gpu
from dag.engines.walker.graphs import CudaGraph, capture_graph
from dag.engines.walker.lookups import CheckedLookups
from dag.pytorch.tensors import to_tensors
from dag.tasks.agreement import l2_agreement
from shared.errors import LayerFailed, OutOfMemory
from shared.options import Serving
from tests import zoo
from tests.cloud_server.live import answer, assert_answers, fields, infer, metric, refusal, running
from tests.cloud_server.tails import CPU, CUDA, DEVICES, META, StandIn, whole
from tests.zoo import needs_gpu


def check(tail, seed=0, batch=1):
    image = zoo.image(seed, batch)
    zoo.assert_same(tail([image], [image.shape])[0].cpu(), zoo.tiny_model()(image).detach())


def test_weights_and_tensors_made_inside_forward_follow_the_device(tiny, odd):
    for bundle in (tiny, odd["centred"][1]):
        example = to_tensors(bundle.example_inputs())
        (output,) = whole(bundle, META)(example, [example[0].shape])
        assert (output.device, output.shape) == (META, to_tensors(bundle.example_outputs())[0].shape)


def test_a_repeated_shape_is_captured_once_and_then_replayed(tiny):
    tail = whole(tiny, capture=(capture := StandIn()))
    for seed in range(6):
        check(tail, seed)
    assert (capture.captures, capture.replays) == (1, 6)  # one replay is the check


@pytest.mark.parametrize("fault", ["bakes", "fails"])
def test_a_wrong_or_failed_graph_is_neither_used_nor_tried_again(tiny, fault):
    tail = whole(tiny, capture=(capture := StandIn(**{fault: True})))
    for seed in range(8):
        check(tail, seed)
    assert capture.captures == 1
    assert tail.replays == 0


def test_batches_of_any_size_share_a_few_graphs_and_nearly_always_replay_one(tiny):
    tail, draw = whole(tiny, capture=(capture := StandIn())), random.Random(0)
    for seed in range(400):
        check(tail, seed, draw.randint(1, 16))
    assert capture.captures == 8
    assert tail.replays >= 0.95 * tail.calls == 380


def test_padding_is_under_a_third_of_a_batch():
    assert sorted(set(map(gpu.padded_size, range(1, 33)))) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert all(rows <= gpu.padded_size(rows) < 1.5 * rows for rows in range(1, 1025))


def test_a_batch_whose_rows_mix_is_not_padded(odd):
    model, bundle = odd["centred"]
    tail, x = whole(bundle, capture=StandIn()), torch.randn(5, 5)
    for _ in range(3):
        zoo.assert_same(tail([x], [x.shape]), [model(x).detach()])


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_texts_of_any_length_come_to_replay_a_graph(odd, device):
    model, bundle = odd["words"]
    tail = whole(bundle, device, **({"capture": StandIn()} if device == CPU else {}))
    for length in [*range(8, 129)] * 3:
        ids = torch.randint(10, (1, length))
        zoo.assert_same(tail([ids], [ids.shape])[0].cpu(), model(ids).detach())
    assert tail.replays == 121


def test_shapes_that_never_repeat_are_not_captured_and_old_graphs_make_room(tiny, monkeypatch):
    monkeypatch.setattr(gpu, "_MAX_SHAPES", 4)
    tail = whole(tiny, capture=(capture := StandIn()))
    for widths, captures in ((range(20, 30), 0), (sorted([*range(30, 40)] * 3), 10)):
        for image in (zoo.image(width=width) for width in widths):
            tail([image], [image.shape])
        assert capture.captures == captures
    assert len(tail._graphs) == 4 >= len(tail._seen)


def test_a_graph_keeps_nothing_of_an_input_that_has_a_gradient(tiny):
    def capture(run, slots):
        return CudaGraph(
            SimpleNamespace(replay=lambda: outputs[0].copy_(run(slots)[0])), slots, outputs := run(slots)
        )

    tail, seen = whole(tiny, capture=capture), weakref.WeakSet()
    for seed in range(4):
        seen.add(image := zoo.image(seed).requires_grad_())
        zoo.assert_same(tail([image * 1], [image.shape])[0], zoo.tiny_model()(image).detach())
    gc.collect()
    assert (tail.replays, len(seen)) == (3, 1)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_parts_share_their_fused_weights(tiny, precision):
    engine = WalkerBackend(tiny)
    tails = [whole(tiny, CPU, precision, engine, cut) for cut in ("input", "stem")]
    whole_model, rest = (
        {weight.data_ptr() for layer in tail._walker.layers for weight in layer.parameters()}
        for tail in tails
    )
    assert rest < whole_model


def test_running_out_of_memory_at_half_precision_is_not_the_requests_fault(tiny, monkeypatch):
    tail, convolve, failures = whole(tiny, precision="bfloat16"), nn.Conv2d.forward, [torch.OutOfMemoryError]

    def forward(self, x):
        if failures:
            raise failures.pop()("CUDA out of memory")
        return convolve(self, x)

    monkeypatch.setattr(nn.Conv2d, "forward", forward)
    with pytest.raises(OutOfMemory):
        check(tail)


class Fusable(nn.Module):
    """Its second convolution's result is also read before its norm, and its projections differ in their biases."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(2))
        self.projections = nn.ModuleList(nn.Linear(32, 4 + index, bias=index != 1) for index in range(4))
        for norm in self.norms:
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        bare = self.convs[1](self.norms[0](self.convs[0](x)).relu())
        x = self.norms[1](bare) + bare
        return tuple(project(x).sin() for project in self.projections)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@torch.no_grad()
def test_fused_layers_give_the_same_answers_at_every_cut_and_leave_shared_weights_alone(device, tmp_path):
    model, image = Fusable().eval(), zoo.image(batch=2)
    bundle, shapes = cutline.prepare(model, (image,), tmp_path / "fusable"), [image.shape]
    engine, plain = WalkerBackend(bundle, device), WalkerBackend(bundle)
    shared = engine.walker(bundle.inputs, bundle.graph.outputs)
    assert len(whole(bundle, device, engine=engine)._walker.layers) == len(shared.layers) - 1
    for cut, precision in itertools.product(map(bundle.cut, bundle.cuts[:-1]), ("float32", "bfloat16")):
        sent = plain.part(bundle.inputs, cut.crossing)([image], shapes)
        got = whole(bundle, device, precision, engine, cut.key)(sent, shapes)
        expected = plain.part(cut.crossing, cut.returned)(sent, shapes)
        zoo.assert_same([leaf.cpu() for leaf in got], expected, 1e-4 if precision == "float32" else 0.1)
    zoo.assert_same(tuple(leaf.cpu() for leaf in shared([image], shapes)), model(image))


def test_a_lower_precision_reports_its_agreement(tiny):
    example, before = to_tensors(tiny.example_inputs()), torch.backends.cudnn.allow_tf32
    exact, rounded = (
        whole(tiny, precision=one)(example, [example[0].shape]) for one in ("float32", "bfloat16")
    )
    assert 0.9 < l2_agreement(exact, rounded) < 1
    assert torch.backends.cudnn.allow_tf32 == before


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, index: nn.functional.embedding(index, table),
        lambda table, index: torch.ops.aten.embedding.default(table, index),
        lambda table, index: torch.ops.aten.index_select.default(table, -2, index),
        lambda table, index: torch.ops.aten.gather.default(table, 0, index[:, None]),
        lambda table, index: torch.ops.aten.index.Tensor(table.T, [None, index]),
        lambda table, index: torch.ops.aten.index.Tensor(table.T[None], [torch.eye(1, 7).bool(), index]),
    ],
)
def test_an_index_out_of_range_is_noted_and_never_reaches_the_kernel(look_up):
    table = torch.randn(5, 7)
    for indices, stray in (([0, 4], False), ([0, 5], True), ([-6, 1], True)):
        with CheckedLookups() as lookups:
            found = look_up(table, torch.tensor(indices))
        assert lookups.strays == [stray]
        assert stray or torch.equal(found, look_up(table, torch.tensor(indices)))


def test_a_stray_token_is_refused_by_the_walker_and_by_a_graph(odd):
    model, bundle = odd["words"]
    tail, good = whole(bundle, capture=StandIn()), torch.tensor([[1, 2, 9]])
    for _ in range(3):
        with pytest.raises(LayerFailed, match="out of range"):
            tail([good + 1], [good.shape])
        zoo.assert_same(tail([good], [good.shape]), [model(good).detach()])
    assert len(tail._graphs) == 1


@needs_gpu
def test_real_graphs_equal_the_model(tiny):
    tail = whole(tiny, torch.device("cuda", 0))
    for seed in range(6):
        check(tail, seed)
    assert tail.replays == 5


@needs_gpu
def test_graphs_that_share_memory_stay_right_in_many_threads_while_others_come_and_go(tiny):
    tails, model = [whole(tiny, CUDA) for _ in range(40)], zoo.tiny_model()

    def work(first):
        for step in range(200):
            index, image = (first * 7 + step) % 40, zoo.image(step, 1 + step % 5)
            with torch.inference_mode(step % 3 == 0):
                zoo.assert_same(tails[index]([image], [image.shape])[0].cpu(), model(image).detach())
            if step % 50 == 49:
                tails[index] = whole(tiny, CUDA)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sum(tail.replays for tail in tails) > 250


@needs_gpu
def test_values_that_are_not_finite_stay_so_on_cuda(tiny):
    tail, image = whole(tiny, CUDA), zoo.image(batch=2)
    image[0, 0, 5, 5] = torch.nan
    for _ in range(3):
        zoo.assert_same(tail([image], [image.shape])[0].cpu(), zoo.tiny_model()(image).detach())


@needs_gpu
def test_a_cuda_server_answers_at_every_cut(tiny):
    with running(tiny.folder, device="cuda") as live:
        for cut in tiny.cuts[:-1]:
            for seed in range(5):
                assert_answers(infer(live.http, fields(tiny, seed, cut)), seed)
        held = live.http.get("/device").json()["allocated_bytes"]
        assert metric(live.http, "cutline_gpu_memory_bytes", kind="allocated") == held > 0
        assert live.http.post("/device/release").json()["allocated_bytes"] < held


@needs_gpu
@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_a_cuda_server_keeps_the_dtype_at_any_precision(tiny, precision):
    with running(tiny.folder, device="cuda", precision=precision) as live:
        assert live.http.get("/models/tiny").json()["precision_agreement"] > 0.95
        zoo.assert_same(answer(infer(live.http, fields(tiny))), zoo.tiny_model()(zoo.image()).detach(), 0.05)


@needs_gpu
def test_a_stray_token_fails_alone_on_cuda(tiny, odd):
    model, bundle = odd["words"]
    tokens = [torch.tensor([[1, 2, last]]) for last in (3, 10, 4)]
    with running(tiny.folder, bundle.folder, device="cuda") as live:
        for _ in range(5):  # on the walker, and then on graphs
            with live.held() as send:
                futures = [send(infer_fields(bundle, "input", "raw", [ids]), "words") for ids in tokens]
            first, stray, last = (future.result() for future in futures)
            assert refusal(stray) == (422, "layer_failed")
            zoo.assert_same([answer(first), answer(last)], [model(ids).detach() for ids in tokens[::2]])


@needs_gpu
def test_batched_requests_get_their_own_answers_on_cuda(tiny):
    with running(tiny.folder, device="cuda") as live:
        for first in range(0, 30, 5):
            with live.held() as send:
                futures = {seed: send(fields(tiny, seed)) for seed in range(first, first + 5)}
            for seed, future in futures.items():
                assert_answers(future.result(), seed)
        assert metric(live.http, "cutline_batch_size_count") == 12  # six batches, each after its plug


@needs_gpu
def test_running_out_of_gpu_memory_fails_one_request(tiny):
    large = infer_fields(tiny, "input", "raw", [zoo.image(batch=8, height=1024, width=1024)])
    with running(tiny.folder, device="cuda") as live:
        memory = live.http.post("/device/release").json()
        torch.cuda.set_per_process_memory_fraction((memory["reserved_bytes"] + 2e8) / memory["total_bytes"])
        try:
            assert refusal(infer(live.http, large)) == (503, "out_of_memory")
            assert_answers(infer(live.http, fields(tiny)))
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert live.http.get("/health/ready").is_success


class Scatters(nn.Module):
    def forward(self, index):
        return torch.zeros(len(index), 4).scatter(1, index, 1.0)


@needs_gpu
def test_a_broken_context_ends_the_server(tmp_path):
    bundle = cutline.prepare(Scatters(), (torch.tensor([[1], [2]]),), tmp_path / "scatters")
    stray = infer_fields(bundle, "input", "raw", [torch.tensor([[1], [9]])])
    unguard = partial(
        exec, "from dag.engines.walker import lookups; lookups.CheckedLookups._clamp = lambda *_: None"
    )
    with (
        ServerProcess(bundle.folder, "--device", "cuda", preexec_fn=unguard) as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http,
    ):
        assert http.get("/health/ready").is_success
        assert refusal(infer(http, stray, "scatters")) == (503, "device_broken")
        assert server.process.wait(30) not in (None, 0)


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        maps = self.conv(x)
        return maps, maps.view_as(x.flatten(1)), x.transpose(1, 3).contiguous().view_as(x.flatten(1))


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_channels_last_is_not_seen_from_outside(device, tmp_path):
    model, image = Views().eval(), zoo.image(batch=2)
    bundle = cutline.prepare(model, (image,), tmp_path / "views")
    tail = whole(bundle, device, **({"capture": StandIn()} if device == CPU else {}))
    for _ in range(5):
        results = tail([image], [image.shape])
        assert all(result.is_contiguous() for result in results)
        zoo.assert_same([result.cpu() for result in results], [leaf.detach() for leaf in model(image)])


class Remembers(nn.Module):
    """cuDNN wants a contiguous state, and a trace drops the copy that makes it so."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4, 2, batch_first=True)

    def forward(self, x):
        return self.gru(x, x[:, :2].transpose(0, 1).contiguous())[0]


@needs_gpu
def test_a_recurrent_layer_takes_a_state_of_any_strides(tmp_path):
    model, x = Remembers().eval(), torch.randn(3, 5, 4)
    tail = whole(cutline.prepare(model, (x,), tmp_path / "remembers"), CUDA)
    for _ in range(5):
        zoo.assert_same(tail([x], [x.shape])[0].cpu(), model(x).detach())


@needs_gpu
def test_failed_captures_leave_no_memory_behind_and_the_gpu_usable(tiny):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    earlier = whole(tiny, CUDA)
    for seed in range(3):
        check(earlier, seed)
    before, ones = reserved(), torch.ones(2**25, device=CUDA)
    for _ in range(8):
        with pytest.raises(RuntimeError):
            capture_graph(lambda slots: [(slots[0] * 2).sum().item()], [ones])
    ones = None
    assert reserved() - before < 2**27 + 2**25  # the first stays in the pool of the earlier graph
    assert torch.rand(2, device=CUDA).min() >= 0
    test_real_graphs_equal_the_model(tiny)
    check(earlier, 5)


def test_a_warm_up_captures_and_checks_the_graph_at_any_cut(tiny):
    served = CapturedModel(KeptBundle(tiny.folder), Serving(engine="walker"), CPU)
    for cut, bakes in itertools.product(map(tiny.cut, ("input", "block")), (False, True)):
        served.warm_up(tail := whole(tiny, cut=cut.key, capture=StandIn(bakes)), cut)
        assert len(tail._graphs) == (not bakes)


@needs_gpu
def test_a_rollout_has_its_graph_before_its_first_call(tiny, retrained, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "tiny")
    with running(folder, device="cuda") as live:
        shutil.copytree(retrained.folder, folder, dirs_exist_ok=True)
        assert live.http.post("/models/tiny/reload").json()["fingerprint"] == retrained.fingerprint
        assert infer(live.http, fields(retrained, cut="block", warm=True, tensors=[])).is_success
        for cut in ("input", "block"):
            tail = live.state.engines.find(live.state.model("tiny"), tiny.cut(cut), "float32")
            (graph,) = tail._graphs.values()
            got = answer(infer(live.http, fields(retrained, cut=cut)))
            zoo.assert_same([got, graph.outputs[0].cpu()], [zoo.tiny_model(1)(zoo.image()).detach()] * 2)
