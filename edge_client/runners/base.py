"""The interface of a runner, which runs the device's part of a model (its head) up to a cut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from dag.bundle.calls import Arguments, as_example_takes, unbind
from dag.bundle.reader import Bundle
from dag.devices import current_autocast, device_kind, settle
from dag.engines.rows import Rows
from dag.graph.cuts import Cut
from dag.graph.nodes import OUTPUT, Value
from dag.graph.structure import Structure, unflatten
from dag.planning.plan import Pass, Plan
from dag.values import is_tensor, like, to_array, to_tensor
from edge_client.adapt.records import Change, Size
from shared.errors import BadInput
from shared.messages import Profile


class Call(NamedTuple):
    """One call of the model, checked and ready to run."""

    arguments: Arguments
    leaves: list[Any]  # all arrays, or all tensors
    size: Size
    change: Change | None = None
    deliver: Callable[[Any], Any] = lambda output: output  # converts the result for the caller
    is_redo: bool = False


class Reply(NamedTuple):
    """The outputs that the server made."""

    values: list[Any]
    structure: Structure


class Head(NamedTuple):
    """A call that has run up to its cut. It gets its result from the server's reply, or by finishing locally."""

    engine: str
    finish_locally: Callable[[], Any]
    crossing: list[Any] | None = None  # arrays; None if the call has already ended on the device
    assemble: Callable[[Reply], Any] = lambda reply: None
    trace: list[Any] | None = None
    returned: int | None = None  # how many values the server must send, if that is known


class Runner(ABC):
    engine: str
    # A runner of the user's own model runs only inside the user's calls, and checks its weights at each reply.
    has_own_model = False
    frugal = False  # whether loading one cut drops the others

    def __init__(self, device: Any) -> None:
        self.device, self.device_kind = str(device), device_kind(device)

    @property
    def stays_on_caller(self) -> bool:
        """Whether it must run on the caller's thread. torch's MPS backend can crash when two threads use it."""
        return self.device_kind == "mps"

    @property
    def may_run_aside(self) -> bool:
        """Whether background threads, such as an audit's, may run it."""
        return not (self.has_own_model or self.stays_on_caller)

    @property
    def engines(self) -> Hashable:
        """A value that changes whenever an engine is made or dropped."""
        return None

    @property
    def cuts(self) -> list[str]:
        return [OUTPUT]

    def as_taken(self, arguments: Arguments) -> Arguments:
        """Gives arrays that were read from a file the nesting and dtypes that the model takes."""
        return arguments

    def bind(self, arguments: Arguments) -> Call:
        """Checks the arguments and returns them as a call. Raises BadInput if they would not get the model's answer."""
        return Call(arguments, [], Size())

    @abstractmethod
    def run(self, plan: Plan, call: Call, with_tail: bool) -> AbstractContextManager[Head]:
        """Runs the head of the plan's first pass. `with_tail` says whether it may then be told to finish locally."""

    def rows_of(self, call: Call, rows: Rows) -> Call:
        """Returns the call that redoes these rows."""
        return call._replace(is_redo=True)

    def is_loaded(self, one: Pass) -> bool:
        return True

    def files(self, cut: str, with_tail: bool) -> list[str]:
        """Returns the bundle's files that `load` needs for this cut."""
        return []

    def load(self, plan: Plan, with_tail: bool) -> None:  # noqa: B027 (most have nothing to load)
        """Makes the engines for each of the plan's passes ahead of time. Calls of other plans may go on meanwhile."""

    def make_room(self) -> None:  # noqa: B027 (most have none to drop)
        """Drops the engines if there is a memory limit, since others are about to be made."""

    def settled(self, result: Any) -> Any:
        """Waits until the GPU has made the result, and returns it."""
        settle(self.device)
        return result

    def ended(self, engine: str, result: Any) -> Head:
        """Returns the head of a call that has already ended on the device with this result."""
        self.settled(result)
        return Head(engine, lambda: result)


class BundleRunner(Runner):
    """A runner for a model whose bundle is known."""

    can_finish = True  # whether it can run a whole model, given the memory

    def __init__(self, bundle: Bundle, device: Any) -> None:
        super().__init__(device)
        self.bundle = bundle
        self.checked: dict[str, Cut] = {}  # the lower precisions that it may use, each as far as this cut
        self._example_bytes = max(sum(bundle.info(value).size_bytes for value in bundle.inputs), 1)

    @property
    def cuts(self) -> list[str]:
        return self.bundle.kind.cuts_for(self.engine) or self.bundle.cuts

    def check(self, cut: Cut) -> None:
        """Raises an error if this runner cannot stop at `cut`."""

    def as_taken(self, arguments: Arguments) -> Arguments:
        return as_example_takes(self.bundle.manifest, *arguments)

    def bind(self, arguments: Arguments) -> Call:
        leaves = self.bundle.kind.leaves_of(arguments)
        # Autocast matters on this runner's device, and on the inputs', where the model itself would have run.
        kinds = {self.device_kind}
        if any(map(is_tensor, leaves)):
            leaves = list(map(to_tensor, leaves))
            kinds |= {"cpu"} if leaves[0].is_cpu else set()
        for wanted in set(map(current_autocast, kinds)) - {None, self.bundle.manifest.signature.autocast}:
            raise BadInput(
                f"The call is under {wanted} autocast, but every layer from 'input' on was captured without it. "
                "Call it outside autocast, or run prepare under the same autocast."
            )
        return Call(arguments, leaves, self._size_of(leaves))

    def _size_of(self, leaves: Sequence[Any]) -> Size:
        size_bytes = sum(x.numel() * x.element_size() if is_tensor(x) else x.nbytes for x in leaves)
        return Size(max(size_bytes, 1) / self._example_bytes, tuple(tuple(leaf.shape) for leaf in leaves))

    def _call_of(self, leaves: list[Any]) -> Call:
        return Call(unbind(self.bundle.manifest.signature, leaves), leaves, self._size_of(leaves))

    def example(self) -> Call:
        return self._call_of(self.bundle.example_inputs())

    def rows_of(self, call: Call, rows: Rows) -> Call:
        return super().rows_of(call if rows.indices is None else self._call_of(rows.take(call.leaves)), rows)

    def check_precisions(self, head: Cut) -> None:
        """Tries each lower precision on as much of `head` as was calibrated, and adds those that pass to `checked`."""

    @abstractmethod
    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        """Times at least the layers of `head`."""

    def _head(
        self, engine: str, cut: Cut, call: Call, values: Mapping[Value, Any], finish: Callable[[], Any]
    ) -> Head:
        """Returns the head of a captured model's call, from the values that the device has computed."""

        def assemble(reply: Reply) -> Any:
            return self._result({**values, **dict(zip(cut.returned, reply.values, strict=True))}, call)

        crossing = [to_array(values[value]) for value in cut.crossing]
        return Head(engine, lambda: self.settled(finish()), crossing, assemble, returned=len(cut.returned))

    def _result(self, values: Mapping[Value, Any], call: Call) -> Any:
        leaves = [values[value] for value in self.bundle.graph.outputs]
        return unflatten(self.bundle.manifest.signature.result, like(leaves, call.leaves))
