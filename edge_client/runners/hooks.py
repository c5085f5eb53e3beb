"""Runs the head on the user's own model object, with hooks. The model runs only inside the user's calls."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from dag.bundle.calls import Arguments
from dag.bundle.reader import Bundle
from dag.devices import current_autocast
from dag.engines.hooks import Hooked, hidden_values
from dag.graph.cuts import Cut
from dag.graph.structure import flatten, tensors_in
from dag.planning.plan import Plan
from dag.profiling.layers import profile_model
from dag.pytorch.compare import leaf_difference
from dag.pytorch.hooks import HOOKS, hook_digests, only_hooks
from dag.pytorch.modules import device_of, evaluating, weights_digest
from dag.pytorch.paused import ForwardPass, Pause
from dag.pytorch.private import tree_map_only
from dag.pytorch.state import TensorsRead, first_difference, other_state
from dag.pytorch.tensors import to_tensors
from dag.values import copied, map_leaves, to_numpy, to_tensor
from edge_client.adapt.records import Change
from edge_client.runners.base import BundleRunner, Call, Head, Reply, Runner
from edge_client.runners.changes import Watch, caches, differing, is_within, settings_now
from edge_client.runners.checksums import Weights
from shared.arrays import Tagged
from shared.errors import BadInput, UnknownCut, WeightsMismatch, one_line, shortage
from shared.messages import Profile

log = logging.getLogger("cutline")

# Times the usual tolerance. The stored answer to the example is from some CPU, and a GPU may use TF32.
_SAME_HARDWARE, _OTHER_CPU, _GPU = 0.01, 5, 100


@contextmanager
def _blaming_input(call: Call) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError, AssertionError, TypeError, MemoryError) as error:
        shapes = [list(tensor.shape) for tensor in tensors_in(call.arguments)]
        raise shortage(error) or BadInput(
            f"The model failed on the input of shapes {shapes}: {one_line(error)}"
        ) from error


def _with_tensors(bind: Callable[[Arguments], Call], arguments: Arguments, device: str) -> Call:
    """Binds the call with tensors in place of any arrays. A call with nothing but arrays is answered with arrays."""

    def placed(array: Any) -> Any:
        return to_tensor(copied(array)).to(device)

    call = bind(tree_map_only((np.ndarray, Tagged), placed, arguments))
    only_arrays = not list(tensors_in(arguments)) and list(tensors_in(call.arguments))
    return call._replace(deliver=partial(map_leaves, to_numpy)) if only_arrays else call


class WholeModelRunner(Runner):
    """Runs the user's whole model until the server is first reached, since no cut is known before that."""

    engine = "hooks"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(device_of(model))
        self._model = model

    def bind(self, arguments: Arguments) -> Call:
        return _with_tensors(super().bind, arguments, self.device)

    def run(self, plan: Plan, call: Call, with_tail: bool) -> AbstractContextManager[Head]:
        (args, kwargs), kind = call.arguments, self.device_kind
        with _blaming_input(call), evaluating(self._model, current_autocast(kind), kind):
            return nullcontext(self.ended(self.engine, self._model(*args, **kwargs)))


