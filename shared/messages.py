"""The JSON that the two ends exchange and store. Unknown fields are ignored, so that fields can be added."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, Field

from shared.options import EdgeName, Link, NonNegative, Objective

MAX_LAYERS = 50_000


class LayerCost(BaseModel):
    name: str = Field(max_length=1000)
    time_ms: NonNegative = Field(description="The layer's share of the whole model's median time.")
    median_ms: NonNegative = 0
    spread_ms: NonNegative = Field(
        default=0, description="The interquartile range of the layer's own timings."
    )
    output_bytes: int = Field(default=0, ge=0)
    weight_bytes: int = Field(default=0, ge=0)
    load_ms: NonNegative = 0


class CodecSpeed(BaseModel):
    """Time per megabyte of the tensor before encoding."""

    encode_ms_per_mb: NonNegative = 0
    decode_ms_per_mb: NonNegative = 0


class Profile(BaseModel):
    """One machine's costs for one model. A layer that is left out cannot run there."""

    format_version: Literal[1] = 1
    edge: EdgeName
    fingerprint: str = Field(max_length=64)
    engine: Literal["onnx", "walker", "hooks", "replay"]
    device: Literal["cpu", "cuda", "mps", "xpu"]
    threads: int = Field(default=1, ge=1, le=65536)
    layers: list[LayerCost] = Field(max_length=MAX_LAYERS)
    codecs: dict[str, CodecSpeed] = Field(default_factory=dict, max_length=64)

    @property
    def total_ms(self) -> float:
        return sum(layer.time_ms for layer in self.layers)


class Trial(BaseModel):
    """What one cut and codec did on the calibration samples."""

    cut: str
    codec: str
    sent_bytes: int
    reply_bytes: int
    observed: float = Field(description="Agreement as counted on the samples.")
    agreement: float = Field(description="Agreement as expected on new inputs.")
    low: float = Field(description="The interval's lower end, which is compared with min_agreement.")
    high: float


class Calibration(BaseModel):
    format_version: Literal[1] = 1
    fingerprint: str
    metric: Literal["top1", "pixels", "l2", "none"]
    samples: int
    trials: list[Trial]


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


class Choice(BaseModel):
    cut: str
    codec: str
    predicted_ms: Stages
    bytes_sent: int
    memory_mb: float = Field(description="The head's weights and peak tensors.")
    frames_per_s: float = Field(description="A stream's rate, which its slowest stage sets.")
    estimated_energy_j: float | None = None
    agreement: float | None = Field(default=1.0, description="1 when lossless; null when not calibrated.")
    breaks: str | None = Field(default=None, description="The limit that rules this choice out, if any.")


class PlanReport(Choice):
    model: str
    edge: str
    objective: Objective
    link: Link
    reason: str
    layer_states: dict[str, int] = Field(description="0 on the device, 1 there and shipped, 2 on the server.")
    runners_up: list[Choice]


class ModelSummary(BaseModel):
    name: str
    fingerprint: str
    engine: str
    device: str
    layers: int
    edges: list[str] = Field(description="The devices that have a profile here, newest first.")


class ModelInfo(ModelSummary):
    cuts: list[str]
    inputs: list[str]
    files: list[str]
    manifest_sha256: str
    profile: Profile = Field(description="The server's own costs.")
    calibration: Calibration | None
    queue_ms: float
    precision: str = "float32"
    precision_agreement: float = Field(
        1.0, description="1 - relative L2 error against float32, on the example."
    )


class DeviceMemory(BaseModel):
    """On a CPU, `allocated` and `reserved` are both the process's resident memory, and `peak` is sampled."""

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
