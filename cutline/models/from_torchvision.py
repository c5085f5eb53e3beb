"""`torchvision:NAME`: classification, segmentation, video and detection models."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from torch import nn

from cutline.models import checkpoints
from cutline.models.request import Request, Source
from cutline.models.transforms import describe
from shared.errors import UnknownModel, require, suggest
from shared.preprocess import Aspect, Preprocess

_AUX_HEADS = ("AuxLogits", "aux1", "aux2", "aux_classifier")
_TRAINED_WITHOUT_EPS = {
    f"{name}_resnet50_fpn" for name in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
}
_VIDEO_FRAMES = 16
_MOST_OBLONG = 4  # a longer panorama is made smaller


def load(name: str, request: Request) -> Source:
    zoo = require("torchvision.models", "models")
    modules = {"classification": zoo} | {
        task: getattr(zoo, task) for task in ("segmentation", "video", "detection")
    }
    tasks = {known: task for task, module in modules.items() for known in zoo.list_models(module)}
    if name.lower() not in tasks:
        raise UnknownModel(f"torchvision has no model {name!r} that Cutline can load. {suggest(name, tasks)}")
    name = name.lower()
    task, published = tasks[name], zoo.get_model_weights(name).DEFAULT
    labels = list(published.meta["categories"])

    state = _download(published, request) if request.pretrained else None
    model = zoo.get_model(
        name, num_classes=request.num_classes or len(labels), **_options(name, task, published)
    )
    if task == "detection" and not name.startswith("ssd") and not name.endswith("_v2"):
        _freeze_norms(model.backbone, eps=0.0 if name in _TRAINED_WITHOUT_EPS else 1e-5)
    if state is not None:
        path = Path(published.url.rpartition("/")[2])
        state = checkpoints.renamed(model, state, path)
        if request.changes_head(len(labels)):
            own = model.state_dict()
            state.update({key: own[key] for key in checkpoints.misshapen(model, state)})
        checkpoints.fill(model, state, path)
    elif request.weights:
        state = checkpoints.read_state(model, request.weights)
        _drop_unsaved_aux_heads(model, state)
        checkpoints.fill(model, state, request.weights)

    preset, notes = published.transforms(), request.notes(len(labels))
    if request.weights and getattr(model, "transform_input", False):
        notes.append("transform_input is on, as published. If you trained without it, use file.py:factory.")
    if task == "video":
        shape = (1, 3, _VIDEO_FRAMES, *preset.crop_size)
        return Source(model, None, request.labels(labels), shape, notes=notes, task="classification")
    if task == "classification":
        return Source(model, describe(preset), request.labels(labels), notes=notes, task=task)
    if task == "segmentation":
        side = preset.resize_size[0]
        aspect = Aspect(longest=_MOST_OBLONG * side)
        preprocess = Preprocess(size=(side, side), mean=preset.mean, std=preset.std, aspect=aspect)
    else:  # a detector resizes and normalises inside its own forward
        side, stretches = model.transform.min_size[-1], model.transform.fixed_size
        aspect = Aspect(longest=_MOST_OBLONG * side if stretches else model.transform.max_size, enlarge=False)
        preprocess = Preprocess(size=(side, side), aspect=aspect)
    return Source(model, preprocess, request.labels(labels), notes=notes, task=task)


def _download(published: Any, request: Request) -> Any:
    try:
        with redirect_stdout(io.StringIO()):  # torch announces a download before it knows that it can start
            return published.get_state_dict(progress=True, check_hash=True, weights_only=True)
    except Exception as error:
        raise request.download_failed(error) from error


def _options(name: str, task: str, published: Any) -> dict[str, Any]:
    """What torchvision's builders set only when they load the published weights themselves."""
    if name in ("inception_v3", "googlenet"):
        return {"transform_input": True, "aux_logits": True, "init_weights": False}
    if name.startswith("vit_"):
        return {"image_size": published.meta["min_size"][0]}
    if task == "segmentation" and not name.startswith("lraspp"):
        return {"weights_backbone": None, "aux_loss": True}
    return {"weights_backbone": None} if task in ("segmentation", "detection") else {}


def _freeze_norms(backbone: nn.Module, eps: float) -> None:
    frozen = require("torchvision.ops", "models").FrozenBatchNorm2d
    for parent in list(backbone.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, frozen(child.num_features, eps))


def _drop_unsaved_aux_heads(model: Any, state: dict[str, Any]) -> None:
    """Auxiliary heads only help training: fine-tuning often removes them, or leaves their old class count."""
    wrong = checkpoints.misshapen(model, state)
    for head in _AUX_HEADS:
        saved = [key for key in state if key.startswith(f"{head}.")]
        if getattr(model, head, None) is not None and (not saved or wrong.keys() & saved):
            setattr(model, head, None)
            model.aux_logits = False
            for key in saved:
                del state[key]
