"""Runs `prepare` from end to end: captures, writes and verifies a model, or falls back to replay."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from dag.bundle.grids import as_trained
from dag.bundle.labels import Labels
from dag.bundle.manifest import ONNX, Manifest
from dag.bundle.reader import Bundle
from dag.bundle.writer import layer_file, seal, staged, write_example
from dag.capture import probes
from dag.capture.example import Case, Example, Leaves
from dag.capture.export import Intricate, Stateful, Traced, ValueBranch, trace
from dag.capture.float32 import mark_float32
from dag.capture.history import check_history, forget_sizes
from dag.capture.keywords import find_harmless_keywords, limit_text_length
from dag.capture.lowering import Lowered, lower
from dag.capture.made_up import made_up
from dag.capture.onnx_export import write_onnx
from dag.capture.onnx_operators import resize_guards, rounds_sizes
from dag.capture.probes import Axis
from dag.capture.stock import restore_stock_layers
from dag.capture.verify import Verifier, mismatch
from dag.engines.onnxruntime import OnnxBackend
from dag.graph.fields import check_fields, only_fields
from dag.graph.sizes import holds
from dag.graph.structure import flatten
from dag.privacy.leaks import record_leaks
from dag.privacy.runs import captured_run
from dag.pytorch.hooks import hook_digests
from dag.pytorch.meaning import meaning_of
from dag.pytorch.modules import autocast, device_of, evaluating, weights_digest, weights_of
from dag.pytorch.outline import outline_of
from dag.pytorch.state import TensorsRead, other_state, preserved
from dag.pytorch.tensors import dense_copy, to_array
from dag.replay.build import write_replay_bundle
from shared.errors import BadInput, BadOption, CaptureError, CutlineError, LayerFailed, Unusual, one_line
from shared.media.preprocess import Preprocess

_PHOTO_SHAPES = ((480, 640), (1001, 333))  # a model that cannot take both gets its photos stretched


@dataclass(frozen=True)
class Recipe:
    """The options of one `prepare`."""

    depth: int = -1
    closed: Collection[str] = ()  # modules that stay one layer at any depth
    preprocess: Preprocess | None = None
    labels: Labels | None = None  # None for the publisher's, and empty for none
    code: ModuleType | None = None  # a module that the server cannot import, to be stored by value for replay
    notes: Sequence[str] = ()
    on_step: Callable[[str], None] = lambda step: None
    outputs: Sequence[str] | None = None
    task: str | None = None
    public_example: bool = False  # the example is Cutline's own, so it is stored unchanged
    embedding: Mapping[str, Any] | None = None  # the publisher's pooling, as fields of `Meaning`


def build_bundle(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], out: Path, recipe: Recipe
) -> Bundle:
    """Writes the model as a bundle in `out`, from one example call, and leaves the model as it was."""
    if recipe.depth < -1:
        raise BadOption(f"depth is -1 (open every module) or a number of levels, not {recipe.depth}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise CaptureError(
            "A TorchScript model cannot be opened or hooked. Pass the module that it was made from."
        )
    if device_of(model).type != "cpu":
        model = copy.deepcopy(model).cpu()
    example = Example(model, args, kwargs)
    if not example.leaves:
        raise BadInput("The example holds no tensor. Pass the model's inputs as a tuple, such as (images,).")
    with (
        staged(out) as folder,
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
        ExitStack() as borrowed,
    ):
        example.leaves = [dense_copy(leaf.cpu()) for leaf in example.leaves]
        for blank in (True, False):  # a lazy module has no weights before its first call
            if any(map(nn.parameter.is_lazy, weights_of(model).values())):
                example.try_run([leaf * 0 if blank else leaf for leaf in example.leaves])
        borrowed.enter_context(preserved(model))
        borrowed.enter_context(evaluating(model))
        base, case, stored = _run_example(example, recipe)
        try:
            with example.undoing():  # replay pickles the model, with whatever it remembers
                _write_captured(folder, base, example, case, stored, recipe)
        except Stateful:
            raise
        except CaptureError as error:
            recipe.on_step("Verifying cuts for replay")
            _start_afresh(folder, stored)
            write_replay_bundle(folder, base, example, case, str(error), recipe.depth, recipe.code)
    return Bundle(out)


def _first_case(example: Example, outputs: Sequence[str] | None) -> Case:
    """Runs the example, and limits its signature to the wanted `outputs`, which the result must have."""
    try:
        with example.undoing():
            whole = example.whole_result(example.leaves)
            if outputs is not None:
                check_fields(whole, outputs)
                example.signature.outputs = list(outputs)
            return Case(example.leaves, example.answer_in(whole))
    except CutlineError:
        raise
    except Exception as error:
        shapes = [tuple(leaf.shape) for leaf in example.leaves]
        raise BadInput(
            f"The model itself fails on the example of shape {shapes}: {one_line(error).rstrip('.')}. "
            "Give an example that it takes."
        ) from error


def _run_example(example: Example, recipe: Recipe) -> tuple[Manifest, Case, Case]:
    """Checks that the model always gives one answer.

    Returns the part of the manifest that capture and replay have in common, the real example and the one to store.
    """
    model, signature = example.model, example.signature
    before, outline, preprocess = other_state(model), outline_of(model), recipe.preprocess
    case = _first_case(example, recipe.outputs)
    check_history(example, case)

    def call() -> Any:
        return only_fields(example.whole_result(example.leaves), signature.outputs)

    with example.undoing():
        meaning = meaning_of(model, call, example.leaves[0].shape, recipe.task, recipe.labels)
    if meaning.grid:
        preprocess = as_trained(preprocess, meaning.grid)
    if meaning.task == "embedding":
        meaning = meaning.model_copy(update=recipe.embedding)
    with example.undoing(), TensorsRead() as read:
        example.try_run(probes.varied(example.leaves, seed=1))
    leaves = example.leaves if recipe.public_example else made_up(example, outline)
    # This call is not undone, so the digests below see any weights that the model tidies as it runs.
    with read:
        stored = example.run(leaves)
    after = other_state(model, read)
    manifest = Manifest(
        weights_digest=weights_digest(model),
        other_state={name: sketch for name, sketch in after.items() if before.get(name) == sketch},
        hooks=hook_digests(model),
        signature=signature,
        nodes={},
        preprocess=preprocess,
        meaning=meaning,
        notes=list(recipe.notes),
        outline=outline,
    )
    return manifest, case, stored


def _attempts(example: Example) -> Iterator[tuple[Leaves, list[Axis]]]:
    """Yields inputs to trace and their free axes, from the most general capture to the example's sizes alone."""
    given, wide = example.leaves, probes.widened(example)
    batched = [[*w.shape[:1], *e.shape[1:]] for w, e in zip(wide, given, strict=True)]
    tried = []
    for leaves, axes in ((wide, None), (given, None), (probes.resized(given, batched), 1), (given, 0)):
        shapes = probes.shapes_of(leaves)
        free = [(i, axis) for i, shape in enumerate(shapes) for axis, n in enumerate(shape[:axes]) if n > 1]
        if (shapes, free) not in tried:
            tried.append((shapes, free))
            yield leaves, free


