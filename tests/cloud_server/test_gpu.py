import httpx
import pytest
import torch
from torch import nn

import cutline
from benchmarks.fuzz import infer_fields
from cloud_server import gpu
from cloud_server.lookups import CheckedLookups
from cutline.server_process import ServerProcess
from dag.engines.select import Engine
from dag.pytorch.tensors import decode_tensors
from shared import codecs
from shared.codecs import CODECS
from shared.errors import LayerFailed
from tests import zoo
from tests.cloud_server.live import answer, assert_answers, fields, infer, metric, refusal, running
from tests.zoo import needs_gpu

CPU, META = torch.device("cpu"), torch.device("meta")


def whole(bundle, device=CPU, precision="float32", engine=None, **options):
    walker = (engine or Engine(bundle, "walker", device)).walker(bundle.inputs, bundle.graph.outputs)
    return gpu.GpuTail(walker, device, precision, **options)


def check(tail, seed=0, batch=1):
    image = zoo.image(seed, batch)
    zoo.assert_same(tail([image], [image.shape])[0].cpu(), zoo.tiny_model()(image).detach())


class StandIn:
    """A `capture` that counts. With `bakes`, its graphs ignore their inputs."""

    def __init__(self, bakes=False, fails=False):
        self.bakes, self.fails, self.captures, self.replays = bakes, fails, 0, 0

    def __call__(self, run, blanks):
        self.captures += 1
        if self.fails:
            raise RuntimeError("operation not permitted when stream is capturing")

        def replay(inputs):
            self.replays += 1
            return run(blanks if self.bakes else inputs)

        return replay


def test_weights_and_tensors_made_inside_forward_follow_the_device(tiny, odd):
    for bundle in (tiny, odd["centred"][1]):
        example = bundle.example()
        (output,) = whole(bundle, META)(example, [example[0].shape])
        assert (output.device, output.shape) == (META, bundle.example_result()[0].shape)


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_decodes_onto_the_device(codec):
    (tensor,) = decode_tensors([codecs.encode(zoo.image().numpy(), CODECS[codec])], device=META)
    assert (tensor.device, tensor.dtype, tensor.shape) == (META, torch.float32, (1, 3, 32, 32))


def test_a_repeated_shape_is_captured_once_and_then_replayed(tiny):
    tail = whole(tiny, capture=(capture := StandIn()))
    for seed in range(6):
        check(tail, seed)
    assert (capture.captures, capture.replays) == (1, 4)  # one replay is the check


@pytest.mark.parametrize("fault", ["bakes", "fails"])
def test_a_wrong_or_failed_graph_is_neither_used_nor_tried_again(tiny, fault):
    tail = whole(tiny, capture=(capture := StandIn(**{fault: True})))
    for seed in range(8):
        check(tail, seed)
    assert capture.captures == 1
    assert not tail._graphs


def test_more_shapes_than_graphs_neither_grow_the_cache_nor_thrash_it(tiny):
    tail = whole(tiny, capture=(capture := StandIn()))
    for batch in [*range(1, 8)] * 9:
        check(tail, batch=batch)
    assert (len(tail._graphs), capture.captures) == (4, 7)


def test_a_second_cut_does_not_move_shared_weights(tiny):
    engine = Engine(tiny, "walker")
    layers = whole(tiny, engine=engine)._walker.layers
    weights = [weight.data for layer in layers for weight in layer.parameters()]
    whole(tiny, engine=engine)
    after = [weight.data_ptr() for layer in layers for weight in layer.parameters()]
    assert after == [weight.data_ptr() for weight in weights]


def test_a_lower_precision_reports_its_agreement(tiny):
    example, before = tiny.example(), torch.backends.cudnn.allow_tf32
    assert 0.9 < gpu.precision_agreement(whole(tiny, precision="bfloat16"), example, [example[0].shape]) < 1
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
    assert len(tail._graphs) == 1


@needs_gpu
def test_graphs_that_are_evicted_under_load_leave_the_others_right(tiny):
    """There are more tails than streams, and each meets more shapes than it keeps graphs."""
    device = torch.device("cuda", 0)
    engine = Engine(tiny, "walker", device)
    tails = [whole(tiny, device, engine=engine) for _ in range(10)]
    for batch in range(1, 7):
        for tail in tails:
            for seed in range(4):
                check(tail, seed, batch)
        streams = [stream.cuda_stream for stream in gpu._streams.values()]
        assert len(set(streams)) == len(streams) >= sum(len(tail._graphs) for tail in tails) > 0
        tails[batch] = whole(tiny, device, engine=engine)
        torch.cuda.empty_cache()
    for tail in tails:
        for batch in range(1, 7):
            check(tail, 9, batch)


@needs_gpu
def test_dequantising_on_cuda_equals_the_cpu():
    records = [codecs.encode(torch.randn(1, 8, 16, 16).numpy(), CODECS["q4"])]
    zoo.assert_same(
        decode_tensors(records, device=torch.device("cuda", 0))[0].cpu(), decode_tensors(records)[0]
    )


@needs_gpu
def test_a_cuda_server_answers_at_every_cut(tiny):
    with running(tiny.folder, device="cuda") as live:
        for cut in tiny.cuts[:-1]:
            for seed in range(5):
                assert_answers(infer(live.http, fields(tiny, seed, cut)), seed)
        held = live.http.get("/device").json()["allocated_bytes"]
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
def test_a_broken_context_turns_health_red(tmp_path):
    bundle = cutline.prepare(Scatters(), (torch.tensor([[1], [2]]),), tmp_path / "scatters")
    stray = infer_fields(bundle, "input", "raw", [torch.tensor([[1], [9]])])
    with (
        ServerProcess(bundle.folder, "--device", "cuda") as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http,
    ):
        assert http.get("/health/ready").is_success
        assert refusal(infer(http, stray, "scatters")) == (503, "device_broken")
        zoo.eventually(lambda: http.get("/health/ready").status_code == 503)
