"""Makes a replay bundle: chooses boundaries between modules, and keeps those that verify on other inputs."""

from __future__ import annotations

import pickle
import sys
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from torch import nn

from dag.bundle.manifest import MODEL, Manifest, ModuleCall, NodeInfo, Replay, ReplayCut, ValueInfo
from dag.bundle.writer import seal
from dag.capture import probes
from dag.capture.example import Case, Example
from dag.graph.nodes import INPUT, OUTPUT, Graph, Value
from dag.graph.structure import flatten, type_names, unflatten
from dag.privacy.leaks import record_leaks
from dag.privacy.runs import replayed_run
from dag.profiling.codecs import measure
from dag.pytorch.compare import difference
from dag.pytorch.modules import is_own_code, settings_of, submodules, weights_of
from dag.pytorch.paused import ForwardPass
from dag.pytorch.tensors import to_array
from dag.replay.blank import Leak
from dag.replay.trace import ARGUMENTS, Replayer, record_trace, run_units
from shared.arrays import dtype_name
from shared.errors import CaptureError, CutlineError, one_line

_WANTED_UNITS = 8
_MAX_CUTS = 12  # each costs several forward passes to verify


def write_replay_bundle(
    folder: Path, base: Manifest, example: Example, case: Case, why: str, depth: int, code: ModuleType | None
) -> None:
    """Pickles the model into `folder`, and completes `base` with the cuts that verify. `why` says why capture failed."""
    model = example.model
    settings, units = settings_of(model), _choose_units(model, depth)
    (folder / MODEL).write_bytes(stored := _pickle_model(model, code, why))
    checker = _Checker(example, case, units, pickle.loads(stored))
    cuts = {INPUT: ReplayCut(call=ARGUMENTS, blank=[])}
    if checker.verify(cuts[INPUT]) is None:
        raise CaptureError(
            f"The model cannot be captured ({why}), and a copy of it gives other answers. Make it survive pickling."
        )
    results, base.signature.result = flatten(case.answer)
    inputs = [
        _measured(leaf, dtype=dtype_name(leaf.dtype), shape=[None] * leaf.ndim, exposes_input=True)
        for leaf in case.leaves
    ]
    nodes, weight_bytes, calls = {INPUT: NodeInfo(outputs=inputs)}, 0, checker.calls
    private = [ARGUMENTS]  # the calls whose values have not yet passed through any weights
    step = -(-len(calls) // _MAX_CUTS)
    for position, call in enumerate(calls):
        (path, count), module = call, model.get_submodule(call[0])
        if not count:
            weight_bytes += sum(weight.nbytes for weight in weights_of(module).values())
        if len(private) == position + 1 and not list(module.parameters()):
            private.append(call)
        name = f"{path}@{count}" if count or path in (INPUT, OUTPUT) else path
        cut = ReplayCut(call=call, blank=[ARGUMENTS, *calls[: position + 1]])
        if call == calls[-1]:
            nodes[name] = NodeInfo(outputs=[_total(results)], weight_bytes=weight_bytes)
        elif position % step == 0 and len(checker.cases) > 1 and (sent := checker.verify(cut)) is not None:
            value = _total(sent, exposes_input=not set(private) <= set(cut.blank))
            cuts[name], nodes[name] = cut, NodeInfo(outputs=[value], weight_bytes=weight_bytes)
            weight_bytes = 0
    if not calls:
        nodes["model"] = NodeInfo(outputs=[_total(results)])
    base.nodes, base.no_onnx = nodes | {OUTPUT: NodeInfo()}, "it is replayed"
    args: dict[str, list[Value]] = {INPUT: []}
    for before, after in pairwise(base.nodes):
        args[after] = [(before, index) for index in range(len(nodes[before].outputs))]
    steady = dict(sorted(settings.items() & settings_of(model).items()))  # not counters or caches
    types = sorted(checker.copy.types)
    base.replay = Replay(reason=why, units=units, cuts=cuts, types=types, settings=steady)
    graph = Graph(args, _block_ends(calls, cuts))
    record_leaks(base, graph, replayed_run(model, base, graph), case.leaves)
    seal(folder, graph, base, {name: cut.model_dump_json() for name, cut in cuts.items()})


def _block_ends(calls: list[ModuleCall], cuts: dict[str, ReplayCut]) -> dict[str, str]:
    """Maps each block whose last call is a cut to the name of that cut."""
    names = {cut.call: name for name, cut in cuts.items()}
    last = {call[0].rsplit(".", up + 1)[0]: call for call in calls for up in range(call[0].count("."))}
    return {block: names[call] for block, call in last.items() if call in names}


def _measured(tensor: Any, **fields: Any) -> ValueInfo:
    measure(info := ValueInfo(**fields), to_array(tensor))
    return info


def _total(tensors: list[Any], exposes_input: bool = False) -> ValueInfo:
    """Describes all that one cut sends as a single value, for the planner."""
    parts = list(map(_measured, tensors))
    raw, packed = sum(one.size_bytes for one in parts), sum(one.packed_bytes.get("zstd", 0) for one in parts)
    return ValueInfo(size_bytes=raw, packed_bytes={"zstd": packed}, exposes_input=exposes_input)


def _pickle_model(model: nn.Module, code: ModuleType | None, reason: str) -> bytes:
    """Pickles the model, with installed packages by name and the user's own modules by value."""
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()} | {code}
    imported = [source for source in sources if source and sys.modules.get(source.__name__) is source]
    own = [source for source in imported if is_own_code(source.__name__)]
    for source in own:
        cloudpickle.register_pickle_by_value(source)
    try:
        return cloudpickle.dumps(model)
    except Exception as error:
        raise CaptureError(
            f"The model cannot be captured ({reason}) or pickled for replay ({one_line(error)}). Remove either cause."
        ) from error
    finally:
        for source in own:
            cloudpickle.unregister_pickle_by_value(source)


