"""Reads class names from a list, a table or JSON."""

from __future__ import annotations

import ast
import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shared.errors import BadInput, one_line
from shared.text import read_text

Lines = dict[int, str]  # those that are not empty, by their number in the file

_DELIMITERS = "\t;,|"
_MARK = "[\t,;|:=\uff0c\uff1a\uff1b\u3001]"  # with the Chinese comma, colon, semicolon and list comma
_INDEX = r"""["']?(?P<index>-?\d{1,9})(?:\.0+)?["']?"""
_NUMBERED = (
    re.compile(rf"(?!\d+:\d\d$){_INDEX}(?: *(?P<mark>{_MARK})|[.)]?\s+(?:- )?|[.)](?=\D))\s*(?P<label>.+)"),
    re.compile(rf"(?!\d+:\d\d$)(?P<label>.+?)(?: *(?P<mark>{_MARK})|\s)\s*{_INDEX}"),
)
_CODE = re.compile(r"[a-z]?\d+|/\w/\w+")  # WordNet's n01440764, or Open Images' /m/01yrx
_INDEX_TITLE = re.compile(r"((class|label|category)[ _]?)?(index|idx|id)|序号|编号|索引", re.I)
_LABEL_TITLE = re.compile(
    r"((class|label|category|display)[ _]?)?names?|labels?|class(es)?|category|标签|类别|名称", re.I
)


def read_labels(path: Path) -> list[str]:
    """Returns the file's labels, in the order of the model's output indices."""
    text, suffix = read_text(path, "list of labels").replace("\xa0", " "), path.suffix.lower()
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if re.search(r'[^\s,;"]', line)}
    try:
        if suffix == ".json" or re.match(r"""\s*(\{|\[\s*["'\[{])""", text):
            return _in_order(_from_json(text))
        return _in_order(
            _under_header(lines) or _numbered(lines) or _listed(lines, suffix in (".csv", ".tsv"))
        )
    except (ValueError, csv.Error) as error:
        raise BadInput(f"Cannot use the labels in {path}: {one_line(error)}.") from error


def _in_order(entries: Iterable[tuple[int, str]]) -> list[str]:
    labels: dict[int, str] = {}
    for index, label in entries:
        if index in labels:
            raise ValueError(f"index {index} is both {labels[index]!r} and {label!r}. Keep one of them")
        if not label:
            raise ValueError(f"index {index} has no label. Give it one")
        labels[index] = label
    if not labels:
        raise ValueError("there are none. Write one label per line")
    for gap in (index for index in range(len(labels)) if index not in labels):
        fault = f"index {gap} is missing" if min(labels) == 0 else f"the indices start at {min(labels)}"
        raise ValueError(
            f"{fault}. Number every class from 0 or, if the numbers belong to the labels, write a JSON list"
        )
    return [labels[index] for index in range(len(labels))]


def _from_json(text: str) -> list[tuple[int, str]]:
    try:
        data = json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        try:
            data = ast.literal_eval(text.strip())  # ImageNet's list goes around as a Python dict
        except (SyntaxError, ValueError, TypeError):
            raise ValueError(f"the JSON breaks at line {error.lineno} ({error.msg}). Fix it there") from error
    if isinstance(data, dict):
        nests = (data.get(key) for key in ("id2label", "labels", "classes", "names"))
        data = next((nest for nest in nests if isinstance(nest, dict | list)), data)
    if isinstance(data, list) and all(isinstance(item, str | int) for item in data):
        return list(enumerate(map(_name, data)))
    if isinstance(data, dict):
        by_key, by_value = list(data.items()), [(index, label) for label, index in data.items()]
        # ImageFolder's class_to_idx has digits for keys where the folders do, so whole numbers come first.
        for pairs in [by_value] if all(type(index) is int for index in data.values()) else [by_key, by_value]:
            if all(str(index).strip().isdecimal() for index, _ in pairs):
                return [(int(index), _name(label)) for index, label in pairs]
    raise ValueError('the JSON has another shape. Write ["cat", "dog"], {"0": "cat"} or {"cat": 0}')


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    for key in (key for key, value in pairs if data[key] != value):
        raise ValueError(f"the key {key!r} comes twice. Keep one of them")
    return data


def _name(value: Any) -> str:
    names = [item for item in value if not _CODE.fullmatch(str(item))] if isinstance(value, list) else [value]
    if len(names := names or value[-1:]) != 1 or not isinstance(names[0], str | int):
        raise ValueError(f"{value!r} has no single name. Keep only the label, as a string")
    return str(names[0]).strip()


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.rstrip(delimiter + " ")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _under_header(lines: Lines) -> list[tuple[int, str]]:
    """Returns the indices and labels of a table whose header names the labels' column, or else nothing."""
    for start, delimiter in ((number, one) for number in list(lines)[:10] for one in _DELIMITERS):
        titles = _cells(lines[start], delimiter)
        named = [column for column, title in enumerate(titles) if _LABEL_TITLE.fullmatch(title)]
        if len(titles) < 2 or len(named) != 1:
            continue
        rows = {number: _cells(line, delimiter) for number, line in lines.items() if number > start}
        if not any(len(cells) > named[0] for cells in rows.values()):
            raise ValueError(f"no row under the header {lines[start]!r} has a label. Fill them in")
        columns = [["".join(cells[at : at + 1]) for cells in rows.values()] for at in range(len(titles))]
        if len(titles) == 2 and named == [1]:  # so a label may hold the delimiter, without quotes
            columns[1] = [
                _unquoted(lines[number].partition(delimiter)[2].strip(delimiter + " ")) for number in rows
            ]
        indices = _index_column(titles, columns, named[0])
        for (number, cells), index in zip(rows.items(), indices, strict=True):
            if index is None or (len(cells) > len(titles) and (named != [1] or len(titles) > 2)):
                raise ValueError(
                    f"line {number} ({lines[number]!r}) does not fit the header. Fix or remove it"
                )
        return list(zip(map(int, map(str, indices)), columns[named[0]], strict=True))
    return []


