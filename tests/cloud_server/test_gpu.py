import pytest
import torch

from cloud_server import gpu
from dag.engines.select import Engine
from shared import codecs
from shared.options import CODECS
from tests import zoo
from tests.cloud_server.live import answer, assert_answers, fields, infer, running

CPU, META = torch.device("cpu"), torch.device("meta")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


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
    (tensor,) = codecs.decode([codecs.encode(zoo.image(), codec)], device=META)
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


@needs_gpu
def test_real_graphs_equal_the_model(tiny):
    tail = whole(tiny, torch.device("cuda", 0))
    for seed in range(6):
        check(tail, seed)
    assert len(tail._graphs) == 1


@needs_gpu
def test_dequantising_on_cuda_equals_the_cpu():
    records = [codecs.encode(torch.randn(1, 8, 16, 16), "q4")]
    zoo.assert_same(
        codecs.decode(records, device=torch.device("cuda", 0))[0].cpu(), codecs.decode(records)[0]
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