def _choose_units(model: nn.Module, depth: int) -> list[str]:
    """Returns the modules to cut between: the model's children, with large ones opened until there are enough."""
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
        shallow = (unit for unit in units if depth < 0 or unit.count(".") + 1 < depth)
        openable = [unit for unit in shallow if weight(unit) and callable_children(unit)]
        if not openable:
            break
        # The earliest large module, since early cuts are the useful ones.
        largest = max(map(weight, openable))
        chosen = next(unit for unit in openable if weight(unit) * 8 >= largest)
        units[units.index(chosen) : units.index(chosen) + 1] = callable_children(chosen)
    return units


class _Checker:
    """Tries cuts by recording calls of the model and replaying them on a copy of it."""

    def __init__(self, example: Example, case: Case, units: list[str], copy: Any) -> None:
        model, signature = example.model, example.signature
        self._example, self._record = example, partial(record_trace, model, units, signature)
        self.copy = Replayer(copy, units, [], signature)
        # Negating the values sends most branches on a value the other way.
        negated = [-leaf if leaf.is_floating_point() else leaf for leaf in probes.varied(case.leaves, seed=2)]
        others = map(example.try_run, (probes.varied(case.leaves, seed=1), negated))
        self.cases = [case, *filter(None, others)]
        self.calls: list[ModuleCall] = []  # on the example's path; other inputs may take other branches
        given = example.arguments(case.leaves)
        run_units(model, units, signature, given, lambda call, _: self.calls.append(call))

    def verify(self, cut: ReplayCut) -> list[Any] | None:
        """Shrinks `cut.blank` until every case replays. Returns what the example sends, or None if a case differs."""
        sent: list[Any] = []
        pending = list(self.cases)
        while pending:
            given = self._example.arguments(pending[-1].leaves)
            try:
                with ForwardPass(partial(self._record, cut, given)) as forward:
                    passes_cut = forward.paused
                if passes_cut:
                    trace, sent = forward.value
                    self.copy.types |= type_names(trace)
                    leaves, structure = self.copy.finish(trace, [tensor.clone() for tensor in sent])
                    if difference(pending[-1].answer, unflatten(structure, leaves)):
                        return None
                pending.pop()
            except Leak as leak:
                cut.blank = [call for call in cut.blank if call not in leak.origins]
            except CutlineError:
                return None
        return sent
