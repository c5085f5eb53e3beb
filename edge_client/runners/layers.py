"""Running layers that were fetched from the server."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dag.bundle.calls import autocast, current_autocast
from dag.bundle.manifest import ONNX
from dag.engines.select import Engine, Part
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT, Value
from dag.profiling.layers import profile_layers
from edge_client.network.cache import LocalBundle
from edge_client.runners.base import Ask, Call, Runner
from shared.messages import Profile

_KEPT_CUTS = 3  # ONNX sessions do not share weights, so each holds its own copy


@dataclass(frozen=True)
class _Loaded:
    cut: Cut
    head: Part
    tail: Part | None  # for finishing without the server


class LayerRunner(Runner):
    """Any cut's head and tail together are the whole model, so running locally needs nothing more."""

    def __init__(self, cache: LocalBundle, engine: str, device: torch.device, frugal: bool = False) -> None:
        super().__init__(cache.bundle, device)
        self._cache, self.frugal = cache, frugal
        self._engine = Engine(self.bundle, engine, device)
        self.engine = self._engine.name
        self._loaded: dict[str, _Loaded] = {}  # replaced, never changed, so that calls need no lock
        self._loading = threading.RLock()
        self._with_tail = False

    def _find(self, cut: Cut) -> _Loaded | None:
        loaded = self._loaded
        if cut.local:
            whole = (loaded[key] for key in (INPUT, *reversed(loaded)) if key in loaded and loaded[key].tail)
            return next(whole, None)
        return loaded.get(cut.key)

    def is_loaded(self, cut: Cut) -> bool:
        return self._find(cut) is not None

    def load(self, cut: Cut, with_tail: bool) -> None:
        self._with_tail = with_tail
        self._load(cut)

    def _load(self, cut: Cut) -> _Loaded:
        with self._loading:
            with_tail = self._with_tail or cut.local
            found = self._find(cut)
            if found and (found.tail or not with_tail):
                return found
            if cut.local:
                cut = self.bundle.cut(INPUT)
            # Under a memory limit the old layers go first, even though calls must then wait for the new ones.
            older = [] if self.frugal else [key for key in self._loaded if key != INPUT][2 - _KEPT_CUTS :]
            self._loaded = {
                key: self._loaded[key]
                for key in self._loaded
                if key in older or (key == INPUT and not self.frugal)
            }
            head = self._part(self.bundle.inputs, cut.head_values)
            loaded = _Loaded(cut, head, self._part(cut.crossing, cut.returned) if with_tail else None)
            self._warm_up(loaded)
            self._loaded = {**self._loaded, cut.key: loaded}
            return loaded

    def _warm_up(self, loaded: _Loaded) -> None:
        example = self.example()
        values = loaded.head(example.leaves, example.shapes)
        if loaded.tail:
            loaded.tail(values[: len(loaded.cut.crossing)], example.shapes)

    def _part(self, given: Sequence[Value], wanted: Sequence[Value]) -> Part:
        files = self.bundle.layer_files(self.bundle.graph.between(given, wanted))
        if not files:
            return self._engine.walker(given, wanted)
        self._cache.fetch([*files, ONNX] if self.engine == "onnx" else files)
        return self._engine.part(given, wanted)

    def run(self, cut: Cut, call: Call, ask: Ask) -> Any:
        loaded = self._find(cut) or self._load(cut)
        if current_autocast(self.device.type):  # the casts are in the layers already
            with autocast(None, self.device.type):
                return self.run(cut, call, ask)
        shapes, own = call.shapes, loaded.cut
        values = dict(zip(own.head_values, loaded.head(call.leaves, shapes), strict=True))
        crossing = [values[value] for value in own.crossing]
        answer = None if cut.local else ask(crossing, None)
        if answer is None:
            assert loaded.tail is not None, "a device without the tail is never told to finish"
            answer = loaded.tail(crossing, shapes), None
        values.update(zip(own.returned, answer[0], strict=True))
        return self._assemble(values, call)

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        loaded = self._load(head)
        whole = loaded.tail if loaded.cut.crossing == self.bundle.inputs else None
        part = whole if head.local else loaded.head
        return profile_layers(self._engine, edge, head, part, repeats)
