"""Finds what a live model's answer means, from one call in which its operators are watched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dag.bundle.labels import Labels, by_index
from dag.bundle.manifest import Meaning
from dag.bundle.tasks import Ending, Evidence, decide, task_named
from dag.graph.structure import flatten, leaf_names, tensors_in
from dag.pytorch.modules import evaluating
from dag.pytorch.outline import outline_of

# Where torchvision's detectors keep their number of classes.
_COUNTS = {"cls_score": "out_features", "classification_head": "num_classes num_columns"}


class _Endings(torch.overrides.TorchFunctionMode):
    """Follows the `Ending` of each tensor as the model runs. It needs no trace, so it works for replay too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.of = WeakIdKeyDictionary()
        self._weights = {id(weight): name for name, weight in model.named_parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        operands = list(tensors_in((args, kwargs)))
        known = [self.of[one] for one in operands if one in self.of and one.ndim] or [Ending()]
        is_mixed = name in ("cat", "stack") and len({one.operator for one in known}) > 1
        ending = known[0].then("mixture" if is_mixed else name)
        layer = next((self._weights[id(one)] for one in operands if id(one) in self._weights), ending.layer)
        for tensor in tensors_in(result):
            self.of[tensor] = ending._replace(layer=layer)
        return result


def meaning_of(
    model: nn.Module,
    call: Callable[[], Any],
    input_shape: Sequence[int],
    task: str | None,
    labels: Labels | None,
) -> Meaning:
    """Returns what the model's answer means. `call` runs the model once, and returns its result."""
    wanted, names = None if task is None else task_named(task), None if labels is None else by_index(labels)
    with evaluating(model), _Endings(model) as endings:
        result = call()
    leaves, structure = flatten(result)
    tensors = {name: leaves[i] for i, name in leaf_names(structure).items() if not leaves[i].is_quantized}
    counts = (
        getattr(module, attribute, None)
        for path, module in model.named_modules()
        for attribute in _COUNTS.get(path.rpartition(".")[2], "").split()
    )
    yolo_counts = (getattr(module, "nc", None) for module in reversed([*model.modules()]))
    widened = {name: one.float() if one.is_floating_point() else one for name, one in tensors.items()}
    seen = Evidence(
        outputs={name: tensor.to_dense().numpy(force=True) for name, tensor in widened.items()},
        endings={name: endings.of.get(tensor, Ending()) for name, tensor in tensors.items()},
        input_shape=input_shape,
        config=outline_of(model).config or {},
        listed_classes=next(filter(None, counts), None),
        head_classes=next((count for count in yolo_counts if type(count) is int), None),
    )
    return decide(seen, wanted, names)