def _write_captured(
    folder: Path, base: Manifest, example: Example, case: Case, stored: Case, recipe: Recipe
) -> None:
    """Writes the first attempt that verifies, and raises CaptureError if none does."""
    failure, intricate = None, False
    for leaves, free in _attempts(example):
        if intricate and any(axis > 1 for _, axis in free):
            continue
        _start_afresh(folder, stored)
        try:
            recipe.on_step("Tracing")
            forget_sizes(example)
            return _write_attempt(folder, base, example, case, trace(example, leaves, free), leaves, recipe)
        except (Stateful, ValueBranch):
            raise
        except (CaptureError, LayerFailed) as error:
            failure, intricate = str(error), intricate or isinstance(error, Intricate)
    raise CaptureError(failure)


def _write_attempt(
    folder: Path, base: Manifest, example: Example, case: Case, traced: Traced, leaves: Leaves, recipe: Recipe
) -> None:
    lowered = lower(traced, example.model, recipe.depth, recipe.closed)
    manifest = base.model_copy(update={"nodes": lowered.nodes}, deep=True)
    manifest.signature.guards, manifest.signature.result = traced.symbols.guards(), traced.result
    programs = {name: layer.program for name, layer in lowered.layers.items()}

    recipe.on_step("Writing layers")
    (folder / "layers").mkdir()
    taken: set[str] = set()
    layers = restore_stock_layers(example.model, lowered, leaves)
    mark_float32(layers, example, lowered, leaves)
    for name, layer in layers.items():
        node = manifest.nodes[name]
        node.file = layer_file(name, taken)
        node.weight_bytes = sum(weight.nbytes for weight in weights_of(layer).values())
        torch.save(layer, folder / node.file)
    lowered.layers.clear()
    layers.clear()
    bundle = seal(folder, lowered.graph, manifest, programs)

    recipe.on_step("Checking against the model")
    verifier = Verifier(bundle, example)
    verifier.check(traced.branches, lowered.keeps_batch)
    find_harmless_keywords(bundle.manifest.signature, example, case)
    limit_text_length(bundle.manifest.signature, example)
    _stretch_photos_if_needed(bundle.manifest, probes.shapes_of(case.leaves))

    recipe.on_step("Measuring what each cut hides")
    record_leaks(bundle.manifest, bundle.graph, captured_run(bundle), case.leaves)

    recipe.on_step("Exporting to ONNX")
    bundle.manifest.no_onnx = _add_onnx(bundle, traced, lowered, verifier.cases, programs)
    if bundle.manifest.no_onnx:
        (folder / ONNX).unlink(missing_ok=True)
    seal(folder, lowered.graph, bundle.manifest, programs)


