from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from cutline.cli import flags, show
from dag.bundle.manifest import Meaning
from dag.bundle.tasks import task_named
from shared.errors import BadOption, require


def prepare(
    out: Annotated[
        Path, typer.Option(help="The bundle's folder. Its name is the name that it is served under.")
    ],
    model: Annotated[
        str | None, typer.Argument(help="torchvision:NAME, timm:NAME, hf:REPO or file.py:factory.")
    ] = None,
    weights: flags.Weights = None,
    num_classes: flags.NumClasses = None,
    random_weights: flags.RandomWeights = False,
    input_shape: flags.InputShape = None,
    example: Annotated[
        Path | None, typer.Option(help="A photo, .npy or .npz. Its values are not stored.")
    ] = None,
    size: flags.Size = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    labels: flags.Labels = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="What the answer means, where the model does not say: classification, multi-label, detection, "
            "segmentation, embedding or regression."
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option(help="The only fields of the result to keep, with commas between.")
    ] = None,
    depth: Annotated[int, typer.Option(help="How many levels of modules to open; -1 for all.")] = -1,
    layers: Annotated[
        Path | None, typer.Option(help="In place of MODEL: a folder of pytorchtool .pkl files.")
    ] = None,
    dag: Annotated[Path | None, typer.Option(help="The hand-written DAG for --layers.")] = None,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Unpickle --layers of any class.")] = False,
) -> None:
    """Turn a model into a bundle that can be served, checked against the original."""
    if bool(model) == bool(layers or dag) or bool(layers) != bool(dag):
        raise BadOption("Name a MODEL, or give both --layers and --dag.")
    if layers and (weights or num_classes or random_weights):
        raise BadOption(
            "The files in --layers hold their own weights, so --weights and --num-classes do not apply."
        )
    for given in (flags.model_path(model), weights, example, labels, layers, dag):
        if given and given.resolve().is_relative_to(out.resolve()):
            raise BadOption(f"{given} is inside --out, which would be replaced. Choose another folder.")
    shape, sides = flags.numbers(input_shape, "--input-shape"), flags.numbers(size, "--size")
    means, stds = flags.numbers(mean, "--mean", float), flags.numbers(std, "--std", float)
    task = None if task is None else task_named(task)

    capture = require("dag.capture.build", "prepare")
    from cutline.files.labels import read_labels
    from cutline.models.example import example_for, preprocess_for
    from cutline.models.pytorchtool import load_layers
    from cutline.models.sources import load_model

    names = read_labels(labels) if labels else None
    if layers and dag:
        source, closed = load_layers(layers, dag, trust_code)
    else:
        source, closed = (
            load_model(model or "", weights=weights, num_classes=num_classes, random_weights=random_weights),
            [],
        )
    for note in source.notes:
        show.err.print(note)
    preprocess = preprocess_for(source, size=sides, mean=means, std=stds, input_shape=shape)
    args, kwargs = example_for(source, preprocess, example, shape)
    recipe = capture.Recipe(
        depth,
        closed,
        preprocess,
        names or source.labels or (() if random_weights else None),
        source.code,
        source.notes,
        lambda step: show.err.print(f"{step} ..."),
        flags.names(outputs) or source.outputs,
        task or (None if outputs else source.task),
        public_example=example is None,
        embedding=source.embedding,
    )
    bundle = capture.build_bundle(source.model, args, kwargs, out, recipe)

    from dag.bundle.calls import describe_input

    manifest = bundle.manifest
    if notice := bundle.kind.notice(bundle.name):
        show.out.print(notice)
    elif manifest.no_onnx:
        show.out.print(f"The walker will run it, not ONNX Runtime: {manifest.no_onnx}.")
    if preprocess and preprocess.aspect and manifest.preprocess and not manifest.preprocess.aspect:
        show.out.print(
            "The model takes only some sizes, so photos are stretched to {}x{}.".format(
                *manifest.preprocess.size[::-1]
            )
        )
    if manifest.signature.outputs:
        show.out.print(f"Of the model's result, it keeps {', '.join(manifest.signature.outputs)}.")
    show.out.print(show.plain(_describe(manifest.meaning)))
    inputs = ", ".join(describe_input(manifest, index) for index in range(len(bundle.inputs)))
    show.out.print(
        f"Wrote {out}: {len(bundle.graph.layers)} layers, {len(bundle.cuts)} cuts; it takes {inputs}."
    )
    show.out.print(f"Next: cutline serve {out}{bundle.kind.serve_flags}")


def _describe(meaning: Meaning) -> str:
    if meaning.task is None:
        return "Task: unknown, so the answer is the model's tensors. --task says what they mean."
    count = meaning.classes or len(meaning.labels or ())
    noun = ("value", "values") if meaning.task == "regression" else ("class", "classes")
    line = f"Task: {meaning}" + f", {count:,} {noun[count > 1]}" * bool(count)
    if labels := meaning.labels:
        line += f" ({', '.join(labels[:3] + ['...'] * (len(labels) > 3))})"
    if grid := meaning.grid:
        line += f", in the layout of YOLO{'v5' if grid.objectness else 'v8'}"
    line += (
        f", pooled by {' and '.join(meaning.pooling)}" * bool(meaning.pooling)
        + ", normalised" * meaning.normalised
    )
    line += f", in {meaning.output}" * (meaning.output != "output" and meaning.task != "detection")
    return f"{line}." + " The model does not say so: give --task if it is wrong." * meaning.assumed
