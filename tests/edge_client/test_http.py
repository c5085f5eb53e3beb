"""What lies between a device and its server: gateways, proxies, name servers, and another wire version."""

import base64
import gzip
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import httpx
import msgpack
import pytest
import zstandard

import cutline
from edge_client.network.remote import NO_DEADLINE, Remote
from edge_client.network.transport import within
from shared import wire
from shared.errors import Damaged, DeadlineExceeded, Unavailable
from shared.options import Connection
from tests import zoo
from tests.cloud_server.live import fields, refusal
from tests.edge_client.gateway import Visit, gateway

X, FIXED = zoo.image(5), {"cut": "block", "codec": "raw", "device": "cpu"}


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The only names that resolve, all to loopback. The environment names no proxy."""
    known, resolve = {"server.test": "127.0.0.1", "localhost": "127.0.0.1"}, socket.getaddrinfo
    known |= {address: address for address in ("127.0.0.1", "127.0.0.2")}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: resolve(known[host], *rest))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return known


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server's context for `server.test`, and the file that a device must trust."""
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the test's certificate")
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=server "
        "-keyout key.pem -out cert.pem -addext subjectAltName=DNS:server.test"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return context, folder / "cert.pem"


def remote_at(url, **options):
    return closing(Remote(url, "tiny", Connection(**options)))


def named(front):
    return front.url.replace("127.0.0.1", "server.test")


def assert_served(url, **options):
    with cutline.connect(url, "tiny", fallback=False, **FIXED, **options) as split:
        for _ in range(2):
            zoo.assert_same(split(X), zoo.tiny_model()(X).detach())


def firewall(visit):
    visit.relay() if "cutline" in visit.headers.get("user-agent", "") else visit.answer(403, {})


def compressing(visit):
    status, headers, body = visit.ask()
    if headers.get("content-encoding"):
        body = zstandard.ZstdDecompressor().decompressobj().decompress(body)
    visit.answer(status, headers | {"content-encoding": "gzip"}, gzip.compress(body))


def hinting(visit):
    visit.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n")
    visit.relay()


def forgetful(visit):
    """It drops a kept connection just as the next request comes."""
    visit.close_connection = visit.number > 1
    if not visit.close_connection:
        visit.relay()


def moved(visit, status=308):
    if not visit.path.startswith("/new/"):
        return visit.answer(status, {"location": f"/new{visit.path}"})
    visit.path = visit.path.removeprefix("/new")
    return visit.relay()


def moved_301(visit):
    moved(visit, 301)


@pytest.mark.parametrize("behave", [firewall, compressing, hinting, forgetful, moved, moved_301])
def test_a_gateway_changes_no_answer(server, fresh_home, behave):
    with gateway(server.port, behave) as front:
        assert_served(front.url, token="secret")
    assert {headers["authorization"] for _, _, headers, _ in front.seen} == {"Bearer secret"}


def test_only_a_kept_connection_is_tried_again_and_only_once(server):
    with gateway(server.port) as front, remote_at(front.url) as remote:
        remote.info()
        front.behave = lambda visit: setattr(visit, "close_connection", True)
        for requests in (3, 4):
            with pytest.raises(Unavailable, match="Cannot reach"):
                remote.info()
            assert len(front.seen) == requests


@pytest.mark.parametrize(("encoding", "cause"), [("gzip", "too large"), ("gzip, gzip", "encoding")])
def test_a_reply_that_unpacks_without_end_is_refused(server, monkeypatch, encoding, cause):
    monkeypatch.setattr("edge_client.network.remote._MAX_UNPACKED_BYTES", 2**20)
    headers, body = (
        {wire.VERSION: wire.WIRE_VERSION, "content-encoding": encoding},
        gzip.compress(bytes(2**21)),
    )
    with (
        gateway(server.port, lambda visit: visit.answer(200, headers, body)) as front,
        remote_at(front.url) as remote,
        pytest.raises(Unavailable, match=cause),
    ):
        remote.infer(b"", NO_DEADLINE)


