"""Splitting a model that cannot be captured, at the boundaries of its modules.

The device records what each module returned, up to the cut. The server runs the model's own forward, with
those modules answering from the record. A *trace* is a list of steps `[path, structure, tensors]`: the first
is the call's arguments, and `tensors` is a count of sent values or, for a blank, their dtypes and shapes.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from dag.bundle.calls import Arguments
from dag.bundle.manifest import MODEL, Call, ReplayCut
from dag.bundle.reader import Bundle
from dag.graph.structure import Structure, flatten, type_names, unflatten
from dag.pytorch.modules import Stop, When, device_of, evaluating, watching
from dag.replay.blank import Blank, Leak, check_real
from shared.codecs.records import DTYPES, MAX_DECODED_BYTES, declared_bytes, dtype_name
from shared.errors import BadBundle, BadMessage, CutlineError, LayerFailed, ReplayDiverged, TooLarge, one_line

ARGUMENTS: Call = ("", 0)
Trace = list[list[Any]]


class Recorder:
    """A watcher that builds the trace of one call, and offers it to `finish` at the cut."""

    def __init__(
        self, cut: ReplayCut, arguments: Arguments, finish: Callable[[Trace, list[Any]], bool]
    ) -> None:
        self._cut, self._finish = cut, finish
        self._trace: Trace = []
        self._tensors: list[Any] = []
        self._calls = Counter[str]()
        self._depth = 0
        self._done = False
        self._arguments = arguments

    def run(self, model: nn.Module, units: Collection[str], autocast: str | None) -> Any:
        """None if `finish` took over, and otherwise the model's own result."""
        watched = [(path, model.get_submodule(path)) for path in units]
        try:
            self._record("", self._arguments)
            with evaluating(model, autocast, device_of(model).type), watching(watched, self._watch):
                return model(*self._arguments[0], **self._arguments[1])
        except Stop:
            return None

    def _watch(self, call: Call, when: When, value: Any) -> None:
        self._depth += 1 if when == "in" else -1
        if when == "out" and self._depth == 0 and not self._done:
            self._record(call[0], value)

    def _record(self, path: str, value: Any) -> None:
        call = (path, self._calls[path])
        self._calls[path] += 1
        leaves, structure = flatten(value)
        if call in self._cut.blank:
            self._trace.append(
                [path, structure, [{"dtype": dtype_name(t.dtype), "shape": list(t.shape)} for t in leaves]]
            )
        else:
            self._trace.append([path, structure, len(leaves)])
            self._tensors += [leaf.clone() for leaf in leaves]
        if call == self._cut.call:
            self._done = True
            if self._finish(self._trace, self._tensors):
                raise Stop


class Replayer:
    """Finishes traces on a private copy of the model, one at a time."""

    engine = "replay"

    def __init__(
        self, model: nn.Module, units: Collection[str], types: Collection[str], autocast: str | None
    ) -> None:
        self.model, self.types, self._autocast = model, set(types), autocast
        self._device = device_of(model)
        self._pending: list[tuple[str, Any]] = []
        for path in units:
            module = model.get_submodule(path)
            # Below __call__, so that hooks of the model's own, which ran on the device, do not run again.
            module._call_impl = partial(self._answer, path, module._call_impl)  # type: ignore[method-assign]

    @classmethod
    def load(cls, bundle: Bundle, device: torch.device) -> Replayer:
        """This runs the code in the bundle, so the caller must have the operator's consent."""
        replay = bundle.manifest.replay
        assert replay is not None
        try:
            with bundle.path(MODEL).open("rb") as file:
                model = pickle.load(file)
        except CutlineError:
            raise
        except Exception as error:
            raise BadBundle(
                f"The model in {bundle.folder} cannot be loaded: {one_line(error)}. It needs the Python version "
                "and the packages that it was prepared with."
            ) from error
        return cls(model.to(device), replay.units, replay.types, bundle.manifest.signature.autocast)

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
        """The result's tensors and structure. Raises Leak if it depends on a blank."""
        (_, (args, kwargs)), *steps = self._rebuild(trace, tensors)
        self._pending = steps[::-1]
        try:
            with evaluating(self.model, self._autocast, self._device.type):
                leaves, structure = flatten(self.model(*args, **kwargs))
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
                    outlines = (
                        torch.empty(t["shape"], dtype=DTYPES[t["dtype"]], device="meta") for t in content
                    )
                    leaves = [Blank(outline, {(path, calls[path])}, self._device) for outline in outlines]
                calls[path] += 1
                steps.append((path, unflatten(structure, leaves)))
            (_, (_, _)), *_ = steps
        except (ValueError, TypeError, LookupError, StopIteration, AttributeError, RuntimeError) as error:
            raise BadMessage(f"The trace is malformed: {one_line(error)}.") from error
        return steps
