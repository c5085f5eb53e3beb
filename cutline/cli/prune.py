"""The command `cutline prune`."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Annotated, Any

import typer

from cutline.cli import flags, show
from cutline.models.options import Loading, Preparing, model_path
from shared.errors import BadOption, require
from shared.options import Placement, build


@flags.with_options(
    Placement, Loading, Preparing, only=("device", *Loading.model_fields, "size", "mean", "std", "labels")
)
def prune(
    model: Annotated[str, typer.Argument(help="torchvision:NAME, timm:NAME, hf:REPO or file.py:factory.")],
    rate: Annotated[float, typer.Option(metavar="PERCENT", help="The share of convolution weights to zero.")],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The checkpoint to write, for prepare --weights.")
    ],
    options: dict[str, Any],
    data: Annotated[Path | None, typer.Option(help="Class folders, a labels CSV, or CIFAR-10.")] = None,
    steps: Annotated[int, typer.Option(min=0, help="Fine-tune for this many batches of --data.")] = 0,
    batch_size: Annotated[int, typer.Option(min=2, help="Samples per step.")] = 16,
    learning_rate: Annotated[float, typer.Option(help="SGD's rate at the first step.")] = 1e-3,
    as_json: flags.AsJson = False,
) -> None:
    """Zero the smallest convolution weights. Devices then download less; the model runs no faster.

    Example:
        cutline prune timm:resnet18.a1_in1k --rate 50 --out pruned.pth
    """
    if not 0 <= rate <= 100:
        raise BadOption(f"--rate is a percentage from 0 to 100, not {rate:g}.")
    if not 0 < learning_rate <= 10:
        raise BadOption(f"--learning-rate must be above 0 and at most 10, not {learning_rate:g}.")
    if steps and not data:
        raise BadOption("--steps fine-tunes on labelled data. Add --data.")
    if out.is_dir() or out.suffix.lower() == ".safetensors":
        raise BadOption(f"--out takes a PyTorch checkpoint's name, such as pruned.pth, not {out}.")
    loading, how = build(Loading, **options), build(Preparing, **options)
    show.refuse_overwrite(out, loading.weights, how.labels, data, model_path(model))
    for folder in (data, model_path(model)):
        if folder and out.exists() and out.resolve().is_relative_to(folder.resolve()):
            raise BadOption(
                f"{out} is inside the input {folder}, so it is not overwritten. Name another file."
            )

    torch = require("torch", "torch")
    from cutline.accuracy.pruning import Pruning
    from cutline.files.outputs import save
    from cutline.models.preparing import with_flags
    from cutline.models.sources import load_model
    from dag.pytorch.devices import torch_device

    source = with_flags(load_model(model, **dict(loading)), how)
    for note in source.notes:
        show.err.print(show.plain(note))
    bar = show.progress()
    pruning = Pruning(source, torch_device(options["device"]), data, steps, lambda: bar.advance(task))
    files = (sample.source for sample in pruning.training + pruning.held_out)
    show.refuse_overwrite(out, *(file for file in files if isinstance(file, Path)))
    held_out, trained = len(pruning.held_out), len(pruning.training)
    with bar:
        task = bar.add_task("Pruning", total=held_out * (3 if steps else 2) + steps, visible=bool(data))
        rows = list(pruning.stages(rate, batch_size, learning_rate))
    checkpoint = io.BytesIO()
    torch.save(source.model.cpu().state_dict(), checkpoint)
    save(out, checkpoint.getvalue())

    if as_json:
        return show.print_json({"out": str(out), "trained_on": trained, "held_out": held_out, "rows": rows})
    errors = {"top1_error": "top-1 error", "top5_error": "top-5 error"} if data else {}
    lines = (
        [row["stage"], f"{row['nonzero']:,}", f"{1 - row['nonzero'] / row['conv_weights']:.1%}"]
        + [f"{row[key]:.2%}" for key in errors]
        for row in rows
    )
    show.out.print(show.table(["model", "non-zero conv weights", "zero", *errors.values()], lines))
    if data:
        show.out.print(f"Error is on {held_out:,} samples that this run did not train on.")
    show.out.print("Zeros compress, so a device downloads less. Speed and memory stay as they were.")
    return show.out.print(show.plain(f"Next: cutline prepare {model} --weights {out} --out DIR"))
