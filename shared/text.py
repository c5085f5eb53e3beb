"""Reads the text files that people write, such as labels and tables."""

from __future__ import annotations

from pathlib import Path

from shared.errors import BadInput

MAX_TEXT_BYTES = 64 * 2**20


def read_text(path: Path, kind: str) -> str:
    """Reads a UTF-8 file of a sensible size. `kind` says in errors what the file is for."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise BadInput(
                f"{path} is over {MAX_TEXT_BYTES >> 20} MiB, too large for a {kind}. Check the path."
            )
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except OSError as error:
        raise BadInput(f"Cannot read the {kind} {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise BadInput(f"The {kind} {path} is not UTF-8 text. Save the file as UTF-8.") from error
    return text
