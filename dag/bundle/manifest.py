"""`manifest.json`: everything about a bundle except its edges and its weights."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field

from shared.preprocess import Preprocess

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
DAG = "dag"
EXAMPLE = "example.msgpack"
ONNX = "graph.onnx"
MODEL = "model.pkl"
CALIBRATION = "calibration.json"

ModuleCall = tuple[str, int]  # a module's path, and which of its calls in one forward pass
When = Literal["in", "out"]
Site = tuple[str, int, When, int]  # a call, and which tensor of its arguments or result


class ValueInfo(BaseModel):
    dtype: str | None = None  # None for a Python number
    shape: list[Any] = []  # size expressions; None where a size depends on the data
    size_bytes: int = 0  # this and `packed_bytes` are for the example
    packed_bytes: dict[str, int] = {}  # by lossless codec; `pixels` only for an image
    site: Site | None = None  # where a hook sees it
    exposes_input: bool = False
    rowwise: bool = False  # row i of axis 0 depends on row i of the inputs alone


class NodeInfo(BaseModel):
    args: list[tuple[int, int]] = []  # which predecessor, in the order of the dag's lines, and which output
    outputs: list[ValueInfo] = []
    file: str | None = None
    weight_bytes: int = 0


class Signature(BaseModel):
    names: list[str]  # of the input tensors
    positional: list[str]  # the forward method's parameters, so that either way of passing one works
    arguments: Any  # the structure of the call, by parameter
    by_position: int  # how many of the example's arguments were positional
    guards: list[Any] = []
    result: Any = None  # the structure of the result
    autocast: str | None = None


class ReplayCut(BaseModel):
    call: ModuleCall  # the last module call that runs on the device
    blank: list[ModuleCall]  # the calls whose values the server does not need; ("", 0) is the input


class Replay(BaseModel):
    reason: str  # why the model could not be captured
    units: list[str]  # the modules whose calls are traced
    cuts: dict[str, ReplayCut]
    types: list[str]  # the only classes that a request may ask the server to rebuild
    settings: dict[str, str] = {}  # attributes that a device's model must share


class Content(BaseModel):
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    size_bytes: int


class FileInfo(Content):
    pieces: list[Content] = []  # all of the file in order, where another file holds some of the same


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    fingerprint: str = ""
    weights_digest: str
    other_state: dict[
        str, tuple[float, float]
    ] = {}  # tensors that the digest leaves out; see dag/pytorch/state.py
    signature: Signature
    nodes: dict[str, NodeInfo]
    aliases: dict[str, str] = {}
    files: dict[str, FileInfo] = {}
    no_onnx: str | None = None  # why the bundle has no ONNX graph
    onnx_guards: list[Any] = []  # for sizes that break one of these, the walker runs
    replay: Replay | None = None
    preprocess: Preprocess | None = None
    labels: list[str] | None = None
    notes: list[str] = []
