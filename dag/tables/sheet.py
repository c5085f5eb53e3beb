"""A table with a row per layer, as a program writes it or as a spreadsheet saves it again."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dag.graph.dagfile import escape
from shared.errors import BadInput, one_line
from shared.options import LARGEST
from shared.text import read_text

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_REINTERPRETED = re.compile(rf"[\W\d].*|true|false|{_MONTH}[\d.-]+", re.I)
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_COST_ADVICE = "Give a CSV file from cutline profile --csv or from pytorchtool, with its header line."


def as_cell(text: str) -> str:
    """Escapes a name as the DAG file does, and brackets it where a spreadsheet would see a number, date or formula."""
    escaped = escape(text)
    return f"[{escaped}]" if _REINTERPRETED.fullmatch(escaped) else escaped


def from_cell(cell: str) -> str:
    return unquote(cell.removeprefix("[").removesuffix("]"))


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Returns the rows below a header line, which has the keys of the first."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _key(header: str) -> str:
    return re.sub(r"[\W_]", "", header).lower()


def _parse(text: str, point: str) -> float | None:
    """Reads `text` as a number whose decimal mark is `point`. The other mark may group thousands."""
    group = rf"[{',' if point == '.' else '.'}\s'\u2019]"
    whole = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d*)"
    if re.fullmatch(rf"\+?(?=[{point}]?\d){whole}(?:[{point}]\d*)?(?:[eE][+-]?\d+)?", text):
        return float(re.sub(group, "", text).replace(",", "."))
    return None


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]


class Sheet:
    """The rows below the first line that holds one of `headers`. Case, spaces and brackets do not matter."""

    def __init__(self, path: Path, headers: Collection[str], advice: str = _COST_ADVICE) -> None:
        self.path = path
        text, wanted = read_text(path, "table"), set(map(_key, headers))
        for self._delimiter in ",;\t|":
            rows = self._split(text)
            header = next((r for r in rows if len(r.cells) > 1 and wanted & set(map(_key, r.cells))), None)
            if header:
                break
        else:
            raise BadInput(f"{path} has no column {' or '.join(map(repr, headers))}. {advice}")
        self._keys = [_key(cell) for cell in header.cells]
        self.rows = [row for row in rows if any(row.cells) and row.cells != header.cells]
        width = len(header.cells)
        for row in self.rows:
            if any(row.cells[width:]):
                raise BadInput(
                    f"{path}, line {row.line}: there are more values than the {width} headers. Head every "
                    "column, and put quotes around numbers that have a decimal comma."
                )

    def _split(self, text: str) -> Iterator[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=self._delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if not (cells and cells[0].startswith("#")):
                    yield Row(reader.line_num, [cell.strip().removeprefix("'") for cell in cells])
        except csv.Error as error:
            raise BadInput(
                f"{self.path}, line {reader.line_num}: {one_line(error)}. Save the table as CSV in UTF-8."
            ) from error

    def has(self, header: str) -> bool:
        return _key(header) in self._keys

    def column(self, header: str) -> int:
        count = self._keys.count(_key(header))
        if count != 1:
            raise BadInput(f"{self.path} has {count or 'no'} columns headed {header!r}. Give it exactly one.")
        return self._keys.index(_key(header))

    def text(self, row: Row, header: str) -> str:
        return "".join(row.cells[self.column(header) :][:1])

    def number(self, row: Row, header: str) -> float:
        """Reads a cell with the table's decimal mark, and raises BadInput if it is no number or could be two."""
        text = self.text(row, header)
        readings = {_parse(text, point) for point in self._points}
        value = readings.pop()
        if readings:
            raise self._bad(row, header, "which has a decimal mark or a thousands mark. Add a fourth decimal")
        if value is None and (_parse(text, ".") or _parse(text, ",")):
            raise self._bad(row, header, "but other cells use the other decimal mark. Use one throughout")
        if value is None or value > LARGEST:
            raise self._bad(row, header, "but it must be a finite number, zero or more, with no unit")
        return value

    def flag(self, row: Row, header: str) -> bool:
        text = self.text(row, header).lower()
        return _FLAGS[text] if text in _FLAGS else bool(self.number(row, header))

    def _bad(self, row: Row, header: str, why: str) -> BadInput:
        text = self.text(row, header)[:40]
        return BadInput(
            f"{self.path}, line {row.line}: {header} is {repr(text) if text else 'empty'}, {why}."
        )

    @cached_property
    def _points(self) -> str:
        """The decimal mark, from the cells that can be read only one way; both marks if there is none."""
        votes = {".": 0, ",": 0}
        for cell in (cell for row in self.rows for cell in row.cells[1:] if "." in cell or "," in cell):
            fits = [point for point in votes if _parse(cell, point) is not None]
            if len(fits) == 1:
                votes[fits[0]] += 1
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
        return "." if self._delimiter == "," and not self._has_commas() else ".,"

    def _has_commas(self) -> bool:
        return any(re.fullmatch(r"\d+,\d+", cell) for row in self.rows for cell in row.cells)
