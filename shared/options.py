"""The option groups that Python, the CLI and the routes share. Each is defined here, once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from shared.codecs import codec_named
from shared.errors import BadOption, one_line


def _in_words(rule: str) -> WrapValidator:
    """Returns a validator whose error states `rule`, in place of the pattern that a value fails to match."""

    def check(value: Any, validate: Callable[[Any], str]) -> str:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(rule) from None

    return WrapValidator(check)


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
LARGEST = 1e15
NonNegative = Annotated[float, Field(ge=0, le=LARGEST, allow_inf_nan=False)]
Rate = Annotated[float, Field(ge=1e-6, le=1e12, allow_inf_nan=False)]
Precision = Literal["float32", "tf32", "float16", "bfloat16"]
Token = Annotated[str, Field(pattern=r"^[ -~]*$"), _in_words("it may hold only plain ASCII, on one line")]
EdgeName = Annotated[
    str,
    Field(pattern=r"^\w[\w .@:+()'-]*$", max_length=64),
    _in_words("a name starts with a letter or a digit, and has at most 64 of those, spaces and .@:+()'-_"),
]
Factor = Annotated[float, Field(ge=0.001, le=1e6, allow_inf_nan=False)]
Version = Annotated[
    str, Field(pattern=r"^[0-9a-f]{8,32}$"), _in_words("give the first 8 to 32 digits of a fingerprint")
]
Objective = Literal["latency", "throughput", "energy"]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Link(Options):
    bandwidth_mbps: Rate
    rtt_ms: NonNegative
    downlink_mbps: Rate | None = None

    def upload_ms(self, size_bytes: float) -> float:
        return size_bytes * 8e-3 / self.bandwidth_mbps

    def download_ms(self, size_bytes: float) -> float:
        return size_bytes * 8e-3 / (self.downlink_mbps or self.bandwidth_mbps)


LINKS = {
    "3g": Link(bandwidth_mbps=1.1, rtt_ms=100),
    "4g": Link(bandwidth_mbps=5.85, rtt_ms=50),
    "wifi": Link(bandwidth_mbps=18.88, rtt_ms=10),
    "lan": Link(bandwidth_mbps=1000, rtt_ms=1),
}


class Goal(Options):
    """What the planner aims for, and within which limits."""

    objective: Objective = Field(default="latency", description="latency, throughput or energy.")
    min_agreement: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None,
        description="Allow int8 and lossy codecs, if calibrated to agree this often, such as 0.99.",
    )
    keep_input: bool = Field(
        default=False, description="Never send the input, and choose only cuts that hide it."
    )
    may_send: list[str] | None = Field(
        default=None, description="Inputs that keep_input lets go, such as attention_mask."
    )
    earliest_cut: str | None = Field(default=None, description="Run at least this much on the device.")
    max_memory_mb: Positive | None = Field(
        default=None, description="The device's memory for weights and tensors."
    )
    power_w: Annotated[Positive, Field(le=1e6)] | None = Field(
        default=None, description="The device's power while it computes, for the energy estimate."
    )

    @field_validator("may_send", mode="before")
    @classmethod
    def _names(cls, given: Any) -> Any:
        """Splits the names, which a flag or a query may give with commas between them."""
        parts = [given] if isinstance(given, str) else given
        if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
            return given
        return [name for part in parts for name in part.replace(",", " ").split()] or None

    @model_validator(mode="after")
    def _energy_needs_power(self) -> Goal:
        if self.objective == "energy" and self.power_w is None:
            raise ValueError("the energy objective needs power_w, the device's power while it computes")
        return self


class WhatIf(Options):
    """Asking about other machines."""

    slowdown: Factor = Field(default=1, description="A device this many times slower than the one measured.")
    server_speedup: Factor = Field(
        default=1, description="A server this many times faster than the one measured."
    )


class Placement(Options):
    """What to run on the device."""

    cut: str | dict[str, int] = Field(default="auto", description="A layer, a block, input, output or auto.")
    codec: str = Field(
        default="auto", description="raw, zstd, pixels, source, float16, q8 to q2, jpegNN, fitted or auto."
    )
    engine: str = Field(
        default="auto", description="onnx, openvino, walker, or auto: onnx on a CPU where the bundle allows."
    )
    device: str = Field(
        default="auto", description="cpu, cuda, cuda:N, mps, a provider such as webgpu, or auto: the fastest."
    )

    @property
    def runs_own_model(self) -> bool:
        """Whether a model that the caller passes is run, and not the fetched layers."""
        return self.engine in ("auto", "hooks")

    @field_validator("cut", mode="before")
    @classmethod
    def _typed_layer_map(cls, cut: Any) -> Any:
        """Parses a 0/1/2 layer map that a flag or a query has spelt as JSON."""
        if not (isinstance(cut, str) and cut.startswith("{") and ":" in cut):
            return cut
        try:
            return from_json(cut)
        except ValueError as error:
            raise ValueError(f"it looks like a layer map but is not JSON ({error})") from None

    @field_validator("codec")
    @classmethod
    def _known_codec(cls, codec: str) -> str:
        codec_named(codec)
        return codec

    @model_validator(mode="after")
    def _source_is_the_input(self) -> Placement:
        if self.codec == "source" and self.cut not in ("auto", "input", "output"):
            raise ValueError("the codec source sends the photo or video itself, so it needs the cut input")
        return self


class Connection(Options):
    """How to reach the server."""

    edge: EdgeName | None = Field(
        default=None, description="This device's name, under which its profile is kept."
    )
    token: Token | None = Field(
        default=None, repr=False, description="The bearer token. Prefer the environment variable."
    )
    ca_file: Path | None = Field(default=None, description="A private CA's certificate, for an https server.")
    deadline_ms: Annotated[Positive, Field(le=1e9)] | None = Field(
        default=None,
        description="How long a call may wait for the server. By default it follows the prediction.",
    )
    fallback: bool = Field(default=True, description="Finish on the device when the server gives no answer.")
    version: Version | None = Field(
        default=None,
        description="Use only this version of the model: its fingerprint, or the first 8 digits or more.",
    )


class Serving(Options):
    """How a server runs, and what it refuses."""

    device: str = Field(default="auto", description="auto, cpu, cuda, cuda:N, or a provider such as webgpu.")
    engine: str = Field(
        default="auto", description="onnx, openvino, walker, or auto: onnx on a CPU where the bundle allows."
    )
    token: Token | None = Field(
        default=None, repr=False, description="The bearer token. Prefer the environment variable."
    )
    trust_code: bool = Field(default=False, description="Run the model code that a replay bundle holds.")
    precision: Precision = Field(
        default="float32", description="float32; or on CUDA tf32, float16 or bfloat16, which change answers."
    )
    max_batch: int = Field(
        default=16, ge=1, le=1024, description="Requests run together; 1 turns batching off."
    )
    max_queue: int = Field(default=64, ge=1, description="Requests waiting, beyond which the answer is 429.")
    max_queue_mb: Positive = Field(
        default=512, description="Bytes of waiting requests, beyond which the answer is 429."
    )
    max_body_mb: Positive = Field(default=128, description="A request's size, as sent and once decoded.")
    engine_cache_mb: Positive = Field(
        default=2048, description="Memory for the engines of recently used cuts."
    )
    keep_old_s: NonNegative = Field(
        default=600, description="After a reload, how long an old version may go unused before it is let go."
    )


Group = TypeVar("Group", bound=BaseModel)


def build(group: type[Group], **values: Any) -> Group:
    """Builds one group of options from those of `values` that belong to it. None stands for the default."""
    given = {name: values[name] for name in group.model_fields if values.get(name) is not None}
    try:
        return group(**given)
    except ValidationError as error:
        raise BadOption(f"Bad option. {one_line(error)}.") from None


class ClientOptions(NamedTuple):
    placement: Placement
    goal: Goal
    connection: Connection

    @classmethod
    def of(cls, **values: Any) -> ClientOptions:
        return cls(build(Placement, **values), build(Goal, **values), build(Connection, **values))


def resolve_link(
    name: str | None,
    bandwidth_mbps: float | None = None,
    rtt_ms: float | None = None,
    downlink_mbps: float | None = None,
) -> Link:
    """Returns the named link, with any of its numbers replaced by those given. With no name, it uses the numbers alone."""
    numbers = {"bandwidth_mbps": bandwidth_mbps, "rtt_ms": rtt_ms, "downlink_mbps": downlink_mbps}
    if name is not None:
        if name.lower() not in LINKS:
            raise BadOption(f"Unknown link {name[:40]!r}. Known: {', '.join(LINKS)}.")
        numbers = LINKS[name.lower()].model_dump() | {k: v for k, v in numbers.items() if v is not None}
    for key in ("bandwidth_mbps", "downlink_mbps"):
        rate = numbers[key]
        if rate is not None and not 0 < rate < float("inf"):
            raise BadOption(f"{key} must be a finite rate above zero, not {rate}.")
    if numbers["bandwidth_mbps"] is None or numbers["rtt_ms"] is None:
        raise BadOption(f"Name a link ({', '.join(LINKS)}), or give both bandwidth_mbps and rtt_ms.")
    return build(Link, **numbers)


def names_in(given: str | Iterable[str] | None) -> list[str]:
    """Returns the names in an option that may be repeated, or have commas between its names."""
    entries = [given] if isinstance(given, str) else given or ()
    return [name.strip() for entry in entries for name in entry.split(",") if name.strip()]


def as_list(given: Any) -> list[Any]:
    """Returns the values of an option that takes one value or several. A text is one value."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
