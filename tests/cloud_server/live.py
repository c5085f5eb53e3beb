"""Requests by hand, and a real uvicorn in this process, whose scheduler a test can hold still."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import msgpack
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import cutline
from benchmarks.fuzz import infer_fields
from dag.pytorch.tensors import decode_tensors
from shared import wire
from tests import zoo


def fields(bundle, seed=0, cut="block", codec="raw", **changes):
    return infer_fields(bundle, cut, codec, [zoo.image(seed)]) | changes


def infer(http, fields, name="tiny", **options):
    body = msgpack.packb(fields)
    headers = {wire.CHECKSUM: wire.checksum(body), **options.pop("headers", {})}
    return http.post(f"/models/{name}/infer", content=body, headers=headers, **options)


def unpacked(response):
    assert response.status_code == 200, response.text
    return wire.unpack(wire.Reply, response.content)


def answer(response):
    return decode_tensors(unpacked(response).tensors)[0]


def assert_answers(response, seed=0):
    zoo.assert_same(answer(response), zoo.tiny_model()(zoo.image(seed)).detach())


def refusal(response):
    return response.status_code, response.json()["code"]


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def send_by_hand(port, body, length=None, rest=b""):
    """An open socket that has sent `body`, which may be only the start of what it announced."""
    link = socket.create_connection(("127.0.0.1", port), timeout=30)
    head = f"POST /models/tiny/infer HTTP/1.1\r\nhost: x\r\ncontent-length: {length or len(body)}\r\n"
    link.sendall(f"{head}{wire.CHECKSUM}: {wire.checksum(body + rest)}\r\n\r\n".encode() + body)
    return link


class Live:
    def __init__(self, http, port, state):
        self.http, self.port, self.state = http, port, state

    @contextmanager
    def held(self):
        """Yields `send`, which returns a future once its request is in. Nothing runs until the block ends."""
        scheduler = self.state.scheduler
        zoo.eventually(lambda: scheduler.places.total == 0)

        def send(fields, name="tiny"):
            before = scheduler.waiting
            future = pool.submit(infer, self.http, fields, name)
            zoo.eventually(lambda: scheduler.waiting > before)
            return future

        with ThreadPoolExecutor(16) as pool, scheduler.running:
            # The scheduler takes one request before it waits for the lock, so a first one plugs it.
            taken = threading.Event()
            take = scheduler._take_batch
            scheduler._take_batch = lambda: (take(), taken.set())[0]
            pool.submit(infer, self.http, fields(self.state.model("tiny").bundle))
            assert taken.wait(30)
            del scheduler._take_batch
            yield send


@contextmanager
def running(*folders, **options):
    app = cutline.create_app(*folders, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_keep_alive=600))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
                yield Live(http, port, app.state.cutline)
        finally:
            server.should_exit = True
            thread.join(30)
