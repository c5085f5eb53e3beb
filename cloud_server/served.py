"""One bundle as the server runs it: what a valid request looks like, and the tail for each cut."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from cloud_server.gpu import GpuTail, precision_agreement
from dag.bundle.calls import check_shapes, has_shape
from dag.bundle.manifest import CALIBRATION, MODEL
from dag.bundle.reader import Bundle
from dag.engines.hooks import Hooked
from dag.engines.pickles import load_layer
from dag.engines.select import Engine
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.graph.sizes import Shapes, evaluate
from dag.profiling.layers import profile_layers, profile_model
from dag.replay.trace import Replayer
from shared import wire
from shared.codecs.records import DTYPES, declared_bytes
from shared.errors import BadBundle, BadInput, BadOption, TooLarge, UnknownCut, WeightsMismatch, one_line
from shared.messages import Calibration, Profile
from shared.options import Serving, check_codec

log = logging.getLogger("cutline")

_GROWTH = 32  # how many times the body limit one tensor inside the model may take
_ENGINE_BYTES = 4_000_000  # a session's graph and kernels, whatever its weights

FrozenShapes = tuple[tuple[int, ...], ...]


class Served:
    profile: Profile

    def __init__(self, folder: Path, settings: Serving, device: torch.device) -> None:
        self.bundle = bundle = Bundle(folder)
        self.settings, self.device = settings, device
        self.manifest_sha256 = hashlib.sha256(bundle.manifest_bytes).hexdigest()
        self.precision = "float32" if bundle.manifest.replay else settings.precision
        self.precision_agreement = 1.0
        if bundle.manifest.replay and not settings.trust_code:
            raise BadOption(
                f"{bundle.name} is split by replay, which runs the model's own code on the server. "
                "If you trust the bundle, serve it with --trust-code."
            )
        for file in bundle.manifest.files:
            bundle.path(file)
        for file in bundle.layer_files(bundle.graph.args):
            load_layer(bundle.path(file))  # so that a hostile layer is refused now, whichever engine runs
        self._engine = Engine(bundle, "walker" if bundle.manifest.replay else settings.engine, device)
        self.engine_name = "replay" if bundle.manifest.replay else self._engine.name
        self._calibration = (self._calibration_stamp(), bundle.calibration())
        self._check_sizes = lru_cache(1024)(self._check_sizes_once)
        self.batchable = lru_cache(1024)(self._batchable)

    def measure(self, whole: Any) -> None:
        """Profile this machine with `whole`, the tail of the `input` cut, which warms it up as well."""
        if self.bundle.manifest.replay:
            try:
                self.profile = profile_model(Hooked(self.bundle, whole.model), "server", "replay")
            except RuntimeError as error:  # such as a forward that makes its tensors on the CPU
                raise BadOption(
                    f"The code of {self.bundle.name} fails on {self.device} ({one_line(error)}). "
                    "If it was written for the CPU, serve it with --device cpu."
                ) from error
            return
        takes_all = self.bundle.cut(INPUT).crossing == self.bundle.inputs
        self.profile = profile_layers(
            self._engine, "server", self.bundle.cut(OUTPUT), whole if takes_all else None
        )
        if self.precision != "float32":
            example = self.bundle.example()
            crossing = [example[index] for _, index in self.bundle.cut(INPUT).crossing]
            self.precision_agreement = precision_agreement(whole, crossing, [leaf.shape for leaf in example])

    def tail_key(self, cut: Cut) -> str:
        return INPUT if self.bundle.manifest.replay else cut.key

    def tail_bytes(self, cut: Cut) -> int:
        """Roughly what the engine for `cut` holds: its weights, and room for its largest tensors."""
        bundle = self.bundle
        if bundle.manifest.replay:
            return bundle.manifest.files[MODEL].size_bytes
        nodes = [bundle.manifest.nodes[node] for node in bundle.graph.between(cut.crossing, cut.returned)]
        largest = max((info.size_bytes for node in nodes for info in node.outputs), default=0)
        return sum(node.weight_bytes for node in nodes) + 4 * largest + _ENGINE_BYTES

    def make_tail(self, cut: Cut) -> Any:
        """The engine for everything after `cut`."""
        if self.bundle.manifest.replay:
            return Replayer.load(self.bundle, self.device)
        if self.device.type == "cuda":
            return GpuTail(self._engine.walker(cut.crossing, cut.returned), self.device, self.precision)
        return self._engine.part(cut.crossing, cut.returned)

    def _calibration_stamp(self) -> int:
        path = self.bundle.folder / CALIBRATION
        return path.stat().st_mtime_ns if path.exists() else 0

    def calibration(self) -> Calibration | None:
        """Read again when it changes, so that calibrating needs no restart."""
        stamp = self._calibration_stamp()
        if stamp != self._calibration[0]:
            try:
                self._calibration = (stamp, self.bundle.calibration())
            except BadBundle as error:
                log.warning("%s", error)
                self._calibration = (stamp, None)
        return self._calibration[1]

    def check(self, request: wire.Request) -> Cut:
        """The request's cut, once its records are known to be what that cut sends. Allocates nothing."""
        bundle = self.bundle
        if request.fingerprint != bundle.fingerprint:
            raise WeightsMismatch(
                f"The server's {bundle.name} has other weights or another graph than the client's. "
                "Connect again."
            )
        cut = bundle.cut(request.cut)
        if check_codec(request.codec) == "auto":
            raise BadOption("A request names the codec that it used, not 'auto'.")
        if cut.local:
            raise UnknownCut(f"The cut {request.cut[:200]!r} leaves nothing for the server to run.")
        if request.warm:
            return cut
        size_bytes = sum(map(declared_bytes, request.tensors))
        if size_bytes > self.settings.max_body_mb * 1e6:
            raise TooLarge(
                f"The tensors would take {size_bytes:,} bytes; the limit is {self.settings.max_body_mb:g} MB."
            )
        if bundle.manifest.replay:
            if request.trace is None:
                raise BadInput(f"{bundle.name} is replayed, so a request needs a trace.")
            return cut
        self._check_sizes(cut.key, tuple(map(tuple, request.shapes)))
        if len(request.tensors) != len(cut.crossing):
            raise BadInput(
                f"The cut {cut.name!r} sends {len(cut.crossing)} tensors, not {len(request.tensors)}."
            )
        for value, record in zip(cut.crossing, request.tensors, strict=True):
            info = bundle.info(value)
            dtype = None if "value" in record else record["dtype"]
            if (
                dtype != info.dtype
                or "scale" in record
                or (dtype and not has_shape(info, record["shape"], request.shapes))
            ):
                sent = f"{dtype} {record['shape']}" if dtype else "a number"
                shape = tuple(evaluate(size, request.shapes) for size in info.shape)
                raise BadInput(
                    f"The tensor from {value[0]!r} is {sent}; it must be {info.dtype} {list(shape)}."
                )
            if "sparse" in record and (self.engine_name == "onnx" or self.device.type == "cuda"):
                raise BadInput(f"The tensor from {value[0]!r} is sparse; it must be dense.")
        return cut

    def _check_sizes_once(self, cut_key: str, shapes: FrozenShapes) -> None:
        """Small tensors can ask for huge ones further on, and on a CPU that would kill the process."""
        bundle = self.bundle
        check_shapes(bundle.manifest, shapes)
        cut = bundle.cut(cut_key)
        for node in bundle.graph.between(cut.crossing, cut.returned):
            for info in bundle.manifest.nodes[node].outputs:
                try:
                    count = math.prod(evaluate(size, shapes) or 0 for size in info.shape)
                except (ArithmeticError, ValueError) as error:
                    raise BadInput(
                        f"The layer {node!r} cannot take inputs of the shapes {shapes}."
                    ) from error
                if (
                    info.dtype
                    and count * DTYPES[info.dtype].itemsize > _GROWTH * self.settings.max_body_mb * 1e6
                ):
                    raise TooLarge(
                        f"For these shapes the layer {node!r} would make {count:,} values. "
                        "Send a smaller batch."
                    )

    def _batchable(self, cut_key: str) -> bool:
        cut = self.bundle.cut(cut_key)
        return all(
            self.bundle.info(value).rowwise for value in (*self.bundle.inputs, *cut.crossing, *cut.returned)
        )

    def batched_shapes(self, cut: Cut, shapes: Shapes, count: int) -> FrozenShapes | None:
        """The input shapes of `count` such requests run together, or None if the bundle forbids them."""
        together = tuple((shape[0] * count, *shape[1:]) for shape in shapes)
        try:
            self._check_sizes(cut.key, together)
        except (BadInput, TooLarge):
            return None
        return together

    def blank_inputs(self, cut: Cut) -> tuple[list[Any], Sequence[Sequence[int]]]:
        """Zeros in the example's sizes, to warm a new engine up."""
        shapes = [leaf.shape for leaf in self.bundle.example()]
        infos = map(self.bundle.info, cut.crossing)
        return [
            torch.zeros([evaluate(size, shapes) or 0 for size in info.shape], dtype=DTYPES[info.dtype])
            if info.dtype
            else 0
            for info in infos
        ], shapes