class HookRunner(BundleRunner):
    """Runs the user's model up to a cut, after checking that it is still the model that the server has."""

    engine, has_own_model = "hooks", True

    def __init__(self, bundle: Bundle, model: nn.Module) -> None:
        super().__init__(bundle, device_of(model))
        self._model = model
        self._checking = threading.Lock()
        self._self_written: set[str] = set()
        self.change: Change | None = None
        self._weights_in_doubt = False
        with evaluating(model):
            self._answer = self._check_model()
            self._settings = settings_now(model)
        # A bundle with no record of hooks may hold the effect of these, so taking one away is a change too.
        self._unprepared = self._other_hooks() if bundle.manifest.hooks is not None else []
        self._follow_changes(weights_changed=False)

    def _prepared_hooks(self) -> dict[str, list[str]]:
        """Returns the digests of the hooks whose effect is in the server's answer."""
        return self.bundle.manifest.hooks or {}

    def _other_hooks(self) -> list[str]:
        ours, theirs = hook_digests(self._model), self._prepared_hooks()
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]

    def _run_example(self) -> Any:
        example, before = self.example(), settings_now(self._model)
        with _blaming_input(example):
            answer, self._moments = self._hooked.moments(example.arguments)
        self._self_written.update(differing(before, settings_now(self._model), or_rewritten=True))
        return [leaf.clone() for leaf in flatten(answer)[0]]

    def _check_model(self) -> Any:
        """Runs the example, checks the weights and the answer against the bundle, and returns the answer."""
        self._hooked = Hooked(self._model, self.bundle.manifest.signature)
        try:
            with only_hooks(self._model, self._prepared_hooks()):
                return self._checked_example()
        except (BadInput, WeightsMismatch):
            if self.bundle.manifest.hooks is not None or not self._other_hooks():
                raise
            return self._checked_example()

    def _checked_example(self) -> Any:
        """Runs the example before it checks the weights, as `prepare` does. A model may tidy its weights as it runs."""
        try:
            answer = self._run_example()
        finally:
            self._check_weights(first_difference(self.bundle.manifest.other_state, other_state(self._model)))
        self._check_answer(answer)
        return answer

    def _check_weights(self, known_to_differ: str | None = None) -> None:
        self._weights_in_doubt = True
        weights = Weights([*self._model.parameters(), *self._model.buffers()])
        if known_to_differ or weights_digest(self._model) != self.bundle.manifest.weights_digest:
            raise WeightsMismatch(
                f"This model's weights differ from those of the server's {self.bundle.name}"
                f"{f' ({known_to_differ})' if known_to_differ else ''}. "
                "Load the same checkpoint, or prepare this model and serve that."
            )
        self._weights, self._weights_in_doubt = weights, False

    def _follow_changes(self, weights_changed: bool) -> None:
        """Sets `change` if a setting or a hook differs from the server's. No example can prove that harmless."""

        def changes() -> list[str]:
            names = differing(self._settings, settings_now(self._model))
            since = [n for n in names if n not in self._unprepared and not is_within(n, self._self_written)]
            return self._other_hooks() + since

        # The snapshot comes first, so that the next call sees whatever changes during this check.
        watch = Watch(self._model, self._self_written)
        with evaluating(self._model):
            if weights_changed:
                self._check_model()
            names = changes()
            if not all(name.startswith(HOOKS) for name in names):
                with suppress(BadInput), only_hooks(self._model, self._prepared_hooks()):
                    same = not leaf_difference(self._answer, self._run_example(), _SAME_HARDWARE)
                    with TensorsRead() as read:
                        self._hooked.forward(self.example().arguments)
                    harmless = caches(self._settings, settings_now(self._model), read.ids) if same else ()
                    names = [name for name in changes() if not is_within(name, harmless)]
        self._watch = watch
        reason, before = f"The model has changed since connect ({next(iter(names), '')}).", self.change
        self.change = Change(reason, partial(self._runs_on_device, names)) if names else None
        if names and not (before and before.reason == reason):
            log.warning(
                "%s Calls that the server would get wrong run on this device until that is undone.", reason
            )

    def _runs_on_device(self, changes: list[str], key: str) -> bool:
        """Whether the changes all take effect on the device: the cut is local, or they are hooks that fire before it."""
        cut = self.bundle.cut(key)
        sites = [self.bundle.info(value).site for value in cut.head_values]
        taken = min((self._moments.get(site[:3], 0) if site else 0 for site in sites), default=0)
        last = {f"{HOOKS} {path}": moment for (path, _, _), moment in self._moments.items()}
        # A module that needs nothing of the input may end early, and still be the server's to run.
        served = {f"{HOOKS} {name.partition('@')[0]}" for name in set(self.bundle.graph.layers) - cut.device}
        early = all(last.get(name, math.inf) <= taken for name in changes)
        return cut.local or (early and not any(is_within(name, changes) for name in served))

    def _check_answer(self, answer: Any) -> None:
        """Compares the example's answer with the stored one, since equal weights do not prove equal code."""
        pairs = zip(to_tensors(self.bundle.example_outputs() or ()), answer, strict=False)
        floats = [(a, b) for a, b in pairs if getattr(a, "is_floating_point", bool)()]
        slack = _OTHER_CPU if self.device_kind == "cpu" else _GPU
        if problem := leaf_difference([a for a, _ in floats], [b for _, b in floats], slack):
            raise WeightsMismatch(
                f"This model has the weights of the server's {self.bundle.name} but answers its example "
                f"differently ({problem}). Prepare this model and serve that."
            )

    def check(self, cut: Cut) -> None:
        if hidden := hidden_values(self.bundle, cut):
            position = self.bundle.graph.position
            nearest = min(self.cuts, key=lambda name: abs(position[name] - position[hidden[0][0]]))
            raise UnknownCut(
                f"No hook can see the tensor from {hidden[0][0]!r}, which the cut {cut.name!r} sends. "
                f"Cut at {nearest!r}, or connect without model= to fetch the layers."
            )

    def bind(self, arguments: Arguments) -> Call:
        with self._checking:
            weights_changed = self._weights_in_doubt or self._watch.weights_changed()
            if weights_changed or self._watch.settings_changed():
                self._follow_changes(weights_changed)
        call = _with_tensors(super().bind, arguments, self.device)
        # Without its mask, say, the model might take another path than the one whose hooks are known.
        arguments = self.bundle.kind.arguments_of(call.arguments, call.leaves)
        return call._replace(arguments=arguments, change=self.change)

    def example(self) -> Call:
        return self._call_of([leaf.to(self.device) for leaf in to_tensors(self.bundle.example_inputs())])

    @contextmanager
    def run(self, plan: Plan, call: Call, with_tail: bool) -> Iterator[Head]:
        cut = self.bundle.cut(plan.first.cut)
        # The model may write to its input, which a redo needs as it was.
        if plan.first.trial and plan.first.device:
            call = self._call_of([leaf.clone() for leaf in call.leaves])

        def forward(pause: Pause) -> Any:
            with _blaming_input(call):
                return self._hooked.forward(call.arguments) if cut.local else self._forward(cut, call, pause)

        # The weights are read in eval mode throughout, since a model may merge some on entering it.
        with evaluating(self._model), ForwardPass(forward) as running:
            if not running.paused:
                yield self.ended(self.engine, running.value)
                return
            head = self._paused_at(cut, call, running.value, running.finish)
            with self._weights.reading(self.stays_on_caller) as written:

                def assemble(reply: Reply) -> Any:
                    if written():
                        with self._checking:
                            self._check_weights()
                    return head.assemble(reply)

                yield head._replace(assemble=assemble)

    def _forward(self, cut: Cut, call: Call, pause: Pause) -> Any:
        return self._hooked.run(self.bundle, cut, call.arguments, call.leaves, pause)

    def _paused_at(self, cut: Cut, call: Call, seen: Any, finish: Callable[[], Any]) -> Head:
        return self._head(self.engine, cut, call, seen, finish)

    def profile(self, edge: str, head: Cut, repeats: int | None = None) -> Profile:
        return profile_model(self.bundle, self._hooked, edge, self.engine, repeats)
