"""Making a replay bundle: choosing module boundaries, and keeping those that verify on other inputs."""

from __future__ import annotations

import pickle
import sys
import sysconfig
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch import nn

from dag.bundle.calls import unbind
from dag.bundle.manifest import MODEL, Manifest, ModuleCall, NodeInfo, Replay, ReplayCut, ValueInfo, When
from dag.bundle.writer import seal
from dag.capture import probes
from dag.capture.verify import Case
from dag.graph.nodes import INPUT, OUTPUT, Graph, Value
from dag.graph.structure import flatten, type_names, unflatten
from dag.privacy.leaks import record_leaks
from dag.privacy.runs import replayed_run
from dag.profiling.codecs import measure
from dag.pytorch.compare import difference
from dag.pytorch.modules import settings_of, submodules, watching, weights_of
from dag.pytorch.paused import ForwardPass
from dag.pytorch.tensors import to_array
from dag.replay.blank import Leak
from dag.replay.trace import ARGUMENTS, Recorder, Replayer
from shared.arrays import dtype_name
from shared.errors import CaptureError, CutlineError, one_line

_WANTED_UNITS = 8
_MAX_CUTS = 12  # each costs several forward passes to verify


def write_replay_bundle(
    folder: Path,
    model: nn.Module,
    manifest: Manifest,
    example: Case,
    stored_example: Case,
    reason: str,
    depth: int,
    code: ModuleType | None,
) -> None:
    signature = manifest.signature
    settings = settings_of(model)
    stored = _pickle_model(model, code, reason)
    (folder / MODEL).write_bytes(stored)
    cases = [example, *_other_cases(model, manifest, example)]
    units = _choose_units(model, depth)
    # Inputs that take other branches may call other modules; the chain is the example's path.
    calls = _unit_calls(model, manifest, example, units)
    checker = _Checker(model, Replayer(pickle.loads(stored), units, (), signature), units, manifest, cases)

    whole = ReplayCut(call=ARGUMENTS, blank=[])
    if checker.verify(whole) is None:
        raise CaptureError(f"The model cannot be captured ({reason}), and a copy of it gives other answers.")
    cuts = {INPUT: whole}
    inputs = [
        ValueInfo(dtype=dtype_name(t.dtype), shape=[None] * t.ndim, exposes_input=True)
        for t in example.leaves
    ]
    for info, leaf in zip(inputs, example.leaves, strict=True):
        measure(info, to_array(leaf))
    nodes, weight_bytes, counted = {INPUT: NodeInfo(outputs=inputs)}, 0, set()
    private = [ARGUMENTS]  # the calls whose values have not yet passed through any weights
    step = -(-len(calls) // _MAX_CUTS) or 1
    for position, call in enumerate(calls):
        module = model.get_submodule(call[0])
        if call[0] not in counted:
            counted.add(call[0])
            weight_bytes += sum(weight.nbytes for weight in weights_of(module).values())
        if len(private) == position + 1 and not list(module.parameters()):
            private.append(call)
        cut = ReplayCut(call=call, blank=[ARGUMENTS, *calls[: position + 1]])
        is_last = position == len(calls) - 1
        sent = None if is_last or position % step or len(cases) < 2 else checker.verify(cut)
        if sent is not None or is_last:
            name = call[0] if call[1] == 0 and call[0] not in (INPUT, OUTPUT) else f"{call[0]}@{call[1]}"
            value = _total(flatten(example.expected)[0] if sent is None else sent)
            value.exposes_input = not is_last and not set(private) <= set(cut.blank)
            nodes[name], weight_bytes = NodeInfo(outputs=[value], weight_bytes=weight_bytes), 0
            if not is_last:
                cuts[name] = cut
    if not calls:
        nodes["model"] = NodeInfo(outputs=[_total(flatten(example.expected)[0])])
    names = list(nodes)
    args: dict[str, list[Value]] = {INPUT: []}
    args |= {
        after: [(before, index) for index in range(len(nodes[before].outputs))]
        for before, after in zip(names, [*names[1:], OUTPUT], strict=True)
    }
    aliases = {
        name.rsplit(".", up)[0]: name
        for name in names
        for up in range(1, name.count(".") + 1)
        if _ends(name, up, calls, cuts)
    }
    manifest.nodes = nodes | {OUTPUT: NodeInfo()}
    manifest.no_onnx = "it is replayed"
    steady = dict(sorted(settings.items() & settings_of(model).items()))  # not counters or caches
    manifest.replay = Replay(
        reason=reason, units=units, cuts=cuts, types=sorted(checker.types), settings=steady
    )
    signature.result = flatten(example.expected)[1]
    stored_example.store(folder)
    graph = Graph(args, aliases)
    record_leaks(manifest, graph, replayed_run(model, manifest, graph), example.leaves)
    seal(folder, graph, manifest, {name: cut.model_dump_json() for name, cut in cuts.items()})


def _ends(name: str, up: int, calls: list[ModuleCall], cuts: dict[str, ReplayCut]) -> bool:
    """Whether the cut `name` is the last call inside its ancestor `up` levels above."""
    inside = [call for call in calls if call[0].startswith(name.rsplit(".", up)[0] + ".")]
    return name in cuts and inside[-1:] == [cuts[name].call]


def _total(tensors: list[Any]) -> ValueInfo:
    """All that one cut sends, as a single value for the planner."""
    parts = [ValueInfo() for _ in tensors]
    for info, tensor in zip(parts, tensors, strict=True):
        measure(info, to_array(tensor))
    packed = sum(info.packed_bytes.get("zstd", 0) for info in parts)
    return ValueInfo(size_bytes=sum(info.size_bytes for info in parts), packed_bytes={"zstd": packed})


def _pickle_model(model: nn.Module, code: ModuleType | None, reason: str) -> bytes:
    """Installed packages are stored by name, and the user's own modules by value."""
    installed = tuple(sysconfig.get_path(place) for place in ("stdlib", "purelib", "platlib"))
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()} | {code}
    own = [
        source
        for source in sources
        if source
        and sys.modules.get(source.__name__) is source
        and "site-packages" not in (file := getattr(source, "__file__", None) or "")
        and not file.startswith(installed)
    ]
    for source in own:
        cloudpickle.register_pickle_by_value(source)
    try:
        return cloudpickle.dumps(model)
    except Exception as error:
        raise CaptureError(
            f"The model cannot be captured ({reason}) or pickled for replay ({one_line(error)})."
        ) from error
    finally:
        for source in own:
            cloudpickle.unregister_pickle_by_value(source)


