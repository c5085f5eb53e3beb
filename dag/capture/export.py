"""Traces a model with `torch.export` into a functional graph, and notes where hooks see its tensors."""

from __future__ import annotations

import io
import logging
import re
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import config as fx_config

from dag.bundle.manifest import ModuleCall, When
from dag.capture.example import Example, Leaves
from dag.capture.functional import functionalised
from dag.capture.recurrent import WholeRecurrence
from dag.capture.symbols import Symbols, questions_asked
from dag.graph.fields import only_fields
from dag.graph.sizes import Expression
from dag.graph.structure import Structure, flatten, tensors_in
from dag.pytorch import private
from dag.pytorch.modules import autocast, submodules, watching
from shared.errors import CaptureError, CutlineError, one_line

ROOT = "model"  # the traced model's name inside the wrapper
_MAX_GUARDS = 10  # counting only the guards that take a remainder


@dataclass
class Traced:
    program: ExportedProgram
    symbols: Symbols
    inputs: list[fx.Node]
    weights: dict[fx.Node, torch.Tensor]
    outputs: list[Any]
    result: Structure
    marks: dict[fx.Node, tuple[ModuleCall, When]]
    branches: list[Expression]  # the conditions on sizes that the model's own code tested


torch.library.define("cutline::mark", "(Tensor[] seen) -> Tensor")
torch.library.impl("cutline::mark", "cpu", lambda seen: torch.empty(()))
torch.library.register_fake("cutline::mark", lambda seen: torch.empty(()))


class _Flat(nn.Module):
    """Takes and returns flat tensors, and leaves a *mark* in the graph wherever a hook fires.

    A mark's operands are the tensors that the hook saw. After functionalisation they are exactly the
    values at that moment, in-place writes and all, so hooks are matched to values by construction. Marks
    also bracket each module call, which `nn_module_stack` fails to do inside autocast or no_grad blocks.
    """

    def __init__(self, example: Example, found: dict[str, Any]) -> None:
        super().__init__()
        self.add_module(ROOT, example.model)
        # Behind a function, because export copies and restores a module's plain attributes.
        self._context = lambda: (example, found)

    def forward(self, *leaves: torch.Tensor) -> tuple[Any, ...]:
        example, found = self._context()
        model, signature = example.model, example.signature
        watched_guards = any(isinstance(size, torch.SymInt) for leaf in leaves for size in leaf.shape[2:])
        marks: dict[tuple[ModuleCall, When], torch.Tensor] = {}

        def mark(call: ModuleCall, when: When, value: Any) -> None:
            marks[call, when] = torch.ops.cutline.mark([*tensors_in(value), leaves[0]])  # never an empty list
            if watched_guards and when == "out":
                _check_tractable(leaves[0])

        args, kwargs = example.arguments(leaves)
        casting = autocast(signature.autocast) if signature.autocast else nullcontext()
        hooks = watching(submodules(model).items(), mark)
        with hooks, WholeRecurrence(), casting, questions_asked() as asked:
            result = model(*args, **kwargs)
        outputs, found["result"] = flatten(only_fields(result, signature.outputs))
        found["marks"], found["asked"] = list(marks), asked
        return (*outputs, *marks.values())


def _check_tractable(fake: Any) -> None:
    """Gives up a trace that has many guards with remainders, as Swin's has. sympy would take many minutes on them."""
    guards = fake.fake_mode.shape_env.guards
    if len(guards) > _MAX_GUARDS and sum(map(_is_intricate, guards)) > _MAX_GUARDS:
        raise Intricate("its sizes are too intricate to leave free")


def _is_intricate(guard: Any) -> bool:
    return any(term.func.__name__.endswith("Mod") for term in sympy.preorder_traversal(guard.expr))


@contextmanager
def quietly() -> Iterator[None]:
    """Hides the graphs and advice that the exporters print, and stops them from recording stack traces."""
    # torch 2.11 has no such setting.
    before = logging.root.manager.disable, getattr(fx_config, "do_not_emit_stack_traces", False)
    logging.disable(logging.CRITICAL)
    fx_config.do_not_emit_stack_traces = True
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before[0])
        fx_config.do_not_emit_stack_traces = before[1]


def trace(example: Example, leaves: Leaves, free: Collection[tuple[int, int]]) -> Traced:
    """Traces the call with these leaves. `free` lists the (input, axis) pairs whose size may vary if the model allows."""
    found: dict[str, Any] = {}
    dims = tuple({axis: Dim.AUTO for i, axis in free if i == index} for index in range(len(leaves)))
    try:
        with quietly(), autocast(None), private.size_oblivious():
            program = torch.export.export(
                _Flat(example, found), tuple(leaves), dynamic_shapes=(dims,), strict=False
            )
            symbols = Symbols([node.meta["val"] for node in _user_inputs(program)])
            program = functionalised(program)
    except CutlineError:
        raise
    except Exception as error:  # the model's own code runs here, and may raise anything
        raise _explain(error) from error

    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise Stateful(
                f"The model writes to {str(spec.target).removeprefix(ROOT + '.')!r} during a call, even in eval mode, "
                "and a server keeps no state between calls. Pass that state in and out as a tensor."
            )
    outputs = list(program.graph.output_node().args[0])
    stored = {**program.state_dict, **program.constants}
    placeholders = program.graph.find_nodes(op="placeholder")
    weights = {
        node: stored[spec.target]
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True)
        if spec.kind != InputKind.USER_INPUT and spec.target
    }
    count = len(outputs) - len(found["marks"])
    marks = dict(zip(outputs[count:], found["marks"], strict=True))
    inputs, branches = _user_inputs(program), symbols.conditions(found["asked"])
    return Traced(program, symbols, inputs, weights, outputs[:count], found["result"], marks, branches)


class Stateful(CaptureError):
    """The model's answer depends on earlier calls or on chance, so neither capture nor replay can match it."""


class Intricate(CaptureError):
    """Tracing with free image sizes would take too long, so only the batch size can be left free."""


class ValueBranch(CaptureError):
    """The model branches on a tensor's value, so no other trace is worth trying."""


def _user_inputs(program: ExportedProgram) -> list[fx.Node]:
    names = set(program.graph_signature.user_inputs)
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def _explain(error: Exception) -> CaptureError:
    """Returns an error that names the cause of a failed export, and the innermost module that was running."""
    where = "the model"
    for frame, line in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if frame.f_code.co_name == "forward" and isinstance(owner, nn.Module) and type(owner) is not _Flat:
            where = f"{type(owner).__name__}.forward (line {line})"
    if re.search("DataDependent|data-dependent", f"{type(error).__name__} {error}"):
        return ValueBranch(f"{where} branches on a tensor's value")
    return CaptureError(f"torch.export failed in {where}: {one_line(error)}")
