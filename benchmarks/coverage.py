"""Split many architectures through a real server, on inputs other than the example.

Weights are seeded random except where a model is named by its Hugging Face repository. Names given as
arguments pick some of the models.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import cutline
from benchmarks.rig import print_table, verdict
from cutline.models.sources import load_model
from cutline.server_process import ServerProcess
from dag.graph.structure import flatten

# A model, and its inputs by batch.
Case = tuple[nn.Module, Callable[[int], tuple[tuple[Any, ...], dict[str, Any]]]]
CUTS = 5

CLASSIFIERS = """alexnet convnext_tiny densenet121 efficientnet_b0 googlenet inception_v3 maxvit_t
mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d
shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_32"""
SEGMENTERS = "fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large"
VIDEO = dict.fromkeys(("r3d_18", "mc3_18", "r2plus1d_18"), (8, 64, 64))
TIMM = "deit_tiny_patch16_224 mixer_s32_224 mobilenetv1_100 resnet10t lcnet_035 resmlp_12_224 pit_ti_224"


def of_shape(spec: str, *shape: int) -> Case:
    return load_model(spec, random_weights=True).model, lambda batch: ((torch.randn(batch, *shape),), {})


def detector(name: str) -> Case:
    model = load_model(f"torchvision:{name}", random_weights=True).model
    if hasattr(model, "roi_heads"):
        model.roi_heads.score_thresh = model.rpn.score_thresh = (
            0.0  # or random weights find no box to compare
        )
    return model, lambda batch: (([torch.rand(3, 300, 320 + 20 * batch) for _ in range(batch)],), {})


def text(kind: Any, repository: str) -> Case:
    def inputs(batch: int) -> Any:
        ids = torch.randint(1000, 20000, (batch, 5 + 7 * batch))
        mask = torch.ones_like(ids)
        mask[1:, -3:] = 0
        return (), {"input_ids": ids, "attention_mask": mask}

    return kind.from_pretrained(repository).eval(), inputs


def vit() -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    return model, lambda batch: ((), {"pixel_values": torch.randn(batch, 3, 224, 224)})


def whisper() -> Case:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
    return model, lambda batch: ((), {"input_features": torch.randn(batch, 80, 3000)})


class Tagger(nn.Module):
    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        self.embed, self.norm, self.out = nn.Embedding(500, 32), nn.LayerNorm(64), nn.Linear(64, 9)
        self.first, self.second = (
            kind(32, 32, batch_first=True, bidirectional=True),
            kind(64, 64, 2, batch_first=True),
        )

    def forward(self, tokens: torch.Tensor) -> Any:
        states, last = self.second(self.first(self.embed(tokens))[0])
        return self.out(self.norm(states)), last


def tagger(kind: type[nn.RNNBase]) -> Case:
    return Tagger(kind).eval(), lambda batch: ((torch.randint(500, (batch, 9 * batch)),), {})


MODELS: dict[str, Callable[[], Case]] = {
    **{
        n: partial(of_shape, f"torchvision:{n}", 3, *[299 if "inception" in n else 224] * 2)
        for n in CLASSIFIERS.split()
    },
    **{name: partial(of_shape, f"torchvision:{name}", 3, 128, 160) for name in SEGMENTERS.split()},
    **{name: partial(of_shape, f"torchvision:{name}", 3, *shape) for name, shape in VIDEO.items()},
    **{
        name: partial(detector, name)
        for name in ("fasterrcnn_mobilenet_v3_large_320_fpn", "ssdlite320_mobilenet_v3_large")
    },
    **{name: partial(of_shape, f"timm:{name}", 3, 224, 224) for name in TIMM.split()},
    "distilbert-base-uncased": partial(text, transformers.AutoModel, "distilbert/distilbert-base-uncased"),
    "distilgpt2": partial(text, transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
    "vit-base-patch16-224": vit,
    "whisper-tiny-encoder": whisper,
    "lstm": partial(tagger, nn.LSTM),
    "rnn": partial(tagger, nn.RNN),
    "gru": partial(tagger, nn.GRU),
}


def same(actual: Any, expected: Any) -> bool:
    (got, got_structure), (wanted, wanted_structure) = flatten(actual), flatten(expected)
    if got_structure != wanted_structure or not any(leaf.numel() and leaf.any() for leaf in wanted):
        return False  # an answer of nothing but zeros would prove nothing
    return all(
        a.shape == b.shape
        and a.dtype == b.dtype
        and torch.allclose(a, b, rtol=1e-3, atol=1e-3 * b.abs().max().item() if b.numel() else 0)
        for a, b in zip(got, wanted, strict=True)
    )


@torch.no_grad()
def check(name: str, folder: Path) -> tuple[list[Any], bool]:
    """Cuts are spread over the model. Fetched layers and hooks take turns, where both can run it."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    args, kwargs = inputs(1)
    started = time.perf_counter()
    bundle = cutline.prepare(model, args, folder / name, kwargs)
    print(
        f"{name}: prepared in {time.perf_counter() - started:.0f} s; {bundle.manifest.no_onnx or ''}",
        file=sys.stderr,
    )
    replayed = bundle.manifest.replay is not None
    args, kwargs = inputs(2)
    expected, matched = model(*args, **kwargs), 0
    with ServerProcess(bundle.folder, *["--trust-code"] * replayed) as server:
        connect = partial(cutline.connect, server.url, name, codec="raw", fallback=False, deadline_ms=600_000)
        with connect(model, cut="input") as split:
            hookable = split.cuts
        names = bundle.cuts[:-1]
        cuts = list(dict.fromkeys(names[step * (len(names) - 1) // (CUTS - 1)] for step in range(CUTS)))
        for number, cut in enumerate(cuts):
            with connect(model if replayed or (number % 2 and cut in hookable) else None, cut=cut) as split:
                result = split.run(*args, **kwargs)
            matched += same(result.output, expected) and not result.ran_locally
    return [name, result.engines["server"], len(bundle.cuts), f"{matched} of {len(cuts)}"], matched == len(
        cuts
    )


def main() -> None:
    transformers.logging.disable_progress_bar()
    rows, passed = [], 0
    for name in [name for name in sys.argv[1:] if name in MODELS] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["CUTLINE_HOME"] = scratch
            try:
                row, matched = check(name, Path(scratch))
            except cutline.CutlineError as error:
                row, matched = [name, "failed", "", str(error)], False
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
        passed += matched
    print_table(["Model", "Engine", "Cuts offered", "Cuts matched"], rows)
    sys.exit(not verdict("every architecture matches", f"{passed} of {len(rows)}", passed == len(rows)))


if __name__ == "__main__":
    main()
