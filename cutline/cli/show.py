"""Prints for the commands: results go to stdout, the rest to stderr, and users' text is never read as markup."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from cutline.study import result as study
from shared.errors import BadOption

_PIPED_WIDTH = 200  # a table that goes to a file should not be squeezed for a terminal that is not there


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


out, err = _console(False), _console(True)


def plain(text: object) -> str:
    """Replaces control characters, with which a label or a file name could drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(text))


def table(
    headers: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None, left: int = 1
) -> Table:
    """Builds a table whose first `left` columns are names, and whose others are figures."""
    built = Table(
        title=title and plain(title),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for index, header in enumerate(headers):
        built.add_column(header, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        built.add_row(*map(plain, row))
    return built


def print_json(value: Any) -> None:
    value = json.loads(json.dumps(value), parse_constant=str)  # JSON has no number for a NaN or an infinity
    print(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode(), flush=True)


def progress(below_results: bool = False) -> Progress:
    """Returns a progress bar on stderr. With `below_results`, it stays under the lines that are printed meanwhile."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    return Progress(
        *columns,
        console=Console(stderr=True),
        redirect_stdout=below_results and out.is_terminal,
        refresh_per_second=2,
    )


@contextmanager
def progress_of(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the steps done and their total. The bar appears at its first call."""
    with ExitStack() as stack:
        bar = progress()
        task = bar.add_task(title)

        def update(done: int, total: int) -> None:
            if not bar.live.is_started:
                stack.enter_context(bar)
            bar.update(task, completed=done, total=total)

        yield update


def blocks(*shown: str | study.Table, style: str | None = None) -> None:
    for block in shown:
        parts = [plain(block)] if isinstance(block, str) else [table(*one) for one in block.pieces(out.width)]
        out.print(*parts, style=style, soft_wrap=not out.is_terminal)


def verdict_first(found: study.Study) -> None:
    blocks(*found.summary, style="bold")
    blocks("", *found.details, *found.notes)


def refuse_overwrite(output: Path | None, *inputs: Path | None) -> None:
    for given in inputs:
        if output and given and output.exists() and given.exists() and output.samefile(given):
            raise BadOption(
                f"{output} is an input of this command, so it is not overwritten. Name another file."
            )