def _index_column(titles: list[str], columns: list[list[str]], label: int) -> list[int | None]:
    """Returns the rows' indices: the column so headed, a first column that counts from 0 or 1, or the rows' order."""
    numbers = [
        [int(found["index"]) if (found := re.fullmatch(_INDEX, cell)) else None for cell in one]
        for one in columns
    ]
    order: list[int | None] = list(range(len(columns[0])))
    for title, column in zip(titles, numbers, strict=True):
        if _INDEX_TITLE.fullmatch(title):
            return column
    if label and {0, 1} & {*numbers[0]}:
        return numbers[0]
    for at, column in enumerate(numbers):
        is_shuffled = None not in column and column != sorted(column, key=lambda one: one or 0)
        if at != label and is_shuffled and ({*column} == {*order}) == (at > label):
            raise ValueError(
                f"the column {titles[at]!r} may hold the indices. Head it 'index' if so, or remove it"
            )
    return order


def _numbered(lines: Lines) -> list[tuple[int, str]]:
    """Reads lines of an index and a label, below any title. It returns nothing if the numbers belong to the labels."""
    for pattern in _NUMBERED:
        found = {
            number: row for number, line in lines.items() if (row := pattern.fullmatch(line.strip(" \t,;|")))
        }
        marks = [row["mark"] for row in found.values()]
        mark = max(marks, key=marks.count, default=None)
        # A title such as "2024 classes" or "Classes: 10" looks like a row, but for its separator.
        first = next((number for number, row in found.items() if row["mark"] == mark), 0)
        body = [number for number, line in lines.items() if number >= first and line[0] != "#"]
        rows = [found[number] for number in body if number in found]
        indices, names = (
            [int(row["index"]) for row in rows],
            [_unquoted(row["label"].strip()) for row in rows],
        )
        counts = len(rows) > 1 and (0 in indices or sorted(indices) == list(range(1, len(rows) + 1)))
        is_varied = len({name.lower().removesuffix("s") for name in names}) > 1
        if 2 * len(rows) <= len(body) or not (
            counts and is_varied if mark is None else counts or len(rows) == len(lines)
        ):
            continue
        for number in (number for number in body if number not in found):
            raise ValueError(f"line {number} ({lines[number]!r}) lacks an index or a label. Fix or remove it")
        if mark and mark in _DELIMITERS and _has_third_column(rows, mark):
            raise ValueError(
                "the table has more than two columns. Head the two that matter 'index' and 'label'"
            )
        if mark is None and _may_be_counts(indices, names):
            raise ValueError(
                f"the number in {rows[-1].string!r} may be an index or a part of the label. "
                "Write a JSON list, or a table headed 'index,label'"
            )
        return list(zip(indices, names, strict=True))
    return []


def _count_columns(line: str, delimiter: str) -> int:
    """Counts a line's cells. A comma or a semicolon before a space is part of a name, as in "tench, Tinca tinca"."""
    return len(_cells(re.sub('[,;] +(?!")', " ", line), delimiter))


def _has_third_column(rows: list[re.Match[str]], delimiter: str) -> bool:
    widest = max(_count_columns(row.string, delimiter) for row in rows)
    return widest > 2 or (widest == 1 and all(len(_cells(row.string, delimiter)) > 2 for row in rows))


def _may_be_counts(indices: list[int], names: list[str]) -> bool:
    """Returns whether the numbers could be part of the labels, as in "0 people", "1 person" and "2 people"."""
    named = [
        name for name in names if not re.fullmatch(r"(?i)n/?a|none|unused|unknown|other|background|\W+", name)
    ]
    plural = len(names) > 2 and all(
        name.endswith("s") == (index != 1) for index, name in zip(indices, names, strict=True)
    )
    numbered = all(
        re.fullmatch(rf"{index} .+|\D+ [\d.]+", name) for index, name in zip(indices, names, strict=True)
    )
    return (
        plural
        or len(set(named)) < 0.75 * len(named)
        or (numbered and len({name.split()[0] for name in names}) > 1)
    )


def _listed(lines: Lines, is_table: bool) -> list[tuple[int, str]]:
    labels = [line.strip(" \t,;|") for line in lines.values()]
    for delimiter in _DELIMITERS:
        if sum(_count_columns(label, delimiter) > 1 for label in labels) > max(len(labels) // 2, 1):
            raise ValueError(
                "the lines have several columns. Head the one that matters 'label', or write a JSON list"
            )
    has_header = is_table and labels and _LABEL_TITLE.fullmatch(_unquoted(labels[0]))
    return list(enumerate(map(_unquoted, labels[1:] if has_header else labels)))


def _unquoted(label: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"' + r"|'([^']*)'", label)
    return (quoted[1] or quoted[2] or "").replace('""', '"').strip() if quoted else label
