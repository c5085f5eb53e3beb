"""Class names from a list, a table or JSON. Position in the result is the model's output index."""

from __future__ import annotations

import ast
import csv
import json
import re
from pathlib import Path
from typing import Any

from shared.errors import BadInput, one_line

Line = tuple[int, str]  # its number in the file, and its text
Entry = tuple[int, str]  # a class index, and its label

_MARKS = "\t,;|:=\uff0c\uff1a\uff1b\u3001"  # with the Chinese comma, colon, semicolon and list comma
_INDEX = r"""["']?(?P<index>-?\d{1,9})(?:\.0+)?["']?"""
_INDEX_FIRST = re.compile(rf"{_INDEX}(?: *(?P<mark>[{_MARKS}])|[.)]?\s+(?:- )?|[.)](?=\D))\s*(?P<label>.+)")
_INDEX_LAST = re.compile(rf"(?P<label>.+?)(?: *(?P<mark>[{_MARKS}])|\s)\s*{_INDEX}")
_CODE = re.compile(r"[a-z]?\d+|/\w/\w+")  # WordNet's n01440764, or Open Images' /m/01yrx
_PLACEHOLDER = re.compile(r"n/?a|none|unused|unknown|other|background|void|\W+", re.I)
_INDEX_TITLE = re.compile(r"((class|label|category)[ _]?)?(index|idx|id)|序号|编号|索引", re.I)
_LABEL_TITLE = re.compile(
    r"((class|label|category|display)[ _]?)?names?|labels?|class(es)?|category|标签|类别|名称", re.I
)


def read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\xa0", " ")
        if "\0" in text:
            raise UnicodeError
        is_json = path.suffix.lower() == ".json" or re.match(r"""\s*(\{|\[\s*["'\[{])""", text)
        labels = _from_json(text) if is_json else _from_lines(text, path.suffix.lower() in (".csv", ".tsv"))
        if not labels:
            raise ValueError("there are none. Write one label per line")
    except OSError as error:
        raise BadInput(f"Cannot read the labels {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise BadInput(f"The labels in {path} are not UTF-8 text. Save the file as UTF-8.") from error
    except (ValueError, csv.Error) as error:
        raise BadInput(f"Cannot use the labels in {path}: {one_line(error)}.") from error
    return labels


def _in_order(entries: list[Entry]) -> list[str]:
    labels: dict[int, str] = {}
    for index, label in entries:
        if index in labels:
            raise ValueError(f"index {index} is both {labels[index]!r} and {label!r}. Keep one of them")
        if not label:
            raise ValueError(f"index {index} has no label. Give it one")
        labels[index] = label
    if labels and min(labels) != 0:
        raise ValueError(
            f"the indices start at {min(labels)}, but outputs count from 0. Renumber them or, "
            "if the numbers belong to the labels, write a JSON list"
        )
    if gaps := [index for index in range(len(labels)) if index not in labels]:
        raise ValueError(
            f"index {gaps[0]} is missing. Give every class a label or, if the numbers belong to the labels, "
            "write a JSON list"
        )
    return [labels[index] for index in range(len(labels))]


def _from_json(text: str) -> list[str]:
    try:
        data = json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        try:
            data = ast.literal_eval(text.strip())  # ImageNet's list goes around as a Python dict
        except (SyntaxError, ValueError, TypeError):
            raise ValueError(f"the JSON breaks at line {error.lineno} ({error.msg}). Fix it there") from error
    if isinstance(data, dict):
        nests = [data[key] for key in ("id2label", "labels", "classes", "names") if key in data]
        data = nests[0] if nests and isinstance(nests[0], dict | list) else data
    if isinstance(data, list) and all(isinstance(item, str | int) for item in data):
        return _in_order([(index, _name(item)) for index, item in enumerate(data)])
    if isinstance(data, dict):
        # Tried first, since ImageFolder's class_to_idx has digits for keys where the folders do.
        if all(type(index) is int for index in data.values()):
            return _in_order([(index, _name(label)) for label, index in data.items()])
        if all(str(index).strip().isdecimal() for index in data):
            return _in_order([(int(index), _name(label)) for index, label in data.items()])
        if all(str(index).strip().isdecimal() for index in data.values()):
            return _in_order([(int(index), _name(label)) for label, index in data.items()])
    raise ValueError('the JSON has another shape. Write ["cat", "dog"], {"0": "cat"} or {"cat": 0}')


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if data.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} comes twice. Keep one of them")
    return data


