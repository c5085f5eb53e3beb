"""Comparing ONNX Runtime with torch on special values, through `prepare`'s exporter, rewrites and checks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn
from torch.utils import _pytree as pytree

from dag.capture.example import Example
from dag.capture.export import trace
from dag.capture.onnx_export import export_values
from dag.capture.onnx_operators import node_key
from dag.engines.onnxruntime.checks import add_checks

_TRIALS = 60
_NAN, _INF = float("nan"), float("inf")
_FINITE = [
    [0],
    [0, 1, -1],
    [-3, 2, 6, -6, 4],
    [0.5, -0.5, 1.5, 2.5, -2.5],
    [100, -100, 30],
    [1, 0.1, 0.3, -0.7],
]
_LARGE = [[67108900, 2**24 + 1, -(2**24) - 3], [2**31 + 5, 2**32, -(2**31) - 9], [2**53 + 1, 7]]
_SPECIAL: dict[str, list[list[Any]]] = {
    "float": [*_FINITE, [1e-6, -1e-6], [_NAN], [_INF], [-_INF]],
    "int": [[0], [0, 1, -1], [-3, 2, 6, -6, -7], [1000, -1000], *_LARGE],
    "byte": [[0], [0, 1], [255, 128, 127, 200]],
    "bool": [[False], [True], [True, False]],
}


class Case(NamedTuple):
    function: Callable[..., Any]
    inputs: Sequence[torch.Tensor]


class Finding(NamedTuple):
    operators: set[tuple[str, str]]
    difference: str | None


class _Cases(nn.Module):
    def __init__(self, cases: Sequence[Case]) -> None:
        super().__init__()
        self.cases = lambda: cases

    def forward(self, *leaves: torch.Tensor) -> list[Any]:
        given = iter(leaves)
        return [_run(case, list(itertools.islice(given, len(case.inputs)))) for case in self.cases()]


def _run(case: Case, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [one for one in pytree.tree_leaves(case.function(*inputs)) if isinstance(one, torch.Tensor)]


def _special(inputs: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Each kind of value in turn: in one place, in some, or everywhere, of one input or of all."""
    generator = torch.Generator().manual_seed(0)

    def draw(count: int, shape: Sequence[int] = ()) -> torch.Tensor:
        return torch.randint(count, tuple(shape), generator=generator)

    for trial in range(_TRIALS):
        chosen, changed = int(draw(len(inputs) + 1)), [leaf.clone() for leaf in inputs]
        for leaf in changed[chosen : chosen + 1] or changed:
            kind = (
                "float"
                if leaf.is_floating_point()
                else {torch.bool: "bool", torch.uint8: "byte"}.get(leaf.dtype, "int")
            )
            pool = torch.tensor(_SPECIAL[kind][trial % len(_SPECIAL[kind])]).to(leaf.dtype)
            single = torch.arange(leaf.numel()).view(leaf.shape) == draw(leaf.numel())
            places = (single, draw(2, leaf.shape) == 0, single | True)[int(draw(3))]
            leaf.copy_(torch.where(places, pool[draw(len(pool), leaf.shape)], leaf))
        yield changed


def _differs(case: Case, run: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> str | None:
    try:
        got = run(inputs)
    except Exception:  # an error is never a silent wrong answer
        return "an error" if inputs is case.inputs else None
    if got is None:  # the walker answers, which must not be needed for ordinary values
        return (
            "the walker"
            if inputs is case.inputs and all(x.isfinite().all() for x in _run(case, inputs))
            else None
        )
    try:
        expected = _run(case, [leaf.clone() for leaf in inputs])
    except (RuntimeError, IndexError, ValueError) as error:
        return f"an answer where torch says {str(error)[:60]!r}"
    for wanted, actual in zip(expected, map(torch.as_tensor, got), strict=True):
        if (wanted.shape, wanted.dtype) != (actual.shape, actual.dtype):
            return f"{actual.dtype} {list(actual.shape)}"
        same = wanted == actual
        if wanted.is_floating_point() and wanted.numel():
            sizes = (
                leaf.nan_to_num(0, 0, 0).abs().max() for leaf in (wanted, *inputs) if leaf.is_floating_point()
            )
            same = actual.isclose(wanted, rtol=1e-3, atol=2e-5 * max(1, *map(float, sizes)), equal_nan=True)
        if not same.all():
            shown = [leaf.flatten()[:6].tolist() for leaf in inputs]
            return f"{actual[~same][0].item()} for {wanted[~same][0].item()}, on {shown}"
    return None


def _runner(whole: bytes, inputs: slice, outputs: slice) -> Callable[..., Any]:
    model = ir.from_proto(onnx.load_model_from_string(whole))
    names, wanted = [value.name for value in model.graph.inputs[inputs]], list(model.graph.outputs[outputs])
    model.graph.outputs[:] = dict.fromkeys(wanted)
    part = ir.to_proto(RemoveUnusedNodesPass()(model).model)
    kept = [value for value in part.graph.input if value.name in names]
    del part.graph.input[:], part.graph.value_info[:]
    part.graph.input.extend(kept)
    checked, options = add_checks(part.graph, (), onnx.numpy_helper.to_array), ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(part.SerializeToString(), options)

    def run(leaves: Sequence[torch.Tensor]) -> list[Any] | None:
        made = session.run(None, {name: leaf.numpy() for name, leaf in zip(names, leaves, strict=True)})
        named = dict(zip((value.name for value in part.graph.output), made, strict=True))
        return None if checked and made[-1] else [named[value.name] for value in wanted]

    return run


def _operators(outputs: Sequence[torch.fx.Node]) -> set[tuple[str, str]]:
    pending, seen = list(outputs), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return set(filter(None, map(node_key, seen)))


@torch.no_grad()
def compare(cases: Sequence[Case]) -> list[Finding | None]:
    """None for a case that `prepare` would itself leave to the walker. They are exported together, which is quicker."""
    try:
        model, leaves = _Cases(cases), [leaf.clone() for case in cases for leaf in case.inputs]
        traced = trace(Example(model, leaves, {}), leaves, ())
        ends = [0, *itertools.accumulate(len(_run(case, [x.clone() for x in case.inputs])) for case in cases)]
        used = [_operators(traced.outputs[start:end]) for start, end in itertools.pairwise(ends)]
        whole = ir.to_proto(export_values(traced, traced.outputs)).SerializeToString()
    except Exception:
        half = len(cases) // 2
        return [*compare(cases[:half]), *compare(cases[half:])] if half else [None] * len(cases)
    starts, findings = [0, *itertools.accumulate(len(case.inputs) for case in cases)], []
    for index, case in enumerate(cases):
        try:
            run = _runner(whole, slice(*starts[index : index + 2]), slice(*ends[index : index + 2]))
        except Exception:
            run = None
        if run is None or _differs(case, run, case.inputs):
            findings.append(None)
        else:
            differences = (_differs(case, run, inputs) for inputs in _special(case.inputs))
            findings.append(Finding(used[index], next(filter(None, differences), None)))
    return findings
