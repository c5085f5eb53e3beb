"""The JSON that the two ends exchange and store. Unknown fields are ignored, so that fields can be added."""

from __future__ import annotations

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, computed_field, model_validator

from shared.calibration import FLOAT32, Calibration
from shared.options import EdgeName, Link, NonNegative, Objective

MAX_LAYERS = 50_000
ACTIVE_S = 60.0  # a device with no call for this long is idle
MAX_SOURCES = 64  # in one call of watch, and in a report
MAX_NAME_CHARACTERS = 200  # of a source or a cut in a report
_BY_CHANCE = 0.005  # audits that are less likely than this at a device's level show that it is below it
_BUSY_SHARE = 0.25
_MAX_PLAN_CHARACTERS = 2000


class Engine(NamedTuple):
    """A backend and a precision, which together compute a slice. Cost tables name no backend."""

    backend: str = ""
    precision: str = FLOAT32

    def __str__(self) -> str:
        return self.backend if self.precision == FLOAT32 else f"{self.backend}-{self.precision}"


class LayerCost(BaseModel):
    name: str = Field(max_length=1000)
    time_ms: NonNegative = Field(description="The layer's share of the whole model's median time.")
    median_ms: NonNegative = 0
    spread_ms: NonNegative = Field(
        default=0, description="The interquartile range of the layer's own timings."
    )
    output_bytes: int = Field(default=0, ge=0)
    weight_bytes: int = Field(default=0, ge=0)
    load_ms: NonNegative = Field(default=0, description="0 if its engine loads as a whole.")


class CodecSpeed(BaseModel):
    """A codec's time for each megabyte of the tensor before encoding."""

    encode_ms_per_mb: NonNegative = 0
    decode_ms_per_mb: NonNegative = 0


class Profile(BaseModel):
    """One machine's costs for one model. A layer that is left out cannot run there."""

    format_version: Literal[1] = 1
    edge: EdgeName
    fingerprint: str = Field(max_length=64)
    engine: str = Field(pattern=r"^[a-z]{1,16}$", description="A backend, or hooks or replay.")
    device: Literal["cpu", "cuda", "mps", "xpu", "gpu"]
    threads: int = Field(default=1, ge=1, le=65536)
    layers: list[LayerCost] = Field(max_length=MAX_LAYERS)
    codecs: dict[str, CodecSpeed] = Field(default_factory=dict, max_length=64)
    call_ms: NonNegative = Field(
        default=0, description="What each request costs besides its codecs and layers."
    )
    making_ms: NonNegative = Field(default=0, description="The longest that making an engine took.")
    precision: str = Field(
        default="float32", max_length=16, description="The one that `layers` were timed at."
    )
    precisions: dict[str, dict[str, NonNegative]] = Field(
        default_factory=dict, max_length=8, description="Each layer's time_ms at the others that it can run."
    )
    backends: dict[str, str] = Field(
        default_factory=dict, max_length=8, description="What runs each of those."
    )
    busy_share: float = Field(
        default=0, ge=0, le=1, description="How much of its cores other programs took during the measurement."
    )

    @property
    def warning(self) -> str | None:
        """A warning if the machine was busy while it was measured, or else None."""
        if self.busy_share < _BUSY_SHARE:
            return None
        return (
            f"The profile of {self.edge!r} was taken while other programs used {self.busy_share:.0%} of its cores, "
            "so its times may be far too long. Once that machine is quiet, restart cutline serve if it is the server's, "
            "or else run cutline profile there."
        )

    @property
    def times(self) -> dict[Engine, dict[str, float]]:
        """Each layer's milliseconds, by engine. The machine's own comes first."""
        by_precision = {
            self.precision: {layer.name: layer.time_ms for layer in self.layers},
            **self.precisions,
        }
        return {
            Engine(self.backends.get(precision, self.engine), precision): layer_ms
            for precision, layer_ms in by_precision.items()
        }

    @property
    def total_ms(self) -> float:
        return sum(layer.time_ms for layer in self.layers)


class Stages(BaseModel):
    """Milliseconds per stage of one call. `server` includes decoding."""

    device: float = 0
    encode: float = 0
    upload: float = 0
    round_trip: float = 0
    queue: float = 0
    server: float = 0
    download: float = 0
    total: float = 0


class PassSummary(BaseModel):
    """One pass through the model: where it is cut, how that is sent, and each end's precision."""

    cut: str
    codec: str
    device_precision: str
    server_precision: str

    @property
    def label(self) -> str:
        """The pass's codec, and the precision of each end that is not float32."""
        ends = {"device": self.device_precision, "server": self.server_precision}
        others = [f"{precision} {end}" for end, precision in ends.items() if precision != "float32"]
        return ", ".join([self.codec] * (self.cut != "output" or not others) + others)


class RedoPass(PassSummary):
    margin: float = Field(
        description="A row is redone when the draft's best two scores are closer than this."
    )
    on_server: bool = Field(description="The server has the exact tensors, so it needs no second request.")


class Choice(PassSummary):
    """A plan and its predicted means, redos included. `cut` and `codec` are those of its first pass."""

    redo: RedoPass | None
    redo_share: float = Field(description="The share of calls that are expected to be redone.")
    predicted_ms: Stages
    bytes_sent: int
    memory_mb: float = Field(description="The head's weights and peak tensors.")
    frames_per_s: float = Field(description="A stream's rate, which its slowest stage sets.")
    estimated_energy_j: float | None = None
    agreement: float | None = Field(description="1 when exact; null when not calibrated.")
    sure_agreement: float = Field(description="The lower bound that is compared with min_agreement.")
    breaks: str | None = Field(default=None, description="The limit that rules this choice out, if any.")


