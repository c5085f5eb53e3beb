"""What `infer` shows of each result: a line, JSON, or a picture."""

from __future__ import annotations

import io
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cutline.cli import show
from cutline.files.inputs import is_arrays, read_input
from dag.answers import Answer, View, read_answer
from dag.bundle.manifest import Meaning
from dag.graph.structure import tensors_in
from shared.errors import BadInput, BadOption
from shared.photos import read_photo
from shared.preprocess import Preprocess

if TYPE_CHECKING:
    from edge_client.call import Result

_LISTED = 6  # labels in one line


@dataclass(frozen=True)
class Answers:
    preprocess: Preprocess | None
    meaning: Meaning
    top: int
    min_score: float
    as_json: bool

    def _view(self, path: Path) -> View:
        if is_arrays(path):
            height, width = next(tensors_in(read_input(path, None), arrays=True)).shape[-2:]
            return View.of(height, width, None)
        width, height = read_photo(path).size
        return View.of(height, width, self.preprocess)

    def _read(self, path: Path, output: Any) -> Answer:
        view = self._view(path) if self.meaning.task == "detection" else None
        return read_answer(
            output, self.meaning, view, self.top if self.as_json else _LISTED + 1, self.min_score
        )

    def draw(self, path: Path, output: Any, target: Path) -> None:
        from cutline.files.pictures import drawn

        if is_arrays(path):
            raise BadInput(f"{path} holds arrays, so there is no photo to draw on.")
        photo = read_photo(path)
        view = View.of(photo.height, photo.width, self.preprocess)
        answer = read_answer(output, self.meaning, view, min_score=self.min_score)
        if (picture := drawn(photo, answer, view)) is None:
            raise BadOption("--draw needs a detector or a segmenter, and this model gives no boxes or masks.")
        picture.save(file := io.BytesIO(), "JPEG", quality=92)
        show.save(target, file.getvalue())

    def print(self, path: Path, result: Result, saved: dict[str, Path]) -> None:
        """`saved` has the files that were written, as `out` and `drawn`."""
        read = self._read(path, result.output)
        if self.as_json:
            line = {"file": str(path), **read.as_json(), "cut": result.cut, "codec": result.codec}
            line |= {"bytes_sent": result.bytes_sent, "ran_locally": result.ran_locally}
            line |= {
                "latency_ms": round(result.timings["total"], 3),
                "redone": result.redone,
                "version": result.version,
            }
            line |= {key: str(file) for key, file in saved.items()}
            return show.print_json(line | ({"fallback": result.fallback} if result.fallback else {}))
        route = (
            "on the device"
            if result.ran_locally
            else f"cut {result.cut}, {result.codec}, {result.bytes_sent / 1000:.1f} kB"
        )
        route += " as the server gave no answer" * bool(result.fallback) + ", redone" * result.redone
        answer = self._summary(read) or _shapes(result.output, saved.get("out"))
        answer += f"; drawn in {saved['drawn']}" if "drawn" in saved else ""
        show.out.print(show.plain(f"{path}: {answer}  [{route}, {result.timings['total']:.0f} ms]"))
        for one in read.boxes or ():
            corners = ", ".join(str(round(value)) for value in one.box)
            show.out.print(show.plain(f"  {one.label} ({one.score:.1%}) at {corners}"))
        return None

    def _summary(self, answer: Answer) -> str | None:
        if answer.boxes is not None:
            parts = [
                f"{count} {label}" for label, count in Counter(one.label for one in answer.boxes).items()
            ]
        elif answer.segments is not None:
            parts = [f"{one.label} ({one.share:.1%})" for one in answer.segments]
        elif not answer.top:
            return None
        elif self.meaning.task == "regression":
            parts = [
                f"{one.label}: " * bool(self.meaning.labels) + f"{one.score:.6g}"
                for one in sorted(answer.top, key=lambda one: one.index)
            ]
        else:
            others = [
                one
                for one in answer.top[1:]
                if one.score >= self.min_score and self.meaning.task == "multi-label"
            ]
            parts = [f"{one.label} ({one.score:.1%})" for one in (answer.top[0], *others)]
        return ", ".join(parts[:_LISTED] + ["..."] * (len(parts) > _LISTED)) or "nothing found"


def _shapes(output: Any, saved: Path | None) -> str:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in list(tensors_in(output, arrays=True))[:4])
    return f"output {shapes}, " + (f"saved as {saved}" if saved else "not saved (use --out)")