def test_another_origin_serves_files_and_is_sent_no_token_and_no_tensor(server, tiny):
    def plain_files(visit):
        status, headers, body = visit.ask()
        visit.answer(status, {name: headers[name] for name in headers if name == "content-encoding"}, body)

    with (
        gateway(server.port, plain_files) as other,
        gateway(server.port, lambda visit: visit.answer(307, {"location": other.url + visit.path})) as front,
        remote_at(front.url, token="secret") as remote,
    ):
        assert (
            b"".join(remote.download("dag", tiny.fingerprint, None, NO_DEADLINE))
            == (tiny.folder / "dag").read_bytes()
        )
        with pytest.raises(Unavailable, match=f"redirects to {other.url}"):
            remote.infer(b"private", NO_DEADLINE)
    assert [(method, headers["authorization"], body) for method, _, headers, body in other.seen] == [
        ("GET", None, b"")
    ]


def test_a_redirect_never_gives_up_tls_and_never_goes_on_for_ever(server, tls):
    with (
        gateway(server.port) as plain,
        gateway(server.port, context=tls[0]) as front,
        remote_at(named(front), ca_file=tls[1]) as remote,
    ):
        for location, cause in (
            (plain.url, "redirects to http:"),
            ("/", "redirects over"),
            ("//[", "Cannot reach"),
        ):
            front.behave = lambda visit, location=location: visit.answer(302, {"location": location})
            with pytest.raises(Unavailable, match=cause):
                remote.info()
    assert not plain.seen


def test_the_environments_proxy_is_used_with_its_password(server, monkeypatch, names):
    del names["server.test"]
    with gateway(server.port) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//ann:pw@"))
        assert_served("http://server.test:8000")
    assert all(target.startswith("http://server.test:8000/") for _, target, _, _ in proxy.seen)
    assert proxy.seen[0][2]["proxy-authorization"] == f"Basic {base64.b64encode(b'ann:pw').decode()}"


def test_a_proxy_sees_nothing_of_what_tls_carries(server, monkeypatch, tls):
    with gateway(server.port, context=tls[0]) as front, gateway(front.server_port) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert_served(named(front), token="secret", ca_file=tls[1])
    assert {(method, headers["authorization"]) for method, _, headers, _ in proxy.seen} == {("CONNECT", None)}


@pytest.mark.parametrize(
    ("host", "no_proxy"),
    [
        *((host, "") for host in ("127.0.0.1", "127.1", "localhost", "a.localhost", "[::1]", "0.0.0.0")),
        ("server.test", "a.b, .test"),
        ("server.test", "*"),
        ("192.0.2.7", "a.b,192.0.2.0/24"),
    ],
)
def test_loopback_and_no_proxy_go_directly(server, monkeypatch, names, host, no_proxy):
    names[host.strip("[]")] = "127.0.0.1"
    with gateway(server.port) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        with remote_at(f"http://{host}:{server.port}") as remote:
            assert remote.info().name == "tiny"
    assert not proxy.seen


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://ann:secret@127.0.0.1:1")
    with pytest.raises(cutline.CutlineError, match=r"add server\.test to NO_PROXY") as raised:
        cutline.connect("http://server.test", "tiny")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("why", ["closed", "old"])
def test_a_name_is_followed_to_its_new_address(server, monkeypatch, names, why):
    def relay(visit):
        status, headers, body = visit.ask()
        visit.answer(status, headers | ({"connection": "close"} if why == "closed" else {}), body)

    with (
        gateway(server.port, relay) as old,
        gateway(server.port, address=("127.0.0.2", old.server_port)) as new,
        remote_at(named(old), token="secret") as remote,
    ):
        remote.info()
        names["server.test"] = "127.0.0.2"
        if why == "old":
            later = SimpleNamespace(perf_counter=time.perf_counter, monotonic=lambda: time.monotonic() + 301)
            monkeypatch.setattr("edge_client.network.transport.time", later)
        remote.info()
    assert (len(old.seen), len(new.seen)) == (1, 1)


@pytest.mark.parametrize(
    ("scheme", "size_bytes"), [("https", 0), ("http", 2**26)], ids=["handshake", "upload"]
)
def test_the_deadline_bounds_a_peer_that_reads_nothing(scheme, size_bytes):
    with (
        socket.create_server(("127.0.0.1", 0)) as deaf,
        remote_at(f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}") as remote,
        pytest.raises(DeadlineExceeded),
    ):
        remote.infer(bytes(size_bytes), within(0.3))


