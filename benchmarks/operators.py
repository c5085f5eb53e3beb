"""ONNX Runtime against torch, operator by operator, on torch's own samples with special values put into them.

A sample that differs on its ordinary values is left out, since `prepare` would see that. Every operator that Cutline
trusts must be covered, and must never differ. Name some of torch's samples to try others, before you trust them.
"""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from typing import Any

import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from benchmarks.differential import Case, Finding, compare
from benchmarks.operator_cases import CASES, WRITES
from benchmarks.rig import verdict
from dag.engines.onnxruntime.operators import TRUSTED

_DTYPES = (torch.float32, torch.int64, torch.uint8, torch.bool)
_SAMPLES = 8
_OTHER_NAMES = "bool float int long byte T H mT __getitem__ __rsub__ __rmod__ norm interpolate pad unfold grid_sample zero_"
_TIED = ("sort", "argsort", "topk")  # the order of ties is not promised, so `CASES` has these by their values


def _cases_of(info: Any, dtype: torch.dtype) -> list[Case]:
    cases = []
    for sample in itertools.islice(info.sample_inputs("cpu", dtype), 300):
        parts, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        places = [index for index, part in enumerate(parts) if isinstance(part, torch.Tensor)]

        def function(
            *inputs: Any, parts: Any = parts, places: Any = places, structure: Any = structure
        ) -> Any:
            given = dict(zip(places, inputs, strict=True))
            first, args, kwargs = pytree.tree_unflatten(
                [given.get(i, one) for i, one in enumerate(parts)], structure
            )
            return info.op(first, *args, **kwargs)

        inputs = [parts[place].detach().contiguous() for place in places]
        if inputs and inputs[0].numel() > 1 and all(0 < leaf.numel() < 4000 for leaf in inputs):
            cases.append(Case(function, inputs))
    return cases[:: len(cases) // _SAMPLES + 1]


def sweep(info: Any) -> list[Finding]:
    torch.manual_seed(0)
    dtypes = [dtype for dtype in _DTYPES if dtype in info.supported_dtypes("cpu")]
    return [finding for dtype in dtypes for finding in compare(_cases_of(info, dtype)) if finding]


def main() -> None:
    warnings.simplefilter("ignore")
    # Most of a small export.
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
    wanted = set(sys.argv[1:]) or {*(name for name, _ in TRUSTED), *_OTHER_NAMES.split()} - set(_TIED)
    findings = [] if sys.argv[1:] else list(filter(None, compare(list(CASES.values())) + compare(WRITES)))
    for info in op_db:
        name = info.name.removeprefix("nn.functional.")
        if wanted & {name, name.replace(".", "_"), info.aten_name} and not name.startswith(
            ("masked.", "special.")
        ):
            findings += sweep(info)
    if sys.argv[1:]:
        print(
            *(f"{sorted(one.operators)}: {one.difference or 'equal'}" for one in findings),
            sep="\n",
        )
        return
    trusted = [finding for finding in findings if finding.operators <= TRUSTED]
    different = [finding for finding in trusted if finding.difference]
    uncovered = sorted(TRUSTED - set().union(*(finding.operators for finding in trusted)))
    print(*different, sep="\n")
    met = [
        verdict(f"{len(trusted)} samples never differ", f"{len(different)} did", not different),
        verdict(
            f"they cover all {len({name for name, _ in TRUSTED})} trusted operators",
            f"but for {uncovered}",
            not uncovered,
        ),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
