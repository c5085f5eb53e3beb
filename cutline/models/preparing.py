"""Applies the user's flags to a loaded source, and makes its example input and its bundle."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cutline.files.inputs import PHOTO, is_arrays, read_input, refuse_address
from cutline.files.labels import read_labels
from cutline.models.options import Preparing
from cutline.models.request import Source
from cutline.models.transforms import override
from dag.bundle.calls import Arguments
from dag.bundle.reader import Bundle
from dag.values import map_leaves, to_tensor
from shared.errors import BadOption, require
from shared.media.photos import photo_array
from shared.media.preprocess import Preprocess
from shared.options import names_in

log = logging.getLogger("cutline")


def prepare_source(source: Source, how: Preparing, out: Path) -> Bundle:
    capture = require("dag.capture.build", "prepare")
    if source.no_embedding and how.task == "embedding":
        raise BadOption(f"{source.no_embedding} Prepare it without --task.")
    for note in source.notes:
        log.warning("%s", note)
    source = with_flags(source, how)
    if source.advice and not (how.size or how.mean or how.std):
        log.warning("%s", source.advice)
    args, kwargs = example_for(source, source.preprocess, how.example, how.input_shape)
    keeps_tokens = not how.outputs or "last_hidden_state" in names_in(how.outputs)
    recipe = capture.Recipe(
        how.depth,
        source.closed,
        source.preprocess,
        source.labels or (() if source.is_random else None),
        source.code,
        source.notes,
        lambda step: log.info("%s ...", step),
        names_in(how.outputs) or source.outputs,
        how.task or (None if how.outputs else source.task),
        public_example=how.example is None,
        embedding=source.embedding if keeps_tokens else None,
    )
    bundle = capture.build_bundle(source.model, args, kwargs, out, recipe)
    kept = bundle.manifest.preprocess
    if source.preprocess and source.preprocess.aspect and kept and not kept.aspect:
        log.warning("The model takes only some sizes, so photos are stretched to %dx%d.", *kept.size[::-1])
    return bundle


def with_flags(source: Source, how: Preparing) -> Source:
    """Returns the source with the preprocessing and the labels that the user's flags give it."""
    if source.unstorable and (how.size or how.mean or how.std):
        raise BadOption(
            f"--size, --mean and --std would give this model the wrong pixels. {source.unstorable}"
        )
    preprocess = None
    if not source.unstorable:
        preprocess = override(source.preprocess, how.size, how.mean, how.std, how.input_shape)
    labels = read_labels(how.labels) if how.labels else source.labels
    return replace(source, preprocess=preprocess, labels=labels)


def example_for(
    source: Source, preprocess: Preprocess | None, file: Path | None, shape: Sequence[int] | None
) -> Arguments:
    """Returns one call's arguments. They are a real photo where possible, since the planner's sizes come from them."""
    if file:
        refuse_address(file)
        if preprocess or is_arrays(file):
            return map_leaves(partial(_in_model_dtype, source.model), read_input(file, preprocess))
        cause = (
            f"An input of the shape {tuple(shape)} is no photo."
            if shape
            else "Add --size to say how large photos are."
        )
        raise BadOption(
            f"The example {file} is a photo. {source.unstorable or cause} A .npy or .npz file will do too."
        )
    if preprocess:
        image = _in_model_dtype(source.model, photo_array(preprocess, PHOTO))
        return (image.repeat(shape[0] if shape else 1, 1, 1, 1),), {}
    if source.example and not shape:
        return (), source.example
    shape = shape or source.input_shape
    if not shape:
        raise BadOption(
            "The input's shape is unknown. Give --input-shape, --size, or --example with a .npy or .npz file."
        )
    generator = torch.Generator().manual_seed(0)
    if isinstance(first := first_weighted(source.model), nn.Embedding):
        return (torch.randint(first.num_embeddings, tuple(shape), generator=generator),), {}
    return (_in_model_dtype(source.model, torch.randn(tuple(shape), generator=generator)),), {}


def first_weighted(model: nn.Module) -> nn.Module | None:
    """Returns the first module that has weights of its own, which hints at the model's input."""
    return next((module for module in model.modules() if list(module.parameters(recurse=False))), None)


def _in_model_dtype(model: nn.Module, leaf: Any) -> torch.Tensor:
    leaf = to_tensor(leaf)
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    return leaf.to(dtype) if leaf.is_floating_point() else leaf
