"""The command `cutline prepare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags, show
from cutline.models.options import Loading, Preparing, model_path
from dag.bundle.manifest import Meaning
from shared.errors import BadOption, require
from shared.options import build


@flags.with_options(Loading, Preparing)
def prepare(
    options: dict[str, Any],
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="The bundle's folder. Its name is the name that it is served under."
        ),
    ],
    model: Annotated[
        str | None, typer.Argument(help="torchvision:NAME, timm:NAME, hf:REPO or file.py:factory.")
    ] = None,
    layers: Annotated[
        Path | None, typer.Option(help="In place of MODEL: a folder of pytorchtool .pkl files.")
    ] = None,
    dag: Annotated[Path | None, typer.Option(help="The hand-written DAG for --layers.")] = None,
    trust_code: Annotated[bool, typer.Option("--trust-code", help="Unpickle --layers of any class.")] = False,
) -> None:
    """Turn a model into a bundle that can be served, checked against the original.

    Example:
        cutline prepare timm:resnet18.a1_in1k --out bundles/resnet18
        cutline prepare net.py:build --weights best.pt --size 224 --labels classes.txt --out bundles/net
    """
    if bool(model) == bool(layers or dag) or bool(layers) != bool(dag):
        lacks = f"--{'layers' if layers else 'dag'} needs --{'dag' if layers else 'layers'} too."
        raise BadOption(
            lacks if not model and (layers or dag) else "Name either a MODEL, or both --layers and --dag."
        )
    loading, how = build(Loading, **options), build(Preparing, **options)
    if layers and loading != Loading():
        raise BadOption(
            "The files in --layers hold their own weights, so --weights and --num-classes do not apply."
        )
    for given in (model_path(model), loading.weights, how.example, how.labels, layers, dag):
        if given and given.resolve().is_relative_to(out.resolve()):
            raise BadOption(f"{given} is inside --out, which would be replaced. Choose another folder.")

    require("dag.capture.build", "prepare")
    from cutline.models.preparing import prepare_source
    from cutline.models.pytorchtool import load_layers
    from cutline.models.sources import load_model
    from dag.bundle.calls import describe_input

    source = (
        load_layers(layers, dag, trust_code) if layers and dag else load_model(model or "", **dict(loading))
    )
    bundle = prepare_source(source, how, out)
    manifest = bundle.manifest
    if notice := bundle.kind.notice(bundle.name):
        show.out.print(notice)
    elif manifest.no_onnx:
        show.out.print(f"The walker will run it, not ONNX Runtime: {manifest.no_onnx}.")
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
        between = "; " if "," in "".join(labels[:3]) else ", "
        line += f" ({between.join(labels[:3] + ['...'] * (len(labels) > 3))})"
    if grid := meaning.grid:
        layout = "an end-to-end head" if grid.end_to_end else "YOLOv5" if grid.objectness else "YOLOv8"
        line += f", in the layout of {layout}"
    line += (
        f", pooled by {' and '.join(meaning.pooling)}" * bool(meaning.pooling)
        + ", normalised" * meaning.normalised
    )
    line += f", in {meaning.output}" * (meaning.output != "output" and meaning.task != "detection")
    return f"{line}." + " The model does not say so: give --task if it is wrong." * meaning.assumed
