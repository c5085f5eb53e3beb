import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cutline
from benchmarks.faults import FaultyLink
from edge_client.stream import MAX_IN_FLIGHT
from tests import zoo
from tests.zoo import assert_same, eventually

MODEL = zoo.tiny_model().requires_grad_(False)


def frame_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("cutline-frame")]


@pytest.fixture(params=[None, MODEL], ids=["fetched", "hooks"])
def split(server, request):
    with cutline.connect(server.url, "tiny", request.param, cut="block", codec="raw") as connected:
        yield connected


def test_an_endless_camera_that_reuses_its_buffer_keeps_order_and_a_bounded_lead(split):
    pulled, buffer = [], torch.empty(1, 3, 32, 32)

    def camera():
        for seed in itertools.count():
            pulled.append(seed)
            yield buffer.copy_(zoo.image(seed))

    for seed, output in enumerate(split.stream(camera())):
        assert_same(output, MODEL(zoo.image(seed)))
        assert len(pulled) <= seed + MAX_IN_FLIGHT + 2
        if seed == 40:
            break
    assert not frame_threads()


def test_latest_skips_stale_frames_but_not_the_last(split):
    frames = [zoo.image(seed) for seed in range(300)]
    expected = MODEL(torch.cat(frames))
    seen = [int((expected - output).abs().sum(1).argmin()) for output in split.stream(frames, latest=True)]
    assert seen == sorted(set(seen)) and seen[-1] == 299 and len(seen) < 300


def test_an_answer_does_not_wait_for_the_next_frame(split):
    answered = threading.Event()

    def camera():
        yield {"x": zoo.image(1)}
        assert answered.wait(20)
        yield (zoo.image(2),)

    outputs = split.stream(camera())
    assert_same(next(outputs), MODEL(zoo.image(1)))
    answered.set()
    assert len(list(outputs)) == 1


def test_an_error_arrives_after_the_frames_before_it(split):
    def camera():
        yield zoo.image()
        raise OSError("unplugged")

    for frames, error in ((camera(), OSError), ([zoo.image(), torch.zeros(3)], cutline.CutlineError)):
        outputs = split.stream(frames)
        assert_same(next(outputs), MODEL(zoo.image()))
        with pytest.raises(error):
            next(outputs)
        assert not frame_threads()


def test_frames_overlap_and_closing_abandons_those_in_flight(server):
    with FaultyLink(server.port) as link:
        split = cutline.connect(link.url, "tiny", cut="block", codec="raw", deadline_ms=10**8)
        link.mode = "black_hole"
        link.requests.clear()
        with ThreadPoolExecutor(1) as pool:
            consumer = pool.submit(list, split.stream(itertools.repeat(zoo.image())))
            eventually(lambda: len(link.requests) >= 2)
            split.close()
            assert isinstance(consumer.exception(), cutline.CutlineError)
    assert not frame_threads()


def test_a_stream_outlives_its_link(server):
    with (
        FaultyLink(server.port) as link,
        cutline.connect(link.url, "tiny", cut="block", deadline_ms=300) as split,
    ):
        for seed, output in enumerate(split.stream(zoo.image(seed) for seed in range(30))):
            link.mode = "black_hole" if seed > 5 else "pass"
            assert_same(output, MODEL(zoo.image(seed)))
    assert seed == 29
