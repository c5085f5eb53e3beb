"""A gateway or proxy on loopback in front of a real server, whose behaviour a test writes."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Visit(BaseHTTPRequestHandler):
    """One connection. `number` counts its requests."""

    protocol_version, number, disable_nagle_algorithm = "HTTP/1.1", 0, True

    def do_GET(self):
        self.number += 1
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, self.body))
        with suppress(ConnectionError):
            self.server.behave(self)

    do_POST = do_PUT = do_GET

    def do_CONNECT(self):
        self.server.seen.append((self.command, self.path, self.headers, b""))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", self.server.behind)) as far, suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def ask(self, port=None):
        """The server's status, headers and body."""
        link, parts = HTTPConnection("127.0.0.1", port or self.server.behind), urlsplit(self.path)
        link.request(self.command, f"{parts.path}?{parts.query}", self.body, dict(self.headers))
        with link.getresponse() as reply:
            answer = reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read()
        link.close()
        return answer

    def answer(self, status, headers, body=b""):
        self.send_response_only(status)
        for name, value in (headers | {"content-length": len(body)}).items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def relay(self, port=None):
        self.answer(*self.ask(port))


@contextmanager
def gateway(behind, behave=Visit.relay, address=("127.0.0.1", 0), context=None):
    """Its `seen` lists each request's method, target, headers and body, and its `behave` may be replaced."""
    with ThreadingHTTPServer(address, Visit) as front:
        front.behind, front.behave, front.seen = behind, behave, []
        front.url = f"{'https' if context else 'http'}://{address[0]}:{front.server_port}"
        if context:
            front.socket = context.wrap_socket(front.socket, server_side=True)
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()
