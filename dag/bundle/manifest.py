"""The schema of `manifest.json`, which holds everything about a bundle except its edges and its weights."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field

from dag.graph.nodes import INPUT
from shared.media.preprocess import Preprocess

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
DAG = "dag"
EXAMPLE = "example.msgpack"
ONNX = "graph.onnx"
MODEL = "model.pkl"
CALIBRATION = "calibration.json"
FITS = "fits"  # the folder of the files that a calibration names, each under its SHA-256
_MOST_LEAKED = 0.25  # up to this share, a rebuilt photo is only patches of colour

ModuleCall = tuple[str, int]  # a module's path, and which of its calls in one forward pass
When = Literal["in", "out"]
Site = tuple[str, int, When, int]  # a call, and which tensor of its arguments or result
Task = Literal["classification", "multi-label", "detection", "segmentation", "embedding", "regression"]


class ValueInfo(BaseModel):
    """What is known of one output of one node."""

    dtype: str | None = None  # None for a Python number
    shape: list[Any] = []  # size expressions; None where a size depends on the data
    size_bytes: int = 0  # this and `packed_bytes` are for the example
    packed_bytes: dict[str, int] = {}  # by lossless codec; `pixels` only for an image
    site: Site | None = None  # where a hook sees it
    exposes_input: bool = False  # it is an input, or a mere reshaping of one
    # By input, the share of it that a linear decoder gets back. None until dag/privacy has measured it.
    leaks: dict[str, float] | None = None
    rowwise: bool = False  # row i of axis 0 depends on row i of the inputs alone

    @property
    def leaked(self) -> list[str]:
        """The names of the inputs that can be rebuilt from this value."""
        return [name for name, share in (self.leaks or {}).items() if share > _MOST_LEAKED]


class NodeInfo(BaseModel):
    args: list[tuple[int, int]] = []  # which predecessor, in the order of the dag's lines, and which output
    outputs: list[ValueInfo] = []
    file: str | None = None
    weight_bytes: int = 0


class Neutral(BaseModel):
    """A tensor that gives the same answer as leaving its argument out, such as a mask of ones."""

    value: int | None  # None if the model ignores the argument
    axes: list[int]  # those of the first input that give its shape


class Signature(BaseModel):
    """How the model is called, and how its result is nested."""

    names: list[str]  # of the input tensors
    positional: list[str]  # the forward method's parameters, so that either way of passing one works
    arguments: Any  # the structure of the call, by parameter
    by_position: int  # how many of the example's arguments were positional
    guards: list[Any] = []
    result: Any = None  # the structure of the result
    autocast: str | None = None
    outputs: list[str] | None = None  # the only fields of the result that are kept
    defaults: dict[str, list[Any]] = {}  # for each keyword, the constants that are as good as leaving it out
    neutrals: dict[str, Neutral] = {}

    def identity(self) -> dict[str, Any]:
        """Returns the fields that go into the fingerprint. Later additions are left out, so that it never changes."""
        return self.model_dump(exclude={"outputs", "defaults", "neutrals"})


class Outline(BaseModel):
    """The attributes that code around a model may read from it. A module that stands in for the model has them too."""

    class_name: str = "Model"
    main_input: str = "input"
    dtype: str = "float32"
    config: dict[str, Any] | None = None  # a Hugging Face model's
    attributes: dict[str, dict[str, Any]] = {}  # plain ones, of the model ("") and of its children


class Grid(BaseModel):
    """YOLO's output: for each cell a box's centre and sides, and then its scores."""

    objectness: bool  # v5 has one more score, for there being an object at all
    cells_last: bool  # v8 has a column for each cell, and v5 a row
    end_to_end: bool = False  # each row is a final box instead: its corners, its score and its class
    relative: bool = False  # such a box is a centre and sides in shares of the input, as RT-DETR's is


class Meaning(BaseModel):
    """What the model's answer means. It is decided once, in dag/bundle/tasks.py, and is no part of the fingerprint."""

    task: Task | None = None  # None where Cutline can only hand the tensors on
    output: str | None = None  # the tensor that holds the answer, as `leaf_names` calls it
    scoring: Literal["softmax", "sigmoid", "none"] = "none"
    scored: bool = False  # the model applies `scoring` itself
    classes: int | None = None
    labels: list[str] | None = None  # by index. One logit may have two, for no and for yes
    assumed: bool = False  # neither the user, the publisher nor the model said what the task is
    grid: Grid | None = None
    pooling: list[Literal["cls", "mean", "max", "lasttoken"]] = []  # of the tokens, joined in this order
    normalised: bool = False  # an embedding is then scaled to a length of 1
    dimensions: int | None = None  # and then only this many of its values are kept
    max_tokens: int | None = None  # the publisher embeds no more of a text

    def label(self, index: int) -> str:
        """Returns the name of a class, or its index as text if it has none."""
        return self.labels[index] if self.labels and 0 <= index < len(self.labels) else str(index)

    def __str__(self) -> str:
        whose = "the model's own" if self.scored else "a"
        return f"{self.task or 'unknown'}" + f" with {whose} {self.scoring}" * (self.scoring != "none")


class ReplayCut(BaseModel):
    call: ModuleCall  # the last module call that runs on the device
    blank: list[ModuleCall]  # the calls whose values the server does not need; ("", 0) is the input


class Replay(BaseModel):
    """How to split a model that could not be captured."""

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
    format_version: Literal[2] = 2
    fingerprint: str = ""
    weights_digest: str
    other_state: dict[str, tuple[float, float]] = {}  # sketches of the tensors that the digest leaves out
    hooks: dict[str, list[str]] | None = None  # digests of those that `prepare` saw; None if not recorded
    signature: Signature
    nodes: dict[str, NodeInfo]
    aliases: dict[str, str] = {}
    files: dict[str, FileInfo] = {}
    no_onnx: str | None = None  # why the bundle has no ONNX graph
    onnx_guards: list[Any] = []  # for sizes that break one of these, the walker runs
    replay: Replay | None = None
    preprocess: Preprocess | None = None
    meaning: Meaning = Meaning()
    notes: list[str] = []
    outline: Outline = Outline()

    @property
    def inputs(self) -> list[ValueInfo]:
        return self.nodes[INPUT].outputs

    @property
    def is_measured(self) -> bool:
        """Whether every value has its `leaks`. Cutline 0.2 and earlier did not measure them."""
        return all(info.leaks is not None for node in self.nodes.values() for info in node.outputs)

    @property
    def labels(self) -> list[str] | None:
        return self.meaning.labels
