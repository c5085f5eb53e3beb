"""What a study returns: verdicts, rows for pandas, and how both are shown."""

from __future__ import annotations

from base64 import b64encode
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import accumulate
from typing import Any, NamedTuple, overload

Record = dict[str, Any]  # a row as pandas takes it
Progress = Callable[[int, int], None]  # the steps that are done, and their number


class Table(NamedTuple):
    """Cells of text, for a terminal or a page."""

    headers: Sequence[str]
    lines: Sequence[Sequence[str]]
    title: str | None = None
    left: int = 1  # this many columns are names, and the rest are figures

    def pieces(self, width: int) -> Iterator[Table]:
        """Yields tables that each fit in this many characters, and that all start with the first column."""
        columns = list(zip(self.headers, *self.lines, strict=True))
        first, *widths = (max(map(len, column)) + 2 for column in columns)
        start, room = 0, width - min(first, width // 2)
        while start < len(widths):
            end = start + max(bisect(list(accumulate(widths[start:])), room), 1)
            headers, *lines = zip(columns[0], *columns[start + 1 : end + 1], strict=True)
            yield Table(headers, lines, None if start else self.title, max(self.left - start, 1))
            start = end

    def as_html(self) -> str:
        def cells(tag: str, texts: Sequence[str]) -> str:
            sides = ("left" if index < self.left else "right" for index in range(len(texts)))
            written = (
                f'<{tag} style="text-align:{side}">{escape(text)}</{tag}>'
                for side, text in zip(sides, texts, strict=True)
            )
            return f"<tr>{''.join(written)}</tr>"

        caption = f"<caption>{escape(self.title)}</caption>" if self.title else ""
        body = "".join(cells("td", line) for line in self.lines)
        return f"<table>{caption}<thead>{cells('th', self.headers)}</thead><tbody>{body}</tbody></table>"


def as_html(blocks: Sequence[str | Table]) -> str:
    return "\n".join(
        f"<p>{escape(block)}</p>" if isinstance(block, str) else block.as_html() for block in blocks
    )


def image_html(data: bytes, kind: str, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{b64encode(data).decode()}">'


@dataclass(repr=False)
class Study(Sequence[Record]):
    """The result of a study. It prints as its verdict, and is a sequence of dicts, so `pandas.DataFrame(study)` works."""

    rows: list[Record]
    summary: list[str]  # the verdict, in sentences
    details: list[str | Table]
    notes: list[str] = field(default_factory=list)

    @overload
    def __getitem__(self, index: int) -> Record: ...

    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...

    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return "\n".join([*self.summary, *self.notes])

    def _repr_html_(self) -> str:
        return as_html([*self.summary, *self.details, *self.notes])


def figure(ms: float | None) -> str:
    """Formats a number for a table, with one decimal if it is under 100."""
    return "" if ms is None else f"{ms:,.{ms < 100:d}f}"
