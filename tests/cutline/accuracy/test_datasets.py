import pickle

import numpy as np
import pytest
import torchvision

from cutline.accuracy.classes import Classes
from cutline.accuracy.datasets import read_any_dataset, read_dataset, read_training_split
from shared.errors import BadInput
from shared.media.preprocess import Preprocess

ANIMALS = Classes(4, ["tench, Tinca tinca", "great white shark", "crane", "crane"])


def folders(root, names):
    for name in names:
        (root / name).mkdir()
        (root / name / "a.png").touch()
    return root


def table(root, text):
    for name in ("a.png", "b.png"):
        (root / name).touch()
    (root / "labels.csv").write_bytes(text.encode())
    return root


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (ANIMALS, {"Great_White_Shark": 1, "tench": 0}),
        (Classes(2, ["dog", "cat"]), {"cat": 1, "dog": 0}),
        (Classes(11, None), {"10": 10, "2": 2}),
        (Classes(3, ["1", "10", "2"]), {"10": 1, "2": 2}),
        (ANIMALS, {"n01": 0, "n02": 1, "n03": 2, "n04": 3}),
    ],
)
def test_folders_map_by_label_then_number_then_sorted_order(tmp_path, classes, expected):
    samples = read_dataset(folders(tmp_path, expected), classes)
    assert {sample.source.parent.name: sample.label for sample in samples} == expected


@pytest.mark.parametrize(
    ("classes", "names", "message"),
    [
        (ANIMALS, ["n01440764", "n02102040"], "'n01440764' is not a class"),
        (ANIMALS, ["crane"], r"names the classes \[2, 3\]"),
        (ANIMALS, ["1", "2", "3", "4"], "4 is out of range"),
        (Classes(2, ["dog", "cat"]), ["cat", "dogs"], "Did you mean 'dog'"),
        (Classes(2, None), ["train", "val"], "splits, not classes"),
        (ANIMALS, [], "no class folders"),
    ],
)
def test_folders_that_could_be_misread_are_refused(tmp_path, classes, names, message):
    with pytest.raises(BadInput, match=message):
        read_dataset(folders(tmp_path, names), classes)


@pytest.mark.parametrize(
    ("classes", "names", "labels"),
    [
        (ANIMALS, ["monday", "tuesday"], [None, None]),
        (ANIMALS, ["2023", "2024"], [None, None]),
        (None, ["0", "1"], [None, None]),
        (ANIMALS, ["0", "1"], [0, 1]),
    ],
)
def test_folders_that_are_no_classes_give_samples_without_labels(tmp_path, warnings, classes, names, labels):
    assert [sample.label for sample in read_any_dataset(folders(tmp_path, names), classes)] == labels
    assert bool(warnings) == (classes is not None and None in labels)


def test_a_misspelt_class_is_not_taken_for_a_lack_of_labels(tmp_path):
    with pytest.raises(BadInput, match="'shark' is not a class"):
        read_any_dataset(folders(tmp_path, ["tench", "shark"]), ANIMALS)


def test_without_classes_a_table_only_lists_the_files(tmp_path):
    table(tmp_path, "file,mask\nb.png,masks/b.png")
    for path, names in ((tmp_path / "labels.csv", "b"), (tmp_path, "ab"), (tmp_path / "a.png", "a")):
        found = [(sample.source.stem, sample.label) for sample in read_any_dataset(path, None)]
        assert found == [(name, None) for name in names]


@pytest.mark.parametrize(
    "text",
    [
        "file,class_index\na.png,1\nb.png,0",
        "\ufeffMy photos;\r\n\r\nClass Index;File Name\r\n1,0;a.png\r\n;\r\n0,0; .\\b.png \r\n",
        "image\tlabel\nb.png\ttench\na.png\tGreat white shark\na.png\tgreat white shark\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    samples = read_dataset(table(tmp_path, text), ANIMALS)
    assert [(sample.source.name, sample.label) for sample in samples] == [("a.png", 1), ("b.png", 0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n", "lists no files"),
        ("a.png,1\n", "file,class_index"),
        ("file,label\na.png,4\n", "line 2: the class 4 is out of range"),
        ("file,label\na.png,-1\n", "out of range"),
        ("file,label\na.png,\n", "line 2: '' is not a class"),
        ("file,label\nc.png,1\n", "line 2: there is no file"),
        ("file,label\na.png,1\na.png,0\n", "line 3: a.png already has the class 1"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read_dataset(table(tmp_path, text), ANIMALS)


def test_real_photos_are_held_out_from_training_and_always_the_same(test_data):
    splits = [read_training_split(test_data / "photos", Classes(1000, None)) for _ in range(2)]
    (training, held), (_, again) = ([{sample.source for sample in part} for part in one] for one in splits)
    assert (len(training), len(held)) == (320, 80) and held == again and not training & held


def test_cifar_is_checked_and_keeps_its_own_split(tmp_path, monkeypatch):
    folder, names = tmp_path / "cifar-10-batches-py", list("abcdefghij")
    folder.mkdir()
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": names}))
    for label, name in enumerate(["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]):
        (folder / name).write_bytes(pickle.dumps({"data": np.full((1, 3072), 255, "u1"), "labels": [label]}))
    with pytest.raises(BadInput, match="incomplete or damaged"):
        read_dataset(tmp_path, Classes(10, None))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    training, held = read_training_split(folder, Classes(10, names[::-1]))
    assert [[sample.label for sample in part] for part in (training, held)] == [[8, 7, 6, 5, 4], [9]]
    assert held[0].read(Preprocess(size=(32, 32)))[0][0].sum() == 3072
