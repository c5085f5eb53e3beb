"""Runs the layers that were fetched from the server."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from dag.devices import as_captured
from dag.engines.backend import Backend, Part
from dag.engines.trust import drafters
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, OUTPUT, Value
from dag.graph.sizes import Shapes
from dag.planning.plan import Pass, Plan
from dag.profiling.layers import assemble_profile, layer_costs
from edge_client.runners.base import BundleRunner, Call, Head
from shared.calibration import FLOAT32
from shared.errors import MissingExtra
from shared.messages import Engine, LayerCost, Profile


class _Passing(NamedTuple):
    """A part with no layers, such as the head of the `input` cut. It needs no backend's library."""

    given: Sequence[Value]
    wanted: Sequence[Value]
    engine: Engine

    def engine_for(self, shapes: Shapes) -> Engine:
        return self.engine

    def __call__(self, inputs: Sequence[Any], shapes: Shapes) -> list[Any]:
        return [inputs[self.given.index(value)] for value in self.wanted]


class _Loaded(NamedTuple):
    cut: Cut
    precision: str
    head: Part
    tail: Part | None = None  # for finishing without the server, which only float32 does


class LayerRunner(BundleRunner):
    """Runs fetched layers on a backend. It runs the whole model as the head and the tail of any loaded cut."""

    def __init__(self, backend: Backend, frugal: bool = False) -> None:
        super().__init__(backend.bundle, backend.device)
        self.backend, self.engine, self.frugal = backend, backend.name, frugal
        self._loaded: list[_Loaded] = []  # replaced, never changed, so that calls need no lock
        self._used: dict[str, str] = {}  # by precision, the last inner cut that a call has run
        self._drafters: dict[str, Backend] = {}  # by precision
        self._loading = threading.RLock()
        self.obstacle: MissingExtra | None = None
        try:
            no_onnx = self.bundle.manifest.no_onnx
            backend.check_installed(
                f"{self.bundle.name} has no ONNX graph ({no_onnx})" if no_onnx else "it was asked for"
            )
        except MissingExtra as error:
            self.obstacle, self.can_finish = error.with_traceback(None), False

    @property
    def cuts(self) -> list[str]:
        return super().cuts if self.can_finish else [INPUT]

    def check(self, cut: Cut) -> None:
        if self.obstacle and cut.key != INPUT:
            raise MissingExtra(str(self.obstacle))

    @property
    def engines(self) -> Hashable:
        return tuple((one.cut.key, one.precision) for one in self._loaded)

    def is_loaded(self, one: Pass) -> bool:
        # A runner that must stay on the caller's thread loads a cut in the first call that needs it.
        return self.stays_on_caller or self._find(one.cut, one.precisions.device) is not None

    def check_precisions(self, head: Cut) -> None:
        def before(cut: Cut) -> None:
            self.bundle.fetch(self.files(cut.key, with_tail=False))
            self.make_room()

        with self._loading:
            for backend, precision, cut, part in drafters(self.backend, head, before):
                self.checked[precision], self._drafters[precision] = cut, backend
                self._loaded = [*self._loaded, _Loaded(cut, precision, part)] if part else self._loaded
                del part

    def make_room(self) -> None:
        if self.frugal:
            with self._loading:
                self._loaded = []

    def _find(self, cut: str, precision: str) -> _Loaded | None:
        loaded = [one for one in reversed(self._loaded) if one.precision == precision]
        if cut == OUTPUT and precision == FLOAT32:  # a whole tail is quicker than a head and a tail
            whole = (one for one in loaded if one.tail)
            return min(whole, key=lambda one: one.cut.key != INPUT, default=None)
        return next((one for one in loaded if one.cut.key == cut), None)

    def files(self, cut: str, with_tail: bool) -> list[str]:
        bundle = self.bundle
        wanted = bundle.cut(cut).head_values + (bundle.graph.outputs if with_tail else ())
        files = bundle.layer_files(bundle.graph.between(bundle.inputs, wanted))
        return [*files, *self.backend.files] if files else []

    def load(self, plan: Plan, with_tail: bool) -> None:
        cuts = [(one.cut, one.precisions.device) for one in reversed(plan.passes)]
        if with_tail and all(precision != FLOAT32 for _, precision in cuts):
            cuts.insert(0, (OUTPUT, FLOAT32))
        with self._loading:
            if self.frugal:
                needed = [self._find(*one) for one in cuts]
                self._loaded = [one for one in self._loaded if one in needed]
                del needed
            for cut, precision in cuts:
                self._load(cut, precision, with_tail, [one.cut for one in plan.passes])

    def _usable(self, cut: str, precision: str, with_tail: bool) -> _Loaded | None:
        """Returns a cut's loaded parts if they suit this call. Under a memory limit, an unwanted tail makes them unfit."""
        found = self._find(cut, precision)
        if found is None or cut == OUTPUT or precision != FLOAT32 or bool(found.tail) == with_tail:
            return found
        return found if found.tail and not self.frugal else None

    def _load(self, key: str, precision: str, with_tail: bool, beside: Sequence[str] = ()) -> _Loaded:
        """Loads a cut. Each may copy the weights, so only the whole model, the cut in use and those `beside` stay."""
        with self._loading:
            if found := self._usable(key, precision, with_tail):
                return found
            whole = INPUT if precision == FLOAT32 else OUTPUT  # it is kept, for when the server is away
            with_tail = precision == FLOAT32 and (with_tail or key == OUTPUT)
            cut = self.bundle.cut(whole if key == OUTPUT else key)
            self.bundle.fetch(self.files(cut.key, with_tail))
            # Under a memory limit the old layers go first, even though calls must then wait for the new ones.
            kept = set() if self.frugal else {whole, self._used.get(precision), *beside} - {cut.key}
            self._loaded = [one for one in self._loaded if one.precision != precision or one.cut.key in kept]
            head = self._part(self.bundle.inputs, cut.head_values, precision)
            tail = self._part(cut.crossing, cut.returned, precision) if with_tail else None
            example = self.example()
            values = self._compute(head, example.leaves, example)  # a first run is slow
            if tail:
                self._compute(tail, values[: len(cut.crossing)], example)
            self._loaded = [*self._loaded, loaded := _Loaded(cut, precision, head, tail)]
            return loaded

    def _part(self, given: Sequence[Value], wanted: Sequence[Value], precision: str) -> Part:
        if not self.bundle.layer_files(self.bundle.graph.between(given, wanted)):
            return _Passing(given, wanted, Engine(self.engine))
        return self._drafters.get(precision, self.backend).part(given, wanted, precision)

    def _compute(self, part: Part, inputs: Sequence[Any], call: Call) -> list[Any]:
        with as_captured(self.device):
            return part(inputs, call.size.shapes)

    @contextmanager
    def run(self, plan: Plan, call: Call, with_tail: bool) -> Iterator[Head]:
        if self.frugal and not call.is_redo:  # another size's engines may have to go
            self.load(plan, with_tail)
        yield self._run(plan.first.cut, plan.first.precisions.device, call, with_tail)

    def _run(self, key: str, precision: str, call: Call, with_tail: bool) -> Head:
        cut, _, head, tail = self._usable(key, precision, with_tail) or self._load(key, precision, with_tail)
        if cut.key not in (INPUT, OUTPUT):
            self._used[precision] = cut.key
        values = dict(zip(cut.head_values, self._compute(head, call.leaves, call), strict=True))

        def finish() -> Any:
            if tail is None and not cut.local:  # a draft's tensors are not exact, so a fallback starts again
                return self._run(OUTPUT, FLOAT32, call, with_tail).finish_locally()
            made = self._compute(tail, [values[value] for value in cut.crossing], call) if tail else []
            return self._result(values | dict(zip(cut.returned, made, strict=True)), call)

        output = finish() if key == OUTPUT else None  # a part knows its engine for a size once it has run it
        engine = str((tail if tail and cut.key == INPUT else head).engine_for(call.size.shapes))
        return self.ended(engine, output) if key == OUTPUT else self._head(engine, cut, call, values, finish)

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        costs: dict[str, list[LayerCost]] = {}
        for precision, cut in (*self.checked.items(), (FLOAT32, head)):
            if costs:
                self.make_room()
            loaded = self._load(cut.key, precision, with_tail=False)
            whole = loaded.tail if loaded.cut.crossing == self.bundle.inputs else None
            part = loaded.head if loaded.cut.key == cut.key else whole
            backend = self._drafters.get(precision, self.backend)
            costs[precision] = layer_costs(backend, cut, part, precision, repeats)
            del loaded, whole, part
        backends = {precision: backend.name for precision, backend in self._drafters.items()}
        made = assemble_profile(self.bundle, edge, self.engine, self.device, costs)
        return made.model_copy(update={"backends": backends, "making_ms": self.backend.making_ms})