def trickling(visit):
    visit.wfile.write(b"HTTP/1.1 200 OK\r\ncutline-wire: %d\r\n\r\n" % wire.WIRE_VERSION)
    while True:
        visit.wfile.write(b"x")
        time.sleep(0.01)


def always_processing(visit):
    while True:
        visit.wfile.write(b"HTTP/1.1 102 Processing\r\n\r\n")
        time.sleep(0.01)


def slowly_moved(visit):
    time.sleep(0.2)
    moved(visit)


def slowly_forgetful(visit):
    time.sleep(0.2)
    forgetful(visit)


@pytest.mark.parametrize("behave", [trickling, always_processing, slowly_moved, slowly_forgetful])
def test_the_deadline_bounds_steps_that_each_fit_in_it(server, behave):
    with gateway(server.port) as front, remote_at(front.url) as remote:
        remote.info()
        front.behave = behave
        with pytest.raises(DeadlineExceeded):
            remote.infer(b"", within(0.3))


def test_closing_ends_a_request_that_has_no_deadline(server):
    done = threading.Event()
    with gateway(server.port, lambda _: done.wait(60)) as front, ThreadPoolExecutor(1) as pool:
        with remote_at(front.url) as remote:
            waiting = pool.submit(remote.infer, b"", NO_DEADLINE)
            zoo.eventually(lambda: front.seen)
        assert isinstance(waiting.exception(30), Unavailable)
        done.set()


def rewriting(changes):
    """Sets these headers of each reply, or with None removes them."""

    def behave(visit):
        status, headers, body = visit.ask()
        visit.answer(status, {name: value for name, value in (headers | changes).items() if value}, body)

    return behave


def test_each_end_requires_the_others_checksum(server):
    with gateway(server.port, rewriting({wire.CHECKSUM: None})) as front, remote_at(front.url) as remote:
        for ask in (remote.info, lambda: remote.probe(10, NO_DEADLINE)):
            with pytest.raises(Damaged):
                ask()
    reply = httpx.post(f"{server.url}/probe", content=b"x", headers={wire.VERSION: str(wire.WIRE_VERSION)})
    assert refusal(reply) == (400, "damaged")


def test_a_server_of_another_wire_version_is_named_on_every_route(server, tiny):
    with gateway(server.port) as front, remote_at(front.url) as remote:
        profile = remote.info().profile
        front.behave = rewriting({wire.VERSION: "3"})
        for ask in (
            remote.info,
            lambda: remote.plan({"link": "3g"}),
            lambda: remote.profile("nobody", "onnx", "cpu", tiny.fingerprint, NO_DEADLINE),
            lambda: remote.register(profile.model_copy(update={"fingerprint": "0" * 16})),
            lambda: list(remote.download("dag", tiny.fingerprint, None, NO_DEADLINE)),
            lambda: remote.probe(10, NO_DEADLINE),
            lambda: remote.infer(msgpack.packb(fields(tiny)), NO_DEADLINE),
        ):
            with pytest.raises(Unavailable, match=r"device speaks wire version 2, .* version 3"):
                ask()
        front.behave = rewriting({wire.VERSION: None})
        with pytest.raises(Unavailable, match="has no cutline-wire header"):
            remote.info()


def test_a_device_of_another_wire_version_is_told_both(server, tiny):
    for reply, spoken in (
        (httpx.get(f"{server.url}/models/tiny", headers={wire.VERSION: "3"}), 3),
        (httpx.post(f"{server.url}/models/tiny/infer", content=msgpack.packb(fields(tiny, cutline=1))), 1),
    ):
        assert refusal(reply) == (503, "wire_mismatch")
        assert f"version {spoken}, and the server speaks wire version 2" in reply.json()["message"]


@pytest.mark.parametrize("at_start", [True, False])
def test_a_device_answers_by_itself_until_the_wire_versions_match(server, fresh_home, at_start):
    other = rewriting({wire.VERSION: "3"})
    with gateway(server.port) as front:
        cutline.connect(front.url, "tiny", **FIXED).close()
        front.behave = other if at_start else Visit.relay
        with cutline.connect(front.url, "tiny", **FIXED) as split:
            front.behave = other
            result = split.run(X)
            zoo.assert_same(result.output, zoo.tiny_model()(X).detach())
            assert result.ran_locally and "wire version 3" in result.fallback
            front.behave = Visit.relay
            zoo.eventually(lambda: not split.run(X).ran_locally)
