"""A captured model, whose layers a backend runs."""

from __future__ import annotations

import logging
import math
import threading
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch

from cloud_server.models.folders import KeptBundle
from cloud_server.models.served import Served
from dag.bundle.calls import Arguments, check_shapes, has_shape
from dag.bundle.manifest import ValueInfo
from dag.bundle.reader import Bundle
from dag.engines.backend import Backend, Part
from dag.engines.choice import server_backend
from dag.engines.pickles import bundle_layer
from dag.engines.trust import drafters
from dag.engines.walker.walk import UNKNOWN_PRECISION
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT
from dag.graph.sizes import Shapes, evaluate
from dag.graph.structure import Structure
from dag.layers import knows_precision
from dag.profiling.layers import assemble_profile, layer_costs
from dag.profiling.load import watching_load
from dag.pytorch.tensors import DTYPES, to_tensors
from dag.tasks.agreement import l2_agreement
from shared import codecs, wire
from shared.calibration import FLOAT32, Calibration
from shared.errors import BadInput, LayerFailed, TooLarge
from shared.messages import Profile
from shared.options import Serving

log = logging.getLogger("cutline")

_GROWTH = 32  # how many times the body limit one tensor inside the model may take
_TENSORS_HELD = 4  # of the size of an engine's largest
_ENGINE_BYTES = 4_000_000  # a session's graph and kernels, whatever its weights

FrozenShapes = tuple[tuple[int, ...], ...]


