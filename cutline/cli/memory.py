"""The command `cutline memory`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cutline.cli import flags, show
from cutline.models.options import Loading, Preparing
from shared.errors import BadOption, require
from shared.options import build

if TYPE_CHECKING:
    from dag.profiling.memory import Memory

_DTYPES = ("float32", "float16", "bfloat16", "float64")


@flags.with_options(Loading, Preparing, only=(*Loading.model_fields, "size", "input_shape"))
def memory(
    options: dict[str, Any],
    model: Annotated[
        str, typer.Argument(help="A bundle, torchvision:NAME, timm:NAME, hf:REPO or file.py:factory.")
    ],
    batch: Annotated[
        int | None, typer.Option(min=1, help="The batch size. By default the example's.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help=f"{', '.join(_DTYPES)}. By default the model's.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Estimate weights, activations and peak memory, per layer and on each side of each cut. Nothing is run.

    Example:
        cutline memory timm:resnet50 --batch 8 --dtype float16
    """
    loading, how = build(Loading, **options), build(Preparing, **options)
    shape, sides = how.input_shape, how.size
    if shape and sides:
        raise BadOption("--size and --input-shape both set the input's size. Give only one of them.")
    if dtype not in (None, *_DTYPES):
        raise BadOption(f"Unknown --dtype {dtype!r}. Use one of {', '.join(_DTYPES)}.")
    is_bundle = Path(model).is_dir()
    if is_bundle and loading != Loading():
        raise BadOption(f"{model} is a bundle with its own weights. Drop the flags that describe others.")

    torch = require("torch", "torch")
    from cutline.models.preparing import example_for
    from cutline.models.sources import load_model
    from dag.bundle.reader import Bundle
    from dag.profiling.memory import Workload, bundle_memory, free_bytes, model_memory

    free = free_bytes()  # before the model takes its share
    workload = Workload(batch, shape, sides, getattr(torch, dtype) if dtype else None)
    if is_bundle:
        needs = bundle_memory(Bundle(Path(model)), workload)
    else:
        # Sizes do not depend on the weights' values, so none are downloaded.
        loading = loading if loading.weights else loading.model_copy(update={"random_weights": True})
        source = load_model(model, **dict(loading))
        # The example gives only the rank and dtype where the flags give the sizes.
        tiny = [1] * len(shape) if shape else (1, 3, 1, 1) if sides and not source.input_shape else None
        args, kwargs = example_for(source, None if shape else source.preprocess, None, tiny)
        needs = model_memory(source.model, args or tuple(kwargs.values())[:1], workload)
    jobs = {"inference": needs.peak_bytes, "training": needs.training_bytes}
    fits = {
        place: {"free_bytes": room} | {job: size_bytes <= room for job, size_bytes in jobs.items()}
        for place, room in free.items()
    }
    if as_json:
        show.print_json({**needs.model_dump(), "fits": fits})
    else:
        _print(needs, fits)


def _mb(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.2f}"


def _print(needs: Memory, fits: dict[str, dict[str, Any]]) -> None:
    headers = ("layer", "weights", "output", "live", "crossing", "device", "server")
    fields = [f"{name}_bytes" for name in ("weight", *headers[2:])]
    rows = ([row.layer, *(_mb(getattr(row, field)) for field in fields)] for row in needs.layers)
    show.out.print(show.table(headers, rows, "In MB. The last three columns are for a cut after the layer."))
    lines = [
        f"For {', '.join(str(tuple(shape)) for shape in needs.input_shapes)} in {needs.dtype}:",
        f"Weights: {_mb(needs.weight_bytes)} MB. Activations: {_mb(needs.activation_bytes)} MB in all, "
        f"at most {_mb(needs.peak_activation_bytes)} MB at once (at {needs.peak_layer}).",
        f"Peak: {_mb(needs.peak_bytes)} MB of tensors. The runtime and kernels' scratch space are extra.",
        f"Training: about {_mb(needs.training_bytes)} MB, if {needs.training_assumes}.",
    ]
    for place, fit in fits.items():
        verdicts = (f"{job} {'fits' if fit[job] else 'does not fit'}" for job in ("inference", "training"))
        lines.append(f"{place} has {_mb(fit['free_bytes'])} MB free: {', '.join(verdicts)}.")
    for line in lines:
        show.out.print(show.plain(line))
