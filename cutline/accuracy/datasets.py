"""Reads a dataset: a folder of inputs, class folders, a CSV of labels, or a local CIFAR-10."""

from __future__ import annotations

import logging
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cutline.accuracy.classes import Classes
from cutline.files.inputs import expand, is_input, read_input
from dag.bundle.calls import Arguments
from dag.tables.sheet import Sheet
from shared.errors import BadInput, BadOption, require
from shared.media.photos import preprocessed
from shared.media.preprocess import Preprocess

_CIFAR = "cifar-10-batches-py"
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_FILE_HEADERS = ("file", "filename", "path", "filepath", "image", "image_path", "image_name", "photo")
_INDEX_HEADERS = ("class_index", "class_idx", "class_id", "label_index", "label_id")
_LABEL_HEADERS = ("label", "class", "class_name", "label_name", "category", "target")
_HELD_OUT = 0.2


@dataclass(frozen=True, eq=False)
class Sample:
    """One input of a dataset, and its class if it has one."""

    source: Path | np.ndarray  # a file, or CIFAR's pixels
    label: int | None = None  # the model's output index

    def read(self, preprocess: Preprocess | None) -> Arguments:
        if isinstance(self.source, Path):
            return read_input(self.source, preprocess)
        if preprocess is None:
            raise BadOption(
                "CIFAR-10 holds photos, but the model has no preprocessing. Give it --size, --mean and --std."
            )
        return (preprocessed(preprocess, Image.fromarray(self.source)),), {}


def read_dataset(path: Path, classes: Classes) -> list[Sample]:
    """Returns every sample with its label, or CIFAR-10's test set. The list is never empty."""
    if root := _cifar_root(path):
        return _from_cifar(root, classes, train=False)
    table = _table_at(path)
    return _from_table(table, classes) if table else _from_folders(path, classes)


def read_any_dataset(path: Path, classes: Classes | None) -> list[Sample]:
    """Returns every sample. They have labels if the data gives them and the model has `classes`."""
    if root := _cifar_root(path):
        return _from_cifar(root, classes, train=False)
    if (classes or not path.is_dir()) and not is_input(path) and (table := _table_at(path)):
        return _from_table(table, classes)
    if classes and path.is_dir() and (names := _folders_in(path)):
        if not classes.are_unrelated(names):
            return _from_folders(path, classes)
        logging.getLogger("cutline").warning(
            "The folders in %s, such as %r, are not the model's classes. To get the error too, add a labels.csv.",
            *(path, names[0]),
        )
    return [Sample(file) for file in expand([path])]


def read_training_split(path: Path, classes: Classes) -> tuple[list[Sample], list[Sample]]:
    """Returns samples to train on and others to test on: CIFAR-10's own split, or else always the same fifth."""
    samples = read_dataset(path, classes)
    if root := _cifar_root(path):
        return _from_cifar(root, classes, train=True), samples
    if len(samples) < 2:
        raise BadInput(f"{path} has one sample, so none can be held out from training. Add more.")
    random.Random(0).shuffle(samples)
    held = max(round(len(samples) * _HELD_OUT), 1)
    return samples[held:], samples[:held]


def _cifar_root(path: Path) -> Path | None:
    return path if (path / _CIFAR).is_dir() else path.parent if path.name == _CIFAR else None


def _table_at(path: Path) -> Path | None:
    return (
        next((f for f in path.iterdir() if f.name.lower() == "labels.csv"), None) if path.is_dir() else path
    )


def _folders_in(path: Path) -> list[str]:
    return sorted(f.name for f in path.iterdir() if f.is_dir() and not f.name.startswith((".", "__MACOSX")))


def _from_cifar(root: Path, classes: Classes | None, train: bool) -> list[Sample]:
    try:
        data = require("torchvision.datasets", "models").CIFAR10(root, train=train)
    except RuntimeError as error:  # torchvision checks each file's checksum before it unpickles it
        raise BadInput(f"{root / _CIFAR} is incomplete or damaged. Unpack CIFAR-10 again.") from error
    if classes is None:
        return [Sample(pixels) for pixels in data.data]
    indices = classes.of_folders(data.classes, root / _CIFAR)
    return [Sample(pixels, indices[target]) for pixels, target in zip(data.data, data.targets, strict=True)]


def _from_folders(path: Path, classes: Classes) -> list[Sample]:
    if not (names := _folders_in(path)):
        raise BadInput(f"{path} has no class folders and no labels.csv. Add either, or check the path.")
    splits = [name for name in names if name.lower() in _SPLITS]
    if len(splits) >= min(len(names), 2) and not classes.are_labels(splits):  # one "train" may be a vehicle
        raise BadInput(f"{path} holds splits, not classes. Name one, such as {path / splits[-1]}.")
    indices = classes.of_folders(names, path)
    return [
        Sample(file, index)
        for name, index in zip(names, indices, strict=True)
        for file in expand([path / name])
    ]


def _from_table(path: Path, classes: Classes | None) -> list[Sample]:
    """Reads the files that a CSV lists. Without `classes`, its other columns are ignored."""
    advice = "Start it with the line: file,class_index"
    sheet = Sheet(path, _FILE_HEADERS, advice)
    file_header = next(filter(sheet.has, _FILE_HEADERS))
    class_header = next(filter(sheet.has, _INDEX_HEADERS + _LABEL_HEADERS), None)
    if classes and class_header is None:
        raise BadInput(f"{path} has no class column. {advice}")
    if not sheet.rows:
        raise BadInput(f"{path} lists no files. Add a row for each, with its class.")
    names = [sheet.text(row, class_header or file_header) for row in sheet.rows]
    by_label = classes is not None and class_header in _LABEL_HEADERS and classes.are_labels(names)
    labels: dict[Path, int | None] = {}
    for row, name in zip(sheet.rows, names, strict=True):
        place = f"{path}, line {row.line}"
        file = path.parent / sheet.text(row, file_header).replace("\\", "/")
        if not file.is_file():
            raise BadInput(f"{place}: there is no file {file}. Fix the name, or remove the line.")
        index = classes.index(name, place, by_label) if classes else None
        if labels.setdefault(file, index) != index:
            raise BadInput(f"{place}: {file.name} already has the class {labels[file]}. Keep one of them.")
    return [Sample(file, labels[file]) for file in sorted(labels)]