class Crossing(BaseModel):
    """A tensor that the device sends."""

    layer: str
    output: int = Field(description="Which of the layer's outputs it is.")
    size_bytes: int = Field(description="For the example, before encoding.")
    users: list[str] = Field(description="The layers on the server that read it.")


class PlanReport(Choice):
    """The planner's best plan, with its reason and its rivals."""

    model: str
    edge: str
    objective: Objective
    link: Link
    slowdown: float
    server_speedup: float = 1
    reason: str
    layer_states: dict[str, int] = Field(description="0 on the device, 1 there and shipped, 2 on the server.")
    crossing: list[Crossing] = Field(description="What the first pass sends.")
    runners_up: list[Choice]


class ModelVersions(BaseModel):
    fingerprint: str
    manifest_sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    calibration_id: str | None = Field(default=None, description="It changes when the calibration does.")
    old_versions: list[str] = Field(default=[], description="Earlier fingerprints that are still answered.")


class ModelSummary(ModelVersions):
    name: str
    engine: str
    device: str
    layers: int
    edges: list[str] = Field(description="The devices that have a profile here, newest first.")


class ModelInfo(ModelSummary):
    cuts: list[str]
    inputs: list[str]
    files: list[str]
    profile: Profile = Field(description="The server's own costs.")
    calibration: Calibration | None
    queue_ms: float
    token_name: str | None = Field(
        default=None, description="The device whose token asked, if it was a device's."
    )
    precision: str = "float32"
    precision_agreement: float = Field(
        1.0, description="1 - relative L2 error against float32, on the example."
    )


Share = Annotated[float, Field(ge=0, le=1)]
Status = Literal["active", "idle", "stopped", "silent", "revoked"]


class Audited(BaseModel):
    """How a device's last few hundred drafts agreed with the exact passes that they were compared with."""

    audits: int = Field(ge=0, le=10**6)
    agreement: Share | None = Field(description="Null before the first audit.")
    low: Share = Field(description="The 95% interval's lower end.")
    high: Share
    drafting: bool = Field(description="False while the device answers exactly.")
    level: Share = Field(default=0, description="The device's min_agreement.")
    why_no_drafts: Literal["uncalibrated", "unlike_inputs"] | None = None

    @property
    def is_below(self) -> bool:
        """Whether so many audits disagreed that chance does not explain it, by Chernoff's bound."""
        if self.agreement is None or self.agreement >= self.level:
            return False
        pairs = (self.agreement, self.level), (1 - self.agreement, max(1 - self.level, 1e-9))
        divergence = sum(found * math.log(found / wanted) for found, wanted in pairs if found)
        return math.exp(-self.audits * divergence) < _BY_CHANCE

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        """The figures in words. It takes 100 audits to see one miss at a level of 99%."""
        level = f"the level of {100 * self.level:g}%"
        if self.agreement is None or (round(self.audits * (1 - self.level), 6) < 1 and not self.is_below):
            return f"Too few audits ({self.audits:,}) to tell whether it keeps {level}"
        figures = (
            f"{self.agreement:.1%} in {self.audits:,} audits (95% interval {self.low:.1%} to {self.high:.1%})"
        )
        return f"{figures}, {'below' if self.is_below else 'for'} {level}"


class _DeviceState(BaseModel):
    name: EdgeName
    plan: PassSummary | None = Field(default=None, description="The first pass of the plan that it follows.")
    link: Link | None = Field(default=None, description="Null for a device that has not measured it.")
    audited: Audited | None = Field(
        default=None, description="Null until it makes a draft or finds that it cannot."
    )
    sources_down: list[Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]] = Field(
        default=[], max_length=MAX_SOURCES, description="The cameras that it is trying to open again."
    )


class DeviceReport(_DeviceState):
    """What a device tells its server now and then. The counts are those since its last report."""

    model: str = Field(max_length=255)
    version: str = Field(max_length=64)
    next_report_s: Annotated[float, Field(gt=0, le=86_400)] | None = Field(
        default=ACTIVE_S, description="When the next report is due. Null if none is."
    )
    is_last: bool = Field(default=False, description="The client is closing.")
    calls: int = Field(default=0, ge=0, le=10**12)
    fallbacks: int = Field(default=0, ge=0)
    redos: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _check(self) -> DeviceReport:
        if max(self.fallbacks, self.redos) > self.calls:
            raise ValueError("fallbacks and redos cannot outnumber the calls")
        if self.plan and len(self.plan.model_dump_json()) > _MAX_PLAN_CHARACTERS:
            raise ValueError(f"the plan is over {_MAX_PLAN_CHARACTERS} characters")
        return self


class DeviceStatus(_DeviceState):
    """One row of /devices. A device that has never reported has little but its name and status."""

    status: Status
    problems: list[str] = Field(
        default=[], description="What is wrong with a device that is running, in words."
    )
    model: str | None = Field(default=None, description="Null for a device that has only a token.")
    version: str | None = None
    current: bool | None = Field(default=None, description="Whether it runs the model's current version.")
    seen_s_ago: float | None = None
    calls: int = 0
    fallback_share: float = Field(
        default=0, description="Of about its last thousand calls, as is redo_share."
    )
    redo_share: float = 0


class DeviceMemory(BaseModel):
    """A server's memory. On a CPU, `allocated` and `reserved` are the process's resident memory, and `peak` is sampled."""

    device: str
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    total_bytes: int
    engines: int
    engine_bytes: int
    engine_budget_bytes: int


class Health(BaseModel):
    status: str


class ProbeReply(BaseModel):
    size_bytes: int
    receive_ms: float = Field(description="From the request's head to the last byte of its body.")
    queue_ms: float = Field(description="How long a request would wait now.")


class ErrorReply(BaseModel):
    code: str
    message: str
    request_id: str = ""
