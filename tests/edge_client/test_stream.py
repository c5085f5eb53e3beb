import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cutline
from benchmarks.faults import FaultyLink
from cutline.server_process import ServerProcess
from edge_client.adapt.sharing import MAX_IN_FLIGHT
from edge_client.stream import Feed, Stream
from tests import zoo
from tests.edge_client.links import canned, larger_than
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


def test_a_stream_uses_its_server_and_outlives_its_link(server):
    with (
        FaultyLink(server.port) as link,
        cutline.connect(link.url, "tiny", cut="block", codec="raw") as split,
    ):
        results = []
        for result in split.stream(map(zoo.image, range(30)), results=True):
            link.mode = "black_hole" if len(results) > 5 else "pass"
            results.append(result)
    assert_same([result.output for result in results], [MODEL(zoo.image(seed)) for seed in range(30)])
    assert [result.index for result in results] == list(range(30))
    assert not any(result.ran_locally for result in results[:6])
    assert any(result.bytes_sent and result.ran_locally for result in results)
    assert all("did not answer in time" in result.fallback for result in results[6 + MAX_IN_FLIGHT + 2 :])


_HALF_READ = """
import itertools, select, signal, sys, torch, cutline
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
split = cutline.connect(sys.argv[1], "tiny", cut="block", codec="raw", deadline_ms=10**8)
outputs = split.stream(torch.zeros(8 if number else 1, 3, 32, 32) for number in itertools.count())
next(outputs)
print(flush=True)
while not select.select([sys.stdin], [], [], 0.1)[0]:  # a signal just before a blocking read would go unnoticed
    pass
"""


@pytest.mark.parametrize("interrupted", [False, True], ids=["exit", "ctrl-c"])
def test_a_half_read_stream_on_a_silent_link_does_not_hold_up_the_exit(server, interrupted):
    with FaultyLink(server.port) as link:
        link.mode, link.only = "black_hole", larger_than(50_000)
        command = [sys.executable, "-c", _HALF_READ, link.url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                eventually(lambda: any(link.only(sent) for _, sent in link.requests))
                process.send_signal(signal.SIGINT) if interrupted else process.stdin.close()
                assert process.wait(30) == (-signal.SIGINT if interrupted else 0)
            finally:
                process.kill()


def test_streams_with_no_fallback_lose_no_frame_to_a_queue_that_they_overflow(tiny):
    frames = [zoo.image(seed) for seed in range(30)]

    def camera(name):
        with cutline.connect(
            server.url, "tiny", cut="input", codec="raw", fallback=False, edge=name
        ) as split:
            start.wait(60)
            return torch.cat(list(split.stream(frames)))

    with ServerProcess(tiny.folder, "--max-queue", 1) as server, ThreadPoolExecutor(6) as pool:
        start = threading.Barrier(6)
        for outputs in pool.map(camera, "abcdef"):
            assert_same(outputs, MODEL(torch.cat(frames)))


def test_a_frame_is_sent_again_for_as_long_as_the_server_is_overloaded_and_its_deadline_lasts(link):
    def refusals():
        return sum(b"/infer" in data for _, data in link.requests)

    with (
        cutline.connect(link.url, "tiny", cut="block", codec="raw", fallback=False) as split,
        ThreadPoolExecutor(1) as pool,
    ):
        link.requests.clear()
        link.canned = canned(429, "overloaded")
        answers = pool.submit(list, split.stream([zoo.image(1)]))
        eventually(lambda: refusals() > 4 or answers.done())
        link.canned = None
        assert_same(answers.result()[0], MODEL(zoo.image(1)))
    with cutline.connect(
        link.url, "tiny", cut="block", codec="raw", fallback=False, deadline_ms=1000
    ) as split:
        link.canned = canned(429, "overloaded")
        with pytest.raises(cutline.CutlineError) as raised:
            list(split.stream([zoo.image(1)]))
    assert raised.value.code in ("overloaded", "deadline_exceeded")


def test_a_stream_that_is_refused_keeps_fewer_frames_in_flight():
    pulled, leads = [], []

    def run(frame, slot):
        if frame == 30:
            slot.slow_down()
        return frame

    for frame in Stream([Feed(pulled.append(one) or one for one in range(60))], run, lambda _: 8).answers():
        if frame == 15:
            eventually(lambda: len(pulled) >= 15 + 8)
        leads.append(len(pulled) - frame - 1)
    assert leads[15] >= 7 and max(leads[40:]) <= 5
