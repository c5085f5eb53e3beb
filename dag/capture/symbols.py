"""Translates torch's symbolic sizes and guards into the bundle's size expressions."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from dag.graph.sizes import Expression
from dag.pytorch import private
from shared.errors import CaptureError

_SPELLINGS = {
    "+": "Add",
    "*": "Mul",
    "//": "FloorDiv CleanDiv",
    "/": "IntTrueDiv FloatTrueDiv",
    "%": "Mod PythonMod",
    "**": "Pow PowByNatural FloatPow",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "if": "Where ITE",
    "min": "Min",
    "max": "Max",
    "abs": "Abs",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "TruncToInt",
    "round": "RoundToInt",
    "float": "ToFloat",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "log2": "OpaqueUnaryFn_log2",
}
_OPERATOR_OF = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@contextmanager
def questions_asked() -> Iterator[list[Any]]:
    """Collects each condition on sizes that the model's own code branches on, as it turned out."""
    asked: list[Any] = []
    original = torch.SymBool.__bool__

    def record(condition: torch.SymBool) -> bool:
        expression, outcome = condition.node.expr, original(condition)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            asked.append(expression if outcome else sympy.Not(expression))
        return outcome

    torch.SymBool.__bool__ = record  # type: ignore[method-assign, assignment]
    try:
        yield asked
    finally:
        torch.SymBool.__bool__ = original  # type: ignore[method-assign]


class Symbols:
    """The size symbols of one export, each standing for an axis of an input."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._axis_of: dict[sympy.Symbol, list[Any]] = {}
        self._env: Any = None
        for index, fake in enumerate(inputs):
            for axis, size in enumerate(fake.shape):
                if isinstance(size, torch.SymInt):
                    self._env = size.node.shape_env
                    self._axis_of.setdefault(private.first_symbol(size), ["dim", index, axis])

    def of(self, size: Any) -> Expression | None:
        """Returns a size as an expression over the inputs' shapes, or None if it depends on the data."""
        if not isinstance(size, SYMBOLIC):
            return size
        expression = size.node.expr
        return self._translate(expression) if expression.free_symbols <= self._axis_of.keys() else None

    def guards(self) -> list[Expression]:
        """Returns every condition on the sizes that the trace assumed, with the model's own branches."""
        if self._env is None:
            return []
        assumed = [guard.expr for guard in self._env.guards]
        assumed += [check.expr for checks in self._env.deferred_runtime_asserts.values() for check in checks]
        guards = self.conditions(assumed)
        for symbol, axis in self._axis_of.items():
            if symbol in self._env.replacements:
                guards.append(["==", axis, self._translate(self._env.replace(symbol))])
            else:
                limits = self._env.var_to_range[symbol]
                guards += [[">=", axis, least] for least in sorted({1, max(int(limits.lower), 1)})]
                if isinstance(limits.upper, sympy.Integer):
                    guards.append(["<=", axis, int(limits.upper)])
        return guards

    def conditions(self, assumed: Sequence[Any]) -> list[Expression]:
        """Translates those of torch's conditions that still depend on the inputs' sizes."""
        known = (self._env.replace(guard) for guard in assumed)
        open_guards = (g for g in known if g.free_symbols and g.free_symbols <= self._axis_of.keys())
        return [self._translate(guard) for guard in dict.fromkeys(open_guards)]

    def _translate(self, term: Any) -> Expression:
        if term in self._axis_of:
            return self._axis_of[term]
        if term is sympy.true or term is sympy.false:
            return bool(term)
        if isinstance(term, sympy.Number):
            return int(term) if isinstance(term, sympy.Integer) else float(term)
        kind = type(term).__name__
        if kind not in _OPERATOR_OF:
            raise CaptureError(f"a size is computed with {kind}, which a bundle cannot store")
        return [_OPERATOR_OF[kind], *map(self._translate, term.args)]
