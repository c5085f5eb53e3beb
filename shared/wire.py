"""The msgpack messages of `POST /models/{name}/infer`. docs/reference/formats.md specifies them."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgpack
import xxhash
from pydantic import BaseModel, Field, ValidationError

from shared.errors import BadInput, BadMessage, TooLarge, Unavailable, one_line
from shared.options import NonNegative

WIRE_VERSION = 2
MEDIA_TYPE = "application/msgpack"
DEVICE_TOKEN = "cutline_"  # how a device's token begins
# The headers that each end sends with every message.
VERSION, CHECKSUM, SENDER = "cutline-wire", "cutline-xxh3", "cutline-from"
MAX_TENSORS = 4096
MAX_NESTING = 64
MAX_ASPECT, MAX_PATIENCE_MS = 4, 60_000
_MAX_ITEMS = 200_000  # msgpack can spell a Python object in one byte, so the body's size is no bound
# msgpack makes room for a list at its header, before it can be counted, and opens up to 1,024 at once.
_MAX_REQUEST_LIST, _MAX_REPLY_LIST = 8192, 65536

Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=16)]


class WireMismatch(Unavailable):
    """The ends speak different wire versions. An upgrade mends that, so a device answers by itself meanwhile."""

    code = "wire_mismatch"

    @classmethod
    def between(cls, device: object, server: object) -> WireMismatch:
        return cls(
            f"The device speaks wire version {device!s:.20}, and the server speaks wire version {server!s:.20}. "
            "Upgrade Cutline on the older one."
        )


class BadSource(BadInput):
    """The server will not or cannot decode this photo or frame. The device then decodes it."""

    code = "bad_source"


class MissingPackets(BadInput):
    """The server lacks packets that the device had sent. The device then sends them again."""

    code, status = "missing_packets", 409


class Declined(BadInput):
    """The server is too busy for a request that no caller waits for."""

    code, status = "declined", 409


class OtherCalibration(BadInput):
    """The server lacks the fit that a device has named. The device then sends exact tensors."""

    code, status = "other_calibration", 409


Number = Annotated[int, Field(ge=0, lt=2**48)]


class Display(NamedTuple):
    """How a video's frames are to be shown. The colours have FFmpeg's numbers, in which 2 is unspecified."""

    transfer: Annotated[int, Field(ge=0, le=256)] = 2
    primaries: Annotated[int, Field(ge=0, le=256)] = 2
    # A pixel's width over its height.
    aspect: Annotated[float, Field(ge=1 / MAX_ASPECT, le=MAX_ASPECT)] = 1


class Track(NamedTuple):
    """A video, and what its decoder must know besides the packets. The colours have FFmpeg's numbers."""

    id: Annotated[bytes, Field(min_length=8, max_length=32)]  # random, so that no other client can name it
    codec: Literal["h264", "hevc", "vp9"]
    colorspace: Annotated[int, Field(ge=0, le=17)]
    color_range: Annotated[int, Field(ge=0, le=2)]
    display: Display = Display()


class Frame(NamedTuple):
    """Names the wanted frame of a video by its packet's `number`. Decoding it needs the packets from `key` to `last`."""

    track: Track
    key: Number
    last: Number
    number: Number
    # How long the server waits for packets that other requests bring.
    patience_ms: Annotated[int, Field(ge=0, le=MAX_PATIENCE_MS)]
    checksum: Number | None = None  # of the frame as the device decoded it, if it did


class Source(NamedTuple):
    """A photo's file or a video's packets, which a request carries in place of the input's tensor."""

    data: list[bytes]
    orientation: Annotated[int, Field(ge=1, le=8)]  # as in EXIF
    frame: Frame | None = None
    # Asks for the boxes or masks from this score up, in place of the outputs.
    min_score: Annotated[float, Field(ge=0, le=1)] | None = None


class Request(BaseModel):
    fingerprint: str = Field(max_length=256)
    cut: str = Field(max_length=16384)
    codec: str = Field(default="raw", max_length=256)
    shapes: list[Shape] = Field(default=[], max_length=MAX_TENSORS)  # of the model's inputs
    tensors: list[dict[str, Any]] = Field(default=[], max_length=MAX_TENSORS)
    timeout_ms: NonNegative | None = None  # after this the device no longer wants the answer
    warm: bool = False  # only make the cut's engine
    precision: str | None = Field(default=None, max_length=16)  # by default the server's own
    # The digest of the calibration's ranges, which the server must share to compute in int8.
    ranges: str | None = Field(default=None, max_length=64)
    # The scores' place in the reply, and the margin below which the server redoes a row.
    check: tuple[Annotated[int, Field(ge=0)], NonNegative] | None = None
    redo_precision: str | None = Field(default=None, max_length=16)
    trace: list[Any] | None = None  # replay: the call's structure, then each module call so far
    source: Source | None = None
    aside: bool | None = None  # no caller waits for it, so it holds up no call and a busy server declines it


class Reply(BaseModel):
    tensors: list[dict[str, Any]] = []
    engine: str
    receive_ms: float = 0
    queue_ms: float = 0
    compute_ms: float = 0
    server_ms: float = 0  # from the body's last byte to the reply, queueing included
    # After a check: each row's margin, and the error of each that was too close and was redone.
    checked: tuple[list[float], list[float]] | None = None
    structure: Any = None  # replay: how the tensors nest
    picture: tuple[Number, Number] | None = None  # a source's upright height and width
    traits: list[float] | None = None  # the statistics of a source's tensor, if the request has `ranges`


Message = TypeVar("Message", Request, Reply)


def checksum(body: bytes | bytearray) -> str:
    """Returns the XXH3 of some bytes. zlib's CRC would take five times as long, which a call would feel."""
    return xxhash.xxh3_64_hexdigest(body)


def pack(message: Request | Reply) -> bytes:
    fields = {name: value for name, value in vars(message).items() if value is not None}
    return msgpack.packb({"cutline": WIRE_VERSION, **fields})


def unpack(kind: type[Message], body: bytes | bytearray) -> Message:
    """Parses an untrusted body, within limits on its lists, its items and its nesting."""
    items = 0

    def count(container: Any) -> Any:
        nonlocal items
        items += len(container) + 1
        if items > _MAX_ITEMS:
            raise TooLarge(f"The message holds over {_MAX_ITEMS:,} items.")
        return container

    try:
        fields = msgpack.unpackb(
            body,
            list_hook=count,
            object_hook=count,
            ext_hook=_refuse_extension,
            max_array_len=_MAX_REQUEST_LIST if kind is Request else _MAX_REPLY_LIST,
            max_map_len=64,
            max_ext_len=0,  # timestamps do not pass through the hook
        )
    except (ValueError, msgpack.UnpackException) as error:
        raise BadMessage(f"The body is truncated or is not msgpack ({one_line(error)}).") from error
    if not isinstance(fields, dict) or type(fields.get("cutline")) is not int:
        raise BadMessage("The body is not a Cutline message: it has no 'cutline' version.")
    if fields["cutline"] != WIRE_VERSION:
        ends = fields["cutline"], WIRE_VERSION
        raise WireMismatch.between(*(ends if kind is Request else reversed(ends)))
    _check_nesting(fields)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise BadMessage(f"The message is malformed. {one_line(error)}.") from None


def _refuse_extension(code: int, _: bytes) -> None:
    raise ValueError(f"it uses the extension type {code}")


def _check_nesting(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) in (dict, list)]
        if not level:
            return
    raise TooLarge(f"The message nests deeper than {MAX_NESTING} levels.")
