"""Reads a calibration's samples from files, arrays or a DataLoader."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cutline.files.inputs import read_samples
from dag.bundle.calls import as_example_takes, bind
from dag.bundle.reader import Bundle
from dag.values import to_tensor
from shared.errors import BadInput
from shared.media.photos import photo_array

Named = dict[str, Any]  # arrays, by the names of the model's inputs


def samples_from(bundle: Bundle, given: Any, at_most: int) -> list[list[torch.Tensor]]:
    """Returns each sample as one call's tensors. It picks evenly from a folder or a stack, and otherwise the first."""
    is_one = isinstance(given, str | os.PathLike | Mapping | np.ndarray | torch.Tensor | Image.Image)
    if not (is_one or hasattr(given, "__iter__") or hasattr(given, "__getitem__")):
        raise BadInput(f"The samples are a {type(given).__name__}. Give a folder, arrays or a DataLoader.")
    batches = (named for item in ([given] if is_one else given) for named in _batches(bundle, item, at_most))
    rows = itertools.islice((row for named in batches for row in _rows(bundle, named, at_most)), at_most)
    manifest = bundle.manifest
    samples = [list(map(to_tensor, bind(manifest, *as_example_takes(manifest, (), row)))) for row in rows]
    if not samples:
        raise BadInput("There are no samples. Give several hundred typical inputs.")
    return samples


def _batches(bundle: Bundle, item: Any, at_most: int) -> Iterator[Named]:
    """Yields an item's batches as named arrays. Whatever else it holds, such as a DataLoader's labels, is left out."""
    names, preprocess = bundle.manifest.signature.names, bundle.manifest.preprocess
    if isinstance(item, str | os.PathLike):
        for args, kwargs in read_samples(Path(item), preprocess, at_most):
            yield from _batches(bundle, dict(zip(names, args, strict=False)) | kwargs, at_most)
        return
    if not isinstance(item, Mapping):
        item = dict(zip(names, item if isinstance(item, list | tuple) else [item], strict=False))
    if missing := [name for name in names if name not in item]:
        raise BadInput(
            f"A sample lacks {missing[0]!r}. The model takes {names}, and the sample has {list(item)[:20]}."
        )
    first = item[names[0]]
    if len(names) == 1 and isinstance(
        first, list | tuple
    ):  # a detector's loader lists pictures of several sizes
        yield from (named for one in first for named in _batches(bundle, one, at_most))
    elif isinstance(first, Image.Image):
        yield {names[0]: photo_array(preprocess, first)}
    else:
        yield {name: _as_array(name, item[name]) for name in names}


def _as_array(name: str, value: Any) -> np.ndarray:
    """Returns the value as an array. A tensor is copied, since a loader may fill the same memory again."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).copy()
    if not isinstance(value, np.ndarray):
        raise BadInput(f"A sample's {name!r} is a {type(value).__name__}. Give a tensor or an array.")
    return value


def _rows(bundle: Bundle, named: Named, at_most: int) -> Iterator[Named]:
    """Splits a batch or a stack into at most so many single calls. Anything else is yielded whole."""
    first, takes = next(iter(named.values())), bundle.info(bundle.inputs[0]).shape
    count = len(first) if first.ndim else 0
    is_stack = first.ndim == len(takes) + 1
    step = takes[0] if takes and isinstance(takes[0], int) and not is_stack else 1
    has_batch = bool(takes) and (
        isinstance(takes[0], int)
        or bundle.by_row(bundle.graph.outputs)
        or len(bundle.example_inputs()[0]) == 1
    )
    is_even = all(one.shape[:1] == (count,) for one in named.values())
    if not (is_even and count >= step and (is_stack or (has_batch and first.ndim == len(takes)))):
        yield named
        return
    for start in np.linspace(0, count // step - 1, min(count // step, at_most)).round().astype(int) * step:
        yield {
            name: np.array(one[start] if is_stack else one[start : start + step])
            for name, one in named.items()
        }