def _name(value: Any) -> str:
    if isinstance(value, list):
        names = [item for item in value if not _CODE.fullmatch(str(item))] or value[-1:]
        if len(names) != 1:
            raise ValueError(f"{value!r} has no single name. Keep only the label")
        value = names[0]
    if not isinstance(value, str | int):
        raise ValueError(f"{value!r} is not a label. Write it as a string")
    return str(value).strip()


def _from_lines(text: str, is_table: bool) -> list[str]:
    lines = [
        (number, line) for number, line in enumerate(text.split("\n"), 1) if re.search(r'[^\s,;"]', line)
    ]
    if (entries := _named_columns(lines)) is not None:
        return _in_order(entries)
    lines = [(number, re.sub(r"^[\s,;|]+|[\s,;|]+$", "", line)) for number, line in lines]
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        if (entries := _numbered(lines, pattern)) is not None:
            return _in_order(entries)
    labels = [_unquoted(line) for _, line in lines]
    if is_table and labels and _INDEX_TITLE.fullmatch(re.split(f"[{_MARKS}]", labels[0])[0]):
        raise ValueError(f"no row under the header {labels[0]!r} has an index and a label. Fill in both")
    for mark in "\t;,|":
        if len(lines) > 1 and sum(_has_columns(line, mark, 1) for _, line in lines) > max(len(lines) // 2, 1):
            raise ValueError(
                "the lines have several columns. Head the one that matters 'label', or write a JSON list"
            )
    return labels[1:] if is_table and labels and _LABEL_TITLE.fullmatch(labels[0]) else labels


def _named_columns(lines: list[Line]) -> list[Entry] | None:
    """The rows under a header that names the label's column, unless an index is all that stands beside it."""
    for start, (_, header) in enumerate(lines[:10]):
        for mark in "\t;,|":
            titles, rows = _cells(header.rstrip(mark + " \r"), mark), lines[start + 1 :]
            index = [column for column, title in enumerate(titles) if _INDEX_TITLE.fullmatch(title)]
            label = [column for column, title in enumerate(titles) if _LABEL_TITLE.fullmatch(title)]
            if len(titles) < 2 or len(label) != 1 or len(index) > 1 or not rows:
                continue
            table = [(number, line, _cells(line, mark)) for number, line in rows]
            counting = [
                column for column in range(len(titles)) if _counts([cells[column:] for *_, cells in table])
            ]
            if not index and (doubt := _unnamed_index(titles, label[0], [cells for *_, cells in table])):
                raise ValueError(
                    f"the column {doubt!r} may hold the indices. Head it 'index' if so, or remove it"
                )
            if (len(titles) == 2 and (index or counting)) or (not index and counting not in ([], [0])):
                return None
            column, entries = next(iter(index or counting), None), []
            for position, (number, line, cells) in enumerate(table):
                place = str(position) if column is None else "".join(cells[column : column + 1])
                if (
                    len(cells) <= label[0]
                    or any(cells[len(titles) :])
                    or not re.fullmatch(r"\d+(\.0+)?", place)
                ):
                    raise ValueError(f"line {number} ({line!r}) does not fit the header. Fix or remove it")
                entries.append((int(float(place)), cells[label[0]]))
            return entries
    return None


def _unnamed_index(titles: list[str], label: int, rows: list[list[str]]) -> str | None:
    """A titled column of numbers that is not in the rows' order: before the label, or an ordering of the rows after it."""
    for column, title in enumerate(titles):
        cells = [row[column] for row in rows if column < len(row)]
        numbers = [int(cell) for cell in cells if cell.isdecimal()]
        is_order = sorted(numbers) == list(range(len(rows)))
        shuffled = len(numbers) == len(rows) and numbers != sorted(numbers)
        if title and column != label and shuffled and is_order == (column > label):
            return title
    return None


def _counts(rows: list[list[str]]) -> bool:
    """Whether the first cells may be indices: whole numbers from 0 or 1."""
    numbers = [int(float(row[0])) for row in rows if row and re.fullmatch(r"\d{1,9}(\.0+)?", row[0])]
    return 2 * len(numbers) > len(rows) and min(numbers) <= 1


def _numbered(lines: list[Line], pattern: re.Pattern[str]) -> list[Entry] | None:
    """The rows of a two-column table below any title and header; None if the lines are plain labels."""
    matches = {number: match for number, line in lines if (match := pattern.fullmatch(line))}
    marks = [match["mark"] for match in matches.values()]
    mark = max(set(marks), key=marks.count, default=None)
    # A title such as "2024 classes" or "Classes: 10" looks like a row, but for its separator.
    first = next((number for number, match in matches.items() if match["mark"] == mark), 0)
    body = [
        (number, line) for number, line in lines if number >= first and (number in matches or line[:1] != "#")
    ]
    rows = [matches[number] for number, _ in body if number in matches]
    indices = {int(row["index"]) for row in rows}
    if not rows or len(rows) * 2 <= len(body) or len(lines) - len(body) > len(rows) + 5:
        return None
    # Labels may hold numbers of their own: "20 km/h", "5 stars", "level 1".
    counts = len(rows) > 1 and (0 in indices or indices == set(range(1, len(rows) + 1)))
    stems = {row["label"].lower().removesuffix("s") for row in rows}
    if mark is None and (not counts or len(stems) == 1):
        return None
    if all(re.fullmatch(r"\d+:\d\d", row.string) for row in rows):  # times of day
        return None
    if not counts and len(rows) < len(lines) - 1 and len(rows) < 3:
        return None

    for number, line in body:
        if number not in matches:
            raise ValueError(f"line {number} ({line!r}) lacks an index or a label. Fix or remove it")
    above = [line for number, line in lines if number < first]
    if mark and ((above and len(_cells(above[-1], mark)) > 2) or _has_third_column(rows, mark)):
        raise ValueError("the table has more than two columns. Head the two that matter 'index' and 'label'")
    if len(rows) > 1 and (len(stems) == 1 or (mark is None and _may_hold_numbers(rows))):
        raise ValueError(
            f"the number in {rows[-1].string!r} may be an index or a part of the label. "
            "Write a JSON list, or a table headed 'index,label'"
        )
    return [(int(row["index"]), _unquoted(row["label"].strip())) for row in rows]


def _has_columns(line: str, mark: str, count: int) -> bool:
    """Whether it has more than `count`. A comma or a semicolon before a space is part of a name: "tench, Tinca tinca"."""
    return len(_cells(re.sub('[,;] +(?!")', " ", line), mark)) > count


def _has_third_column(rows: list[re.Match[str]], mark: str) -> bool:
    if mark in "\t;,|" and any(_has_columns(row.string, mark, 2) for row in rows):
        return True
    # Where the index too is set off by a space, only their number tells columns from synonyms.
    spaced = all(not _has_columns(row.string, mark, 1) or mark not in ",;" for row in rows)
    return spaced and all(len(_cells(row.string, mark)) > 2 for row in rows)


def _may_hold_numbers(rows: list[re.Match[str]]) -> bool:
    """With nothing but a space beside the number: "0 people, 1 person, 2 people", or a third column of numbers."""
    plural = len(rows) > 2 and all(row["label"].endswith("s") == (int(row["index"]) != 1) for row in rows)
    named = [
        row["label"].lower().removesuffix("s") for row in rows if not _PLACEHOLDER.fullmatch(row["label"])
    ]
    repeats = len(set(named)) < 0.75 * len(named)
    words = [row["label"].split() for row in rows]
    repeated = all(own[0] == row["index"] for own, row in zip(words, rows, strict=True) if own[1:])
    numbered = all(re.fullmatch(r"[\d.]+", own[-1]) for own in words) and len(
        {own[0] for own in words}
    ) == len(rows)
    return repeats or plural or (all(own[1:] for own in words) and (repeated or numbered))


def _cells(line: str, mark: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]


def _unquoted(label: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"' + r"|'([^']*)'", label)
    return (quoted[1] or quoted[2] or "").replace('""', '"').strip() if quoted else label
