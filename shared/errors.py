"""Every error that Cutline raises. `code` is stable and travels on the wire with `status`."""

from __future__ import annotations

import difflib
import errno
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from pydantic import ValidationError


class CutlineError(Exception):
    """The root of every Cutline error. Its message is one line that says what to do next."""

    code = "internal"
    status = 500


class BadInput(CutlineError):
    """A tensor, argument or user's file that cannot be used."""

    code, status = "bad_input", 422


class BadOption(CutlineError):
    code, status = "bad_option", 422


class BadMessage(CutlineError):
    """A body that is truncated, foreign, or of another wire version."""

    code, status = "bad_message", 400


class TooLarge(CutlineError):
    code, status = "too_large", 413


class NotFound(CutlineError):
    code, status = "not_found", 404


class UnknownModel(NotFound):
    code = "unknown_model"


class UnknownCut(CutlineError):
    code, status = "unknown_cut", 422


class WeightsMismatch(CutlineError):
    code, status = "weights_mismatch", 409


class NoProfile(CutlineError):
    code, status = "no_profile", 409


class NoPlan(CutlineError):
    """No cut satisfies the caller's limits."""

    code, status = "no_plan", 422


class Unauthorized(CutlineError):
    code, status = "unauthorized", 401


class Forbidden(Unauthorized):
    """The token is a device's, and that device may not make this request."""

    code, status = "forbidden", 403


class LayerFailed(CutlineError):
    """A layer refused the values that it was given."""

    code, status = "layer_failed", 422


class Unusual(LayerFailed):
    """An engine met values, such as a NaN, that it treats differently from torch. The walker must run them."""

    why = "a NaN, an infinity or a negative index reaches an operator that the engine computes differently"


class EngineFailed(LayerFailed):
    """An engine other than the trusted one crashed or gave up. The trusted one steps in, so no caller sees this."""


class ReplayDiverged(CutlineError):
    code, status = "replay_diverged", 409


class BadBundle(CutlineError):
    code, status = "bad_bundle", 500


class CaptureError(CutlineError):
    """A model that cannot be made into a bundle with the same answers."""

    code = "capture_failed"


class NoStorage(CutlineError):
    """A disk is full, or cannot be written."""

    code = "no_storage"


class MissingExtra(CutlineError):
    code = "missing_extra"


class Unavailable(CutlineError):
    """The server gave no answer; the same request may succeed later."""

    code, status = "unavailable", 503

    def __init__(self, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class DeadlineExceeded(Unavailable):
    code = "deadline_exceeded"


class Damaged(Unavailable):
    """A body that does not match its checksum."""

    code, status = "damaged", 400


class Overloaded(Unavailable):
    code, status = "overloaded", 429


class OutOfMemory(Unavailable):
    code = "out_of_memory"


_NO_STORAGE = {
    errno.ENOSPC: "no space is left on the disk. Free some",
    errno.EDQUOT: "the disk quota is used up. Free some space",
    errno.EFBIG: "a file is larger than this disk or process allows. Raise the limit",
    errno.EROFS: "the disk is read-only. Make it writable",
}
# torch and ONNX Runtime say it only in words.
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|not enough memory|bad.alloc|_ALLOC_FAILED",
    re.IGNORECASE,
)


def shortage(error: BaseException, writing: Path | None = None) -> NoStorage | OutOfMemory | None:
    """Returns the error for a lack of disk or memory if one is among the causes of `error`, and otherwise None."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, NoStorage | OutOfMemory):
            return type(cause)(*cause.args)
        if isinstance(cause, OSError) and cause.errno in _NO_STORAGE:
            place = writing or cause.filename or "a file"
            return NoStorage(f"Cannot write {place}: {_NO_STORAGE[cause.errno]}, or choose another place.")
        says_so = not isinstance(cause, CutlineError) and _NO_MEMORY.search(str(cause))
        if isinstance(cause, MemoryError) or says_so:
            return OutOfMemory(
                f"This machine ran out of memory ({one_line(cause)}). Free some, or use a smaller input or model."
            )
        cause = cause.__cause__ or cause.__context__
    return None


@contextmanager
def naming_shortages(writing: Path | None = None) -> Iterator[None]:
    """Raises NoStorage or OutOfMemory in place of any error that a full disk or a lack of memory caused."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, NoStorage | OutOfMemory) and (found := shortage(error, writing)):
            raise found from error
        raise


def error_class(code: str) -> type[CutlineError]:
    """Returns the class that a server's error code stands for."""
    pending = [CutlineError]
    while pending:
        candidate = pending.pop()
        if candidate.code == code:
            return candidate
        pending += candidate.__subclasses__()
    return CutlineError


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or else the first few."""
    names = list(known)
    by_case = {candidate.lower(): candidate for candidate in names}
    nearest = difflib.get_close_matches(name[:200].lower(), by_case, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_case[nearest[0]]!r}?"
    return f"Known: {', '.join(names[:8]) or 'none'}{', ...' if len(names) > 8 else ''}."


def one_line(error: BaseException) -> str:
    """Returns the gist of another library's error, to quote inside one of Cutline's."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"])
        return f"{place}: {first['msg']}".removeprefix(": ").replace("Value error, ", "")
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or raises an error that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {error.name}, which comes with Cutline's '{extra}' extra. "
            f'In the Cutline checkout, run: pip install ".[{extra}]"'
        ) from error
