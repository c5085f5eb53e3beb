"""Loads `timm:NAME`, with or without the tag of a set of pretrained weights."""

from __future__ import annotations

from typing import Any

from cutline.models.checkpoints import load_weights
from cutline.models.request import Request, Source
from shared.errors import UnknownModel, require, suggest


def load(name: str, request: Request) -> Source:
    timm, data = require("timm", "models"), require("timm.data", "models")
    known = timm.list_pretrained() if "." in name else timm.list_models()
    if name not in known and not _is_tagged(timm, name):
        raise UnknownModel(f"timm has no model {name!r}. {suggest(name, known)}")
    try:
        model = timm.create_model(name, pretrained=request.pretrained, num_classes=request.num_classes)
    except Exception as error:
        if not request.pretrained:
            raise
        raise request.download_failed(error) from error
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


def _is_tagged(timm: Any, name: str) -> bool:
    """Returns whether timm knows a name that it does not list, such as a former name or a tag with no weights."""
    return timm.is_model(name) and ("." not in name or name in timm.list_models(include_tags=True))