class CapturedModel(Served):
    def __init__(self, bundle: KeptBundle, settings: Serving, device: torch.device) -> None:
        super().__init__(bundle, settings, device)
        # Every layer is read, so that a hostile one is refused now, whichever engine runs.
        known = [
            knows_precision(bundle_layer(bundle, file)) for file in bundle.layer_files(bundle.graph.args)
        ]
        self._backend = server_backend(bundle, settings.engine, settings.device, device)
        self.place = self._backend.device
        self._drafters: dict[str, Backend] = {}  # by precision
        self.engine_name, self.precision = self._backend.name, settings.precision
        if self.precision != FLOAT32 and not all(known):
            log.warning("%s: %s", bundle.name, UNKNOWN_PRECISION)
            self.precision = FLOAT32
        self._example_shapes = [list(leaf.shape) for leaf in bundle.example_inputs()]
        self._check_sizes = lru_cache(1024)(partial(_check_sizes, bundle, settings.max_body_mb))

    def measure(self, whole: Part) -> None:
        bundle, first = self.bundle, self.bundle.cut(INPUT)
        tails = {self.precision: whole}
        if self.precision != FLOAT32:
            tails[FLOAT32] = self.make_tail(first, FLOAT32)
            example = to_tensors(bundle.example_inputs())
            sent = [example[index] for _, index in first.crossing]
            self.precision_agreement = l2_agreement(
                *(tails[one](sent, self._example_shapes) for one in (FLOAT32, self.precision))
            )

        def profile() -> Profile:
            is_whole, everything = first.crossing == bundle.inputs, bundle.cut(OUTPUT)
            costs = {
                precision: layer_costs(self._backend, everything, tail if is_whole else None, precision)
                for precision, tail in tails.items()
            }
            made = assemble_profile(bundle, "server", self.engine_name, self.place, costs, self.precision)
            return made.model_copy(update={"making_ms": self._backend.making_ms})

        self.profile = watching_load(profile)

    def warm_up(self, tail: Part, cut: Cut) -> None:
        """Runs a tail on made-up values. They are not zeros, since a CUDA graph is captured on zeros and then checked."""
        inputs = []
        for info in map(self.bundle.info, cut.crossing):
            shape: list[Any] = [evaluate(size, self._example_shapes) for size in info.shape]
            if not info.dtype or None in shape:
                return
            inputs.append(torch.linspace(1, 1.9, math.prod(shape)).reshape(shape).to(DTYPES[info.dtype]))
        with suppress(LayerFailed):
            tail(inputs, self._example_shapes)

    def check_precisions(self, calibration: Calibration | None, quiet: threading.Lock) -> None:
        backend, times = self._backend.with_calibration(calibration), {}
        chosen: dict[str, Backend] = {}
        for drafter, precision, cut, whole in drafters(backend, self.bundle.cut(OUTPUT)):
            if cut.local:
                chosen[precision] = drafter
                with quiet:
                    times[precision] = {
                        one.name: one.time_ms for one in layer_costs(drafter, cut, whole, precision)
                    }
        exact = {one: layer_ms for one, layer_ms in self.profile.precisions.items() if one == FLOAT32}
        self._drafters, self.checked = chosen, dict.fromkeys(times, calibration.digest if calibration else "")
        backends = {precision: drafter.name for precision, drafter in chosen.items()}
        self.profile = self.profile.model_copy(update={"precisions": exact | times, "backends": backends})

    def tail_key(self, cut: Cut) -> str:
        return cut.key

    def tail_bytes(self, cut: Cut) -> int:
        """Estimates a tail's memory as its weights and room for its largest tensors."""
        bundle = self.bundle
        nodes = [bundle.manifest.nodes[node] for node in bundle.graph.between(cut.crossing, cut.returned)]
        largest = max((info.size_bytes for node in nodes for info in node.outputs), default=0)
        return sum(node.weight_bytes for node in nodes) + _TENSORS_HELD * largest + _ENGINE_BYTES

    def grown_bytes(self, cut: Cut, shapes: Shapes) -> int:
        """Estimates what a run at these shapes leaves behind, since a compiled part keeps the memory of its largest run."""
        if not self._backend.compiles or shapes == self._example_shapes:
            return 0
        return _TENSORS_HELD * self._check_sizes(cut.key, tuple(map(tuple, shapes)))

    def make_tail(self, cut: Cut, precision: str) -> Part:
        return self._drafters.get(precision, self._backend).serving_part(
            cut.crossing, cut.returned, precision
        )

    def engine_of(self, tail: Part, shapes: Shapes) -> str:
        return str(tail.engine_for(shapes or self._example_shapes))

    def run(
        self, tail: Part, cut: Cut, request: wire.Request, inputs: list[Any]
    ) -> tuple[list[Any], Structure]:
        return tail(inputs, request.shapes), None

    def whole_request(self, arguments: Arguments) -> tuple[list[Any], wire.Request]:
        inputs = self.bundle.kind.leaves_of(arguments)
        sent = [inputs[index] for _, index in self.bundle.cut(INPUT).crossing]
        return inputs, self._request_for(sent, shapes=[list(leaf.shape) for leaf in inputs])

    def whole_result(self, inputs: list[Any], reply: wire.Reply) -> tuple[list[Any], Structure]:
        bundle = self.bundle
        values = dict(zip(bundle.inputs, inputs, strict=True))
        values.update(zip(bundle.cut(INPUT).returned, codecs.decode(reply.tensors), strict=True))
        return [values[value] for value in bundle.graph.outputs], bundle.manifest.signature.result

    def output_infos(self) -> list[ValueInfo]:
        return list(map(self.bundle.info, self.bundle.graph.outputs))

    def batchable(self, cut: Cut) -> bool:
        return self.bundle.by_row([*cut.crossing, *cut.returned])

    def batched_shapes(self, cut: Cut, shapes: Shapes, count: int) -> list[list[int]] | None:
        together = [[shape[0] * count, *shape[1:]] for shape in shapes]
        try:
            self._check_sizes(cut.key, tuple(map(tuple, together)))
        except (BadInput, TooLarge):
            return None
        return together

    def _check_tensors(self, cut: Cut, request: wire.Request) -> None:
        bundle = self.bundle
        self._check_sizes(cut.key, tuple(map(tuple, request.shapes)))
        if len(request.tensors) != len(cut.crossing):
            raise BadInput(
                f"The cut {cut.name!r} sends {len(cut.crossing)} tensors, not {len(request.tensors)}."
            )
        if request.check:
            place = request.check[0]
            scores = bundle.info(cut.returned[place]) if place < len(cut.returned) else None
            if not scores or len(scores.shape) != 2 or (evaluate(scores.shape[1], request.shapes) or 0) < 2:
                raise BadInput(f"The check names the reply's tensor {place}, which holds no class scores.")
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
            if "sparse" in record and (self._backend.compiles or self.device.type == "cuda"):
                raise BadInput(f"The tensor from {value[0]!r} is sparse; it must be dense.")


def _check_sizes(bundle: Bundle, max_body_mb: float, cut_key: str, shapes: FrozenShapes) -> int:
    """Returns the bytes of the tail's largest tensor, and refuses shapes that would exhaust the memory."""
    check_shapes(bundle.manifest, shapes)
    cut, largest = bundle.cut(cut_key), 0
    for node in bundle.graph.between(cut.crossing, cut.returned):
        for info in bundle.manifest.nodes[node].outputs:
            try:
                count = math.prod(evaluate(size, shapes) or 0 for size in info.shape)
            except (ArithmeticError, ValueError) as error:
                raise BadInput(f"The layer {node!r} cannot take inputs of the shapes {shapes}.") from error
            largest = max(largest, count * DTYPES[info.dtype].itemsize if info.dtype else 0)
            if largest > _GROWTH * max_body_mb * 1e6:
                raise TooLarge(
                    f"For these shapes the layer {node!r} would make {count:,} values. Send a smaller batch."
                )
    return largest