def _other_cases(model: nn.Module, manifest: Manifest, example: Case) -> list[Case]:
    """Other values, and their negation, which sends most branches on a value the other way."""
    other = probes.varied(example.leaves, seed=1)
    negated = [-leaf if leaf.is_floating_point() else leaf for leaf in probes.varied(example.leaves, seed=2)]
    results = ((leaves, probes.try_model(model, manifest.signature, leaves)) for leaves in (other, negated))
    return [Case(leaves, result[0]) for leaves, result in results if result]


def _unit_calls(model: nn.Module, manifest: Manifest, case: Case, units: list[str]) -> list[ModuleCall]:
    """The outermost calls of `units`, in order."""
    paths: list[str] = []
    depth = 0

    def watch(call: ModuleCall, when: When, _: Any) -> None:
        nonlocal depth
        depth += 1 if when == "in" else -1
        if depth == 0:
            paths.append(call[0])

    with watching([(path, model.get_submodule(path)) for path in units], watch):
        probes.call_model(model, manifest.signature, case.leaves)
    return [(path, paths[:position].count(path)) for position, path in enumerate(paths)]


def _choose_units(model: nn.Module, depth: int) -> list[str]:
    """The model's children, with the heaviest opened until there are enough places to cut."""
    modules = submodules(model)
    children: dict[str, list[str]] = defaultdict(list)
    for path in modules:
        children[path.rpartition(".")[0]].append(path)

    def callable_children(path: str) -> list[str]:
        found = []
        for child in children[path]:
            holder = isinstance(modules[child], nn.ModuleList | nn.ModuleDict)
            found += callable_children(child) if holder else [child]
        return found

    def weight(path: str) -> int:
        return sum(parameter.numel() for parameter in modules[path].parameters())

    units = callable_children("") if depth else []
    while len(units) < _WANTED_UNITS:
        openable = [
            u for u in units if weight(u) and callable_children(u) and (depth < 0 or u.count(".") + 1 < depth)
        ]
        if not openable:
            break
        # The earliest large module, since early cuts are the useful ones.
        largest = max(map(weight, openable))
        chosen = next(unit for unit in openable if weight(unit) * 8 >= largest)
        units[units.index(chosen) : units.index(chosen) + 1] = callable_children(chosen)
    return units


class _Checker:
    def __init__(
        self, model: nn.Module, replayer: Replayer, units: list[str], manifest: Manifest, cases: list[Case]
    ) -> None:
        self._model, self._replayer, self._units, self._cases = model, replayer, units, cases
        self._signature = manifest.signature
        self.types: set[str] = set()

    def verify(self, cut: ReplayCut) -> list[Any] | None:
        """Shrink `cut.blank` until every case replays. Returns what the example sends, or None if one differs."""
        sent: list[Any] = []
        pending = list(self._cases)
        while pending:
            try:
                outcome = self._replay(cut, pending[-1])
            except Leak as leak:
                cut.blank = [call for call in cut.blank if call not in leak.origins]
                continue
            except CutlineError:
                return None
            if outcome is not None:
                sent, result = outcome
                if difference(pending[-1].expected, result):
                    return None
            pending.pop()
        return sent

    def _replay(self, cut: ReplayCut, case: Case) -> tuple[list[Any], Any] | None:
        """None if this input's path does not pass the cut."""
        arguments = unbind(self._signature, [leaf.clone() for leaf in case.leaves])
        recorder = Recorder(self._model, self._units, self._signature, cut)
        with ForwardPass(partial(recorder.run, arguments)) as forward:
            if not forward.paused:
                return None
        trace, tensors = forward.value
        self.types |= type_names(trace)
        self._replayer.types = self.types
        leaves, structure = self._replayer.finish(trace, [torch.clone(tensor) for tensor in tensors])
        return tensors, unflatten(structure, leaves)
