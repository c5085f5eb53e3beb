"""Opening a video file or a camera with FFmpeg, and reading its packets."""

from __future__ import annotations

import errno
import itertools
import mimetypes
import os
import re
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import certifi

from shared.errors import BadInput, require
from shared.media.addresses import address_in, name_of, with_password_encoded

Video = str | int | os.PathLike[str]

SILENCE_S = 5.0  # a camera that sends nothing for this long has dropped
_POLL_S = 0.005
_NO_TIMESTAMPS = 0x80  # among the flags of a format
_LOCAL_CAMERAS = {
    "linux": ("v4l2", "/dev/video{}"),
    "darwin": ("avfoundation", "{}:none"),
    "win32": ("vfwcap", "{}"),
}
_MAC_RATES = (30, 25, 60, 15)  # avfoundation must be asked for one that the camera has
_LIVE_FORMATS = ("hls", "dash", "mpjpeg")  # a length in their reply is not the video's
_TRIAL_S, _FAR_AHEAD_S = 0.5, 30  # no camera sends 30 s of video within half a second
# FFmpeg gives EIO for a host's name that does not resolve, as before the network is up.
_UNREACHABLE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN, errno.EIO)


class CameraDown(BadInput):
    """A camera's address is sound, but nothing answers there just now."""


class WrongPassword(BadInput):
    """A camera answers, and refuses the user or the password."""


def is_camera(video: Video) -> bool:
    """Whether a source can only be live. An http address may be a camera or a file."""
    return isinstance(video, int) or bool(
        re.match(r"(rtsps?|rtmps?|rtp|udp|srt)://|/dev/video|video=", address_in(video) or os.fspath(video))
    )


def may_be_camera(video: Video) -> bool:
    """Whether a source is a camera, or an address that does not end as a video file's name does."""
    address = address_in(video) or ""
    kind, _ = mimetypes.guess_type(address.partition("?")[0].rpartition("/")[2])
    return is_camera(video) or (bool(address) and not (kind or "").startswith("video/"))


def cause_of(error: Exception) -> str:
    """Says why a video failed, as a clause. PyAV's own message would quote the password."""
    if isinstance(error, require("av", "video").ExitError):
        return f"it was silent for {SILENCE_S:g} s"
    if isinstance(error, BadInput):
        return str(error)[0].lower() + str(error)[1:].rstrip(".")
    return getattr(error, "strerror", None) or "it is not understood"


def open_video(video: Video, name: str | None = None) -> Any:
    """Returns PyAV's container for a file, an address or a local camera. Errors call it `name`."""
    av, address = require("av", "video"), address_in(video)
    # Before version 19, PyAV refuses a video whose title is not UTF-8.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    for arguments in _ways_to_open(video):
        try:
            return av.open(**arguments, **lenient)
        except (av.FFmpegError, ValueError) as error:
            cause = cause_of(error)
            is_away = isinstance(
                error, av.ExitError | av.EOFError | av.HTTPServerError | ConnectionError | TimeoutError
            )
            is_away |= getattr(error, "errno", None) in _UNREACHABLE
            is_refused = isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError)
    failure = f"Cannot open {name or name_of(video)} as a video: {cause}."
    if address and address.startswith("https:") and cause == "Input/output error":
        raise BadInput(f"{failure} If it has a certificate of its own, name that file in SSL_CERT_FILE.")
    if address and is_away and may_be_camera(address):
        raise CameraDown(failure)
    kind = WrongPassword if is_refused else BadInput
    raise kind(f"{failure} Check its {'address and its password' if address else 'name'}.")


def _check_address(address: str) -> None:
    """Raises for an address with no host or a wrong port, which FFmpeg would report as a camera that is down."""
    with suppress(ValueError):
        parts = urlsplit(re.sub("://[^/?#]*@", "://", address, count=1))
        host = re.fullmatch(r"[\w.:%-]+", parts.hostname or "")
        if parts.port != 0 and (host or not parts.scheme.startswith(("rtsp", "rtmp", "http"))):
            return
    raise BadInput(f"The address of {name_of(address)} is malformed. Check its @, its host and its port.")


