"""Loads `timm:NAME`, with or without the tag of a set of pretrained weights."""

from __future__ import annotations

from contextlib import nullcontext

from cutline.models.checkpoints import load_weights
from cutline.models.request import Request, Source
from shared.errors import UnknownModel, require, suggest


def load(name: str, request: Request) -> Source:
    timm, data = require("timm", "models"), require("timm.data", "models")
    has_tag = "." in name  # timm also takes former names, and tags that have no weights
    if not (name in timm.list_models(include_tags=True) if has_tag else timm.is_model(name)):
        known = timm.list_pretrained() if has_tag else timm.list_models()
        raise UnknownModel(f"timm has no model {name!r}. {suggest(name, known)}")
    with request.downloading() if request.pretrained else nullcontext():
        model = timm.create_model(name, pretrained=request.pretrained, num_classes=request.num_classes)
    if request.weights:
        load_weights(model, request.weights, averaged=True)  # as timm's own loader picks

    config = model.pretrained_cfg
    labels = config.get("label_names")
    if not labels and (subset := data.infer_imagenet_subset(config)):
        info = data.ImageNetInfo(subset)
        labels = [info.index_to_description(index) for index in range(info.num_classes())]
    labels, notes = request.labels(labels), request.notes(config["num_classes"])
    settings = data.resolve_model_data_config(model)
    task = "classification" if model.num_classes else "embedding"
    source = Source(model, None, labels, (1, *settings["input_size"]), notes=notes, task=task)
    source.take_photos(data.create_transform(**settings))
    return source
