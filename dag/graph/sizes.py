"""Sizes and guards as JSON expressions over the shapes of the model's inputs.

An expression is a number, `["dim", input, axis]`, or `[operator, operand, ...]`. Because every size follows
from the inputs' shapes, no integer has to cross a cut: each end works out the ones that it needs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

Expression = Any
Shapes = Sequence[Sequence[int]]

_INFIX: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "//": operator.floordiv,
    "/": operator.truediv,
    "%": operator.mod,
    "**": lambda base, power: base**power if abs(power) <= 64 else math.pow(base, power),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **_INFIX,
    "not": operator.not_,
    "if": lambda condition, then, otherwise: then if condition else otherwise,
    "min": min,
    "max": max,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": float,
    "sqrt": math.sqrt,
    "log2": math.log2,
}


def evaluate(expression: Expression, shapes: Shapes) -> Any:
    if not isinstance(expression, list):
        return expression
    head, *operands = expression
    if head == "dim":
        return shapes[operands[0]][operands[1]]
    return OPERATORS[head](*(evaluate(operand, shapes) for operand in operands))


def holds(guard: Expression, shapes: Shapes) -> bool:
    """Whether a guard is true for inputs of these shapes. One that cannot be computed is false."""
    try:
        return bool(evaluate(guard, shapes))
    except (ArithmeticError, ValueError):
        return False


def describe(expression: Expression, input_names: Sequence[str]) -> str:
    """Returns an expression as text for an error message."""
    if not isinstance(expression, list):
        return str(expression)
    head, *operands = expression
    if head == "dim":
        return f"{input_names[operands[0]]}.shape[{operands[1]}]"
    parts = [describe(operand, input_names) for operand in operands]
    return f"({f' {head} '.join(parts)})" if head in _INFIX else f"{head}({', '.join(parts)})"


def dims_in(expression: Expression) -> set[tuple[int, int]]:
    """Returns the (input, axis) pairs that an expression reads."""
    if not isinstance(expression, list):
        return set()
    if expression[0] == "dim":
        return {(expression[1], expression[2])}
    return set().union(*map(dims_in, expression[1:]))