def _ways_to_open(video: Video) -> list[dict[str, Any]]:
    if address := address_in(video):
        _check_address(address := with_password_encoded(address))
        options = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video", "analyzeduration": "500000"}
        if is_camera(video):  # cameras sign their own certificates
            options["tls_verify"] = "0"
        else:
            options["ca_file"] = os.environ.get("SSL_CERT_FILE") or certifi.where()
        return [{"file": address, "options": options, "timeout": SILENCE_S}]
    if not is_camera(video):
        return [{"file": str(Path(str(video)).absolute())}]
    driver, pattern = _LOCAL_CAMERAS.get(sys.platform, _LOCAL_CAMERAS["linux"])
    name = pattern.format(video) if isinstance(video, int) else os.fspath(video)
    driver = "dshow" if name.startswith("video=") else driver
    rates = [{"framerate": str(rate)} for rate in _MAC_RATES] if driver == "avfoundation" else [{}]
    # A driver that blocks cannot be timed out.
    return [
        {"file": name, "format": driver, "options": {"fflags": "+nonblock"} | rate, "timeout": SILENCE_S}
        for rate in rates
    ]


class Container:
    """One connection to a camera, or one reading of a file. Iterating gives the packets of its main video.

    The last packet is empty, and lets a decoder's last frames out.
    """

    def __init__(self, video: Video, name: str, is_live: bool) -> None:
        self._file = file = open_video(video, name)
        self._packets, self._read_ahead = self._read(), list[Any]()
        self.stream = file.streams.best("video")
        if not (self.stream and self.stream.codec_context):
            self.close()
            raise BadInput(
                f"Cannot read {name}: it holds no video that FFmpeg can decode. Give a video or a camera."
            )
        self.has_clock = not file.format.flags & _NO_TIMESTAMPS  # or FFmpeg makes the times up
        self._has_length = (file.size or 0) > 0
        self.is_live = is_live or bool(address_in(video) and not self._has_end())

    def close(self) -> None:
        self._packets.close()
        self._file.close()

    def _has_end(self) -> bool:
        """Whether an address gives a file and not a camera. If it states no duration and no length, its pace tells."""
        file, until = self._file, time.monotonic() + _TRIAL_S
        if file.duration is not None or file.format.name in _LIVE_FORMATS:
            return file.duration is not None
        if self._has_length or not self.has_clock:
            return self._has_length
        with suppress(require("av", "video").FFmpegError, BadInput):
            for packet in self._packets:
                self._read_ahead.append(packet)
                if time.monotonic() > until:
                    return False
                ahead = (packet.pts or 0) - (self._read_ahead[0].pts or 0)
                if not packet.size or ahead * self.stream.time_base > _FAR_AHEAD_S:
                    return True
        return False

    def _read(self) -> Generator[Any, None, None]:
        heard_at = time.monotonic()
        while time.monotonic() - heard_at < SILENCE_S:
            try:
                for packet in self._file.demux(self.stream):
                    yield packet
                    heard_at = time.monotonic()
                return
            except BlockingIOError:  # a local camera has no frame yet
                time.sleep(_POLL_S)
            except OSError:
                if self._file.duration is not None or self._has_length:
                    raise
                # A reply that states no length ends when its connection does.
                yield require("av", "video").Packet()
                return
        raise BadInput(f"It was silent for {SILENCE_S:g} s.")

    def __iter__(self) -> Iterator[Any]:
        count, kind = 0, self._file.format.name
        for packet in itertools.chain(self._read_ahead, self._packets):
            if packet.is_corrupt and not self.is_live and kind != "mpegts":  # there, any splice is marked
                raise BadInput("The video is cut off or damaged.")
            count += packet.size > 0
            yield packet
        if not self.is_live and "mp4" in kind and count < len(self.stream.index_entries):
            raise BadInput("The video is cut off.")