def _stretch_photos_if_needed(manifest: Manifest, shapes: list[list[int]]) -> None:
    """Makes photos take the example's size, where the captured graph cannot take them in their own shapes."""
    if (preprocess := manifest.preprocess) and preprocess.aspect:
        rank = len(shapes[0])
        for height, width in starmap(preprocess.resized, _PHOTO_SHAPES):
            taken = probes.shapes_with(manifest, shapes, {(0, rank - 2): height, (0, rank - 1): width})
            if not taken or taken[0][-2:] != [height, width]:
                stretched = {"aspect": None, "size": tuple(shapes[0][-2:])}
                manifest.preprocess = preprocess.model_copy(update=stretched)


def _add_onnx(
    bundle: Bundle, traced: Traced, lowered: Lowered, cases: list[Case], programs: dict[str, str]
) -> str | None:
    """Writes the ONNX graph and checks it on every case. Returns the reason if it cannot be used."""
    try:
        earlier_guards, rounds = traced.symbols.guards(), rounds_sizes(traced)
        nonempty = resize_guards(traced)
        with autocast(None):
            write_onnx(bundle, traced, lowered)
        later_guards = traced.symbols.guards() + nonempty
        sealed = seal(bundle.folder, lowered.graph, bundle.manifest, programs)
        whole = OnnxBackend(sealed).unchecked_part(bundle.inputs, bundle.graph.outputs, "float32")
    except Exception as error:  # the exporter and the runtime fail in many ways, and the walker remains
        return one_line(error).rstrip(".")
    # The export may assume more of the sizes than the trace did, such as the window of an adaptive pool.
    manifest, example = bundle.manifest, probes.shapes_of(cases[0].leaves)
    assumed = probes.admitting_ones([guard for guard in later_guards if guard not in earlier_guards], example)
    fixed = [["==", ["dim", i, axis], example[i][axis]] for i, axis in probes.free_axes(manifest) if axis]
    problem = "the exporter fixes a size that the example does not have"
    for guards in [assumed] * (not rounds) + [assumed + fixed]:
        admitted = [case for case in cases if all(holds(g, probes.shapes_of(case.leaves)) for g in guards)]
        if admitted and admitted[0] is cases[0]:
            first, *others = (mismatch(bundle, whole, case) for case in admitted)
            found = first or next((one for one in others if one not in (None, Unusual.why)), None)
            if found is None:
                manifest.onnx_guards = guards
                return None
            problem = f"it differs from the model there ({found})"
    return problem


def _start_afresh(folder: Path, stored: Case) -> None:
    """Leaves nothing in the folder but the stored example."""
    shutil.rmtree(folder)
    folder.mkdir()
    write_example(folder, map(to_array, stored.leaves), list(map(to_array, flatten(stored.answer)[0])))
