"""Records a call on the device, and replays it on the server.

The device records what each module returned, up to the cut. The server runs the model's own forward, with
those modules answering from the record. A *trace* is a list of steps `[path, structure, tensors]`: the first
is the call's arguments, and `tensors` is a count of sent values or, for a blank, their dtypes and shapes.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import Arguments
from dag.bundle.manifest import MODEL, ModuleCall, Replay, ReplayCut, Signature, When
from dag.bundle.reader import Bundle
from dag.graph.fields import only_fields
from dag.graph.structure import Structure, flatten, type_names, unflatten
from dag.pytorch import private
from dag.pytorch.modules import device_of, evaluating, watching
from dag.pytorch.paused import Pause
from dag.pytorch.tensors import DTYPES
from dag.replay.blank import Blank, Leak, check_real
from shared.arrays import dtype_name
from shared.codecs.records import MAX_DECODED_BYTES, declared_bytes
from shared.errors import BadBundle, BadMessage, CutlineError, LayerFailed, ReplayDiverged, TooLarge, one_line

ARGUMENTS: ModuleCall = ("", 0)
Trace = list[list[Any]]
UnitWatcher = Callable[[ModuleCall, Any], None]


def run_units(
    model: nn.Module, units: list[str], signature: Signature, arguments: Arguments, watcher: UnitWatcher
) -> Any:
    """Runs the model and returns its result. `watcher` sees the result of each outermost call of `units`."""
    counts, depth = Counter[str](), 0

    def watch(call: ModuleCall, when: When, value: Any) -> None:
        nonlocal depth
        depth += 1 if when == "in" else -1
        if not depth:  # a call inside another unit is not counted, since the server never makes it
            counts[call[0]] += 1
            watcher((call[0], counts[call[0]] - 1), value)

    watched = [(path, model.get_submodule(path)) for path in units]
    with evaluating(model, signature.autocast, device_of(model).type), watching(watched, watch):
        return only_fields(model(*arguments[0], **arguments[1]), signature.outputs)


def record_trace(
    model: nn.Module, units: list[str], signature: Signature, cut: ReplayCut, given: Arguments, pause: Pause
) -> Any:
    """Runs the model and returns its result. If its path passes the cut, it pauses there with a trace and its tensors."""
    steps: dict[ModuleCall, list[Any]] = {}
    tensors: list[Any] = []

    def note(call: ModuleCall, value: Any) -> None:
        if cut.call in steps:
            return
        leaves, structure = flatten(value)
        if call in cut.blank:
            outlines = [{"dtype": dtype_name(leaf.dtype), "shape": list(leaf.shape)} for leaf in leaves]
            steps[call] = [call[0], structure, outlines]
        else:
            steps[call] = [call[0], structure, len(leaves)]
            tensors.extend(leaf.clone() for leaf in leaves)
        if call == cut.call:
            pause((list(steps.values()), tensors))

    note(ARGUMENTS, given)
    return run_units(model, units, signature, given, note)


class Replayer:
    """Finishes traces on a private copy of the model, one at a time."""

    def __init__(self, model: nn.Module, units: list[str], types: list[str], signature: Signature) -> None:
        self.model, self.types, self._signature = model, set(types), signature
        self._device = device_of(model)
        self._pending: list[tuple[str, Any]] = []
        for path in units:
            # Hooks of the model's own ran on the device, and must not run again.
            private.intercept(model.get_submodule(path), partial(self._answer, path))

    @classmethod
    def load(cls, bundle: Bundle, replay: Replay, device: torch.device) -> Replayer:
        """Unpickles the bundle's model. That runs code from the bundle, so the operator must have allowed it."""
        try:
            model = pickle.loads(bundle.read(MODEL))
        except CutlineError:
            raise
        except Exception as error:
            raise BadBundle(
                f"The model in {bundle.folder} cannot be loaded: {one_line(error)}. It needs the Python version "
                "and the packages that it was prepared with."
            ) from error
        return cls(model.to(device), replay.units, replay.types, bundle.manifest.signature)

    def _answer(self, path: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._pending:
            return real(*args, **kwargs)
        expected, value = self._pending.pop()
        if expected != path:
            raise ReplayDiverged(
                f"The device ran {expected!r:.80} where the server reached {path!r}. Cut earlier."
            )
        return value

    def finish(self, trace: Trace, tensors: Sequence[Any]) -> tuple[list[Any], Structure]:
        """Replays a trace, and returns the result's tensors and structure. Raises Leak if it depends on a blank."""
        (_, (args, kwargs)), *steps = self._rebuild(trace, tensors)
        self._pending = steps[::-1]
        try:
            with evaluating(self.model, self._signature.autocast, self._device.type):
                leaves, structure = flatten(only_fields(self.model(*args, **kwargs), self._signature.outputs))
            if self._pending:
                raise ReplayDiverged(
                    f"The device ran {self._pending[-1][0]!r:.80}, which the server did not reach. Cut earlier."
                )
        except CutlineError:
            raise
        except Exception as error:
            raise LayerFailed(f"The model failed: {one_line(error)}") from error
        finally:
            self._pending = []
        check_real(leaves)
        return leaves, structure

    def __call__(self, trace: Trace, tensors: Sequence[Any]) -> tuple[list[Any], Structure]:
        try:
            return self.finish(trace, tensors)
        except Leak as leak:
            needed = min(leak.origins)[0] or "input"
            raise ReplayDiverged(
                f"This input takes a path that needs the values of {needed!r}. Cut earlier."
            ) from None

    def _rebuild(self, trace: Trace, tensors: Sequence[Any]) -> list[tuple[str, Any]]:
        if foreign := type_names(trace) - self.types:
            raise ReplayDiverged(
                f"The trace holds a {min(foreign)!r:.80}, which prepare did not see. Cut earlier."
            )
        steps, calls, sent = [], Counter[str](), iter(tensors)
        try:
            for path, structure, content in trace:
                if isinstance(content, int):
                    leaves = [next(sent) for _ in range(content)]
                elif sum(map(declared_bytes, content)) > MAX_DECODED_BYTES:
                    raise TooLarge(
                        f"The tensors of {path!r:.80} would take over {MAX_DECODED_BYTES:,} bytes."
                    )
                else:
                    leaves = [self._blank(outline, (path, calls[path])) for outline in content]
                calls[path] += 1
                steps.append((path, unflatten(structure, leaves)))
            (_, (_, _)), *_ = steps
        except (ValueError, TypeError, LookupError, StopIteration, AttributeError, RuntimeError) as error:
            raise BadMessage(f"The trace is malformed: {one_line(error)}.") from error
        return steps

    def _blank(self, outline: dict[str, Any], call: ModuleCall) -> Blank:
        meta = torch.empty(outline["shape"], dtype=DTYPES[outline["dtype"]], device="meta")
        return Blank(meta, {call}, self._device)
