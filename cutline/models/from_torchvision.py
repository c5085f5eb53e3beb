"""Loads `torchvision:NAME` or `NAME.TAG`, a model for classification, segmentation, video or detection."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from cutline.models import checkpoints
from cutline.models.request import Request, Source
from cutline.models.transforms import describe
from shared.errors import BadOption, UnknownModel, require, suggest
from shared.media.preprocess import Aspect, Preprocess

_AUX_HEADS = ("AuxLogits", "aux1", "aux2", "aux_classifier")
_TRAINED_WITHOUT_EPS = {
    f"{name}_resnet50_fpn" for name in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
}
_TRANSFORM_INPUT = ("inception_v3", "googlenet")
# Tags for weights whose training started from an ImageNet backbone, or from no weights.
_UNPUBLISHED = ("BACKBONE", "SCRATCH")
_VIDEO_FRAMES = 16
_MOST_OBLONG = 4  # a longer panorama is made smaller


def load(name: str, request: Request) -> Source:
    zoo = require("torchvision.models", "models")
    modules = {"classification": zoo} | {
        task: getattr(zoo, task) for task in ("segmentation", "video", "detection")
    }
    tasks = {known: task for task, module in modules.items() for known in zoo.list_models(module)}
    name, _, tag = name.lower().partition(".")
    if name not in tasks:
        raise UnknownModel(f"torchvision has no model {name!r} that Cutline can load. {suggest(name, tasks)}")
    task, sets = tasks[name], zoo.get_model_weights(name)
    tag = _tag(sets, tag.upper(), request)
    published = sets.__members__.get(tag, sets.DEFAULT)
    labels = list(published.meta["categories"])
    classes = request.num_classes or len(labels)

    model = zoo.get_model(name, num_classes=classes, **_options(name, task, published, tag))
    without_eps = name in _TRAINED_WITHOUT_EPS and tag not in _UNPUBLISHED and published.name == "COCO_V1"
    if request.pretrained:
        # torch announces a download before it knows that it can start.
        with request.downloading(), redirect_stdout(io.StringIO()):
            state = published.get_state_dict(progress=True, check_hash=True, weights_only=True)
        path = Path(published.url.rpartition("/")[2])
        state = checkpoints.renamed(model, state, path)
        if request.changes_head(len(labels)):
            own = model.state_dict()
            state.update({key: own[key] for key in checkpoints.misshapen(model, state)})
        checkpoints.fill(model, state, path)
    elif request.weights:
        state = checkpoints.read_state(model, request.weights)
        _drop_unsaved_aux_heads(model, state)
        if name.startswith("ssdlite") and any(
            "backbone." in key for key in checkpoints.misshapen(model, state)
        ):
            _widen_tail(zoo, model, classes)
        checkpoints.fill(model, state, request.weights)
        if not tag and any(key.endswith("num_batches_tracked") for key in state):
            without_eps = False  # its batch norms were not frozen, so no epsilon was taken from them
        if not tag and (without_eps or name in _TRANSFORM_INPUT):
            raise _where_from(name, published.name, request.weights)
    if task == "detection" and not name.startswith("ssd") and not name.endswith("_v2"):
        _freeze_norms(model.backbone, eps=0.0 if without_eps else 1e-5)

    preset, notes = published.transforms(), request.notes(len(labels))
    if task == "video":
        shape = (1, 3, _VIDEO_FRAMES, *preset.crop_size)
        return Source(model, None, request.labels(labels), shape, notes=notes, task="classification")
    if task == "classification":
        return Source(model, describe(preset), request.labels(labels), notes=notes, task=task)
    if task == "segmentation":
        side = preset.resize_size[0]
        aspect = Aspect(longest=_MOST_OBLONG * side)
        preprocess = Preprocess(size=(side, side), mean=preset.mean, std=preset.std, aspect=aspect)
    else:  # a detector resizes inside its own forward, and finds nothing left to do after the same resize
        side, fixed = model.transform.min_size[-1], model.transform.fixed_size
        whole = None if fixed else Aspect(longest=model.transform.max_size, enlarge=False, rounding="down")
        preprocess = Preprocess(size=(side, side), aspect=whole, resampler="torch_float", antialias=False)
    return Source(model, preprocess, request.labels(labels), notes=notes, task=task)


def _tag(sets: Any, tag: str, request: Request) -> str:
    """Returns the name of the weights that the model has or started from, which is empty if nothing says."""
    if tag in _UNPUBLISHED and request.pretrained:
        raise BadOption(f"{request.spec} says where your own training started, so it needs --weights FILE.")
    if tag and tag not in (known := [*sets.__members__, *_UNPUBLISHED]):
        raise UnknownModel(f"{request.spec} has no weights of that name. Choose from {', '.join(known)}.")
    file = request.weights and request.weights.name  # a published file has its hash in its name
    return tag or next((one.name for one in sets if one.url.endswith(f"/{file}")), "")


def _where_from(name: str, default: str, path: Path) -> BadOption:
    setting = "transform_input" if name in _TRANSFORM_INPUT else "the epsilon of its frozen batch norms"
    other = (
        "SCRATCH if from no weights" if name in _TRANSFORM_INPUT else "BACKBONE if from an ImageNet backbone"
    )
    return BadOption(
        f"Where did the training of {path} start? torchvision sets {setting} by that, and the file does not say. "
        f"Name the model torchvision:{name}.{default} if from the published weights, or torchvision:{name}.{other}."
    )


def _options(name: str, task: str, published: Any, tag: str) -> dict[str, Any]:
    """Returns the settings that torchvision's builders choose only when they load the published weights themselves."""
    if name in _TRANSFORM_INPUT:
        return {"transform_input": tag not in _UNPUBLISHED, "aux_logits": True, "init_weights": False}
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
                getattr(parent, name).load_state_dict(child.state_dict())


def _widen_tail(zoo: Any, model: Any, classes: int) -> None:
    """Gives SSDLite the wider layers that it has on an ImageNet backbone, which its builder would have to download."""
    norm, parts = partial(nn.BatchNorm2d, eps=0.001), zoo.detection.ssdlite
    model.backbone = parts.SSDLiteFeatureExtractorMobileNet(zoo.mobilenet_v3_large().features, 13, norm)
    anchors = model.anchor_generator.num_anchors_per_location()
    model.head = parts.SSDLiteHead([672, 960, 512, 256, 256, 128], anchors, classes, norm)


def _drop_unsaved_aux_heads(model: Any, state: dict[str, Any]) -> None:
    """Removes the auxiliary heads that the checkpoint does not fit. They only help training."""
    wrong = checkpoints.misshapen(model, state)
    for head in _AUX_HEADS:
        saved = [key for key in state if key.startswith(f"{head}.")]
        if getattr(model, head, None) is not None and (not saved or wrong.keys() & saved):
            setattr(model, head, None)
            model.aux_logits = False
            for key in saved:
                del state[key]
