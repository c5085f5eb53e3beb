import pytest

from cutline.files.labels import read_labels
from shared.errors import BadInput

LABELS = ["tench, Tinca tinca", "金鱼", "white shark"]


def read(tmp_path, text, name="labels.txt", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_labels(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "tench, Tinca tinca\n金鱼\nwhite shark",
        "\ufefftench, Tinca tinca \r\n\r\n金鱼\r\nwhite\xa0shark\r\n\r\n",
        "0 tench, Tinca tinca\n1 金鱼\n2 white shark\n",
        "2: white shark\n0: tench, Tinca tinca\n1\uff1a金鱼\n",
        'index,label\n0,"tench, Tinca tinca"\n1,金鱼\n2,white shark\n',
        "2024 classes;;\n;;\nNr;Name;\n0;tench, Tinca tinca;\n1;金鱼;\n2;white shark;\n",
        "label\tid\n金鱼\t1\ntench, Tinca tinca\t0\nwhite shark\t2\n",
        'wnid,name,index\nn1,"tench, Tinca tinca",0\nn2,金鱼,1\nn3,white shark,2\n',
        ',id,name\n0,0,"tench, Tinca tinca"\n1,1,金鱼\n2,2,white shark\n',
        ',id,name\n0,2,white shark\n1,0,"tench, Tinca tinca"\n2,1,金鱼\n',
        ',wnid,name\n2,n3,white shark\n0,n1,"tench, Tinca tinca"\n1,n2,金鱼\n',
        ',name\n0,"tench, Tinca tinca"\n1,金鱼\n2,white shark\n',
        ',0\n0,"tench, Tinca tinca"\n1,金鱼\n2,white shark\n',
        "Name;Family;Photos\r\ntench, Tinca tinca;carp;120\r\n金鱼;carp;98\r\nwhite shark;shark;7\r\n",
        "0,tench, Tinca tinca\n1,金鱼\n2,white shark\n",
        '["tench, Tinca tinca", "金鱼", "white shark"]',
        '{"1": ["n2", "金鱼"], "0": ["n1", "tench, Tinca tinca"], "2": ["n3", "white shark"]}',
        '{"金鱼": 1, "tench, Tinca tinca": 0, "white shark": 2}',
        '{"id2label": {"0": "tench, Tinca tinca", "1": "金鱼", "2": "white shark"}}',
        "{0: 'tench, Tinca tinca',\n 1: '金鱼',\n 2: 'white shark'}",
    ],
)
def test_every_layout_gives_the_same_labels(tmp_path, text):
    assert read(tmp_path, text) == LABELS


@pytest.mark.parametrize(
    "labels",
    [
        ["0", "1", "2"],
        ["20 km/h", "30 km/h", "stop"],
        ["0 stars", "1 star", "2 stars"],
        ["1 star", "2 stars", "3 stars"],
        ["0:00", "1:00", "2:30"],
        ["0 km/h", "10 km/h"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["level 0", "level 1"],
        ["Boeing 737", "A 320"],
        ["[UNK]"],
    ],
)
def test_numbers_inside_labels_are_kept(tmp_path, labels):
    assert read(tmp_path, "\n".join(labels)) == labels


def test_gaps_in_a_numbered_list_may_share_a_name(tmp_path):
    assert read(tmp_path, "0 N/A\n1 person\n2 N/A\n3 car\n4 N/A") == ["N/A", "person", "N/A", "car", "N/A"]


def test_a_one_column_table_loses_its_header(tmp_path):
    assert read(tmp_path, 'label\n"a, b"\nc\n', "labels.csv") == ["a, b", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there are none"),
        ("1,cat\n2,dog\n", "start at 1"),
        ("0,cat\n2,dog\n", "index 1 is missing"),
        ("0,cat\n0,dog\n", "index 0 is both"),
        ("0,cat\n1,\n2,dog\n", "line 2"),
        ("index,label\n0,\n1,\n", "no row under the header"),
        ("a,b,c\n0,n1,cat\n1,n2,dog\n", "more than two columns"),
        ("0,cat,animal\n1,oak,plant\n", "more than two columns"),
        ("0, cat, animal\n1, oak, plant\n", "more than two columns"),
        ("0,cat,rare\n1,oak,\n2,dog,\n", "more than two columns"),
        ("cat,animal,0\noak,plant,1\n", "more than two columns"),
        ("0,0,cat\n1,1,dog\n", "more than two columns"),
        (",label,name\n0,n1,cat\n1,n2,dog\n", "more than two columns"),
        ("cat,animal\noak,plant\n", "several columns"),
        ("0 people\n1 person\n2 people\n", "an index or a part of the label"),
        ("0 errors\n1 warning\n2 failures\n", "an index or a part of the label"),
        ("code,name\n5,cat\n3,dog\n4,oak\n", "'code' may hold the indices"),
        ("name,is_animal\ncat,1\nrose,0\n", "'is_animal' may hold the indices"),
        ("0 cat 120\n1 dog 98\n", "an index or a part of the label"),
        ("0 0 cat\n1 1 dog\n", "an index or a part of the label"),
        ("0 to 9 years\n10 to 19 years\n", "numbers belong to the labels"),
        ('{"0": ["cat", "animal"]}', "no single name"),
        ('["cat", "dog"', "line 1"),
        ('{"cat": 0, "cat": 1}', "twice"),
        ('{"cat": "dog"}', "another shape"),
    ],
)
def test_an_ambiguous_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=rf"labels.csv.*{message}"):
        read(tmp_path, text, "labels.csv")


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(BadInput, match="Save the file as UTF-8"):
        read(tmp_path, "金鱼\ncat\n", encoding=encoding)
