"""A camera on loopback that speaks just enough RTSP, so that a test can choose every unit that it sends."""

import base64
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True


def units_in(path):
    """The parameter sets and the frames of a raw H.264 file, as `camera_of_units` takes them."""
    import av

    with av.open(str(path)) as source:
        packets = [bytes(one).split(b"\0\0\1")[1:] for one in source.demux() if one.size]
    frames = [[unit.rstrip(b"\0") for unit in one] for one in packets]
    return [unit for unit in frames[0] if unit[0] & 31 in (7, 8)], frames


@contextmanager
def camera_of_units(described, frames, pause_s=0.02, port=0, on_play=lambda: None):
    """`described` are the H.264 parameter sets in its SDP, and each frame is a list of units.

    Each connection gets the frames from the first on, as soon as `on_play` has returned.
    """
    sets = ",".join(base64.b64encode(unit).decode() for unit in described)
    sdp = "v=0\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
    sdp += f"a=fmtp:96 packetization-mode=1;sprop-parameter-sets={sets}\r\na=control:video\r\n"
    replies = {
        "DESCRIBE": f"Content-Length: {len(sdp)}\r\n\r\n{sdp}",
        "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            method, sent = "", 0
            while method != "PLAY" and (request := self.request.recv(4096).decode()):
                method, number = request.split()[0], re.search(r"CSeq: (\d+)", request)[1]
                rest = replies.get(method, "\r\n")
                self.request.sendall(f"RTSP/1.0 200 OK\r\nCSeq: {number}\r\n{rest}".encode())
            on_play()
            started = time.monotonic()
            with suppress(OSError):
                for index, units in enumerate(frames):
                    for unit in units:
                        sent, is_last = sent + 1, unit is units[-1]
                        packet = struct.pack(">BBHII", 128, 96 + 128 * is_last, sent, 9000 * index, 1) + unit
                        self.request.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
                    time.sleep(max(started + (index + 1) * pause_s - time.monotonic(), 0))

    with _Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"rtsp://127.0.0.1:{server.server_address[1]}/door"
        finally:
            server.shutdown()
