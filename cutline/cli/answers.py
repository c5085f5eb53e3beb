"""What `infer` shows of each result: a line, or JSON."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from cutline.cli import show
from dag.bundle.manifest import Meaning
from dag.graph.structure import tensors_in
from dag.tasks.answers import Answer
from edge_client.media.prediction import Prediction
from shared.messages import Audited

LISTED = 6  # labels in one line


@dataclass(frozen=True)
class Answers:
    meaning: Meaning
    min_score: float
    as_json: bool

    def print(self, name: str, prediction: Prediction, saved: dict[str, Path]) -> None:
        """`saved` has the files that were written, as `out` and `drawn`."""
        if self.as_json:
            return show.print_json(prediction.as_json() | {key: str(file) for key, file in saved.items()})
        result = prediction.result
        route = (
            "on the device"
            if result.ran_locally
            else f"cut {result.cut}, {result.codec}, {result.bytes_sent / 1000:.1f} kB"
        )
        route += ", redone" * result.redone + " as a fallback" * bool(result.fallback)
        route = "as before" if prediction.reused else route
        answer = self._summary(prediction.answer) or _shapes(prediction, saved.get("out"))
        answer += f"; drawn in {saved['drawn']}" if "drawn" in saved else ""
        place = (
            name
            if prediction.index is None
            else f"{name}, frame {prediction.index} at {prediction.time_s:.2f} s"
        )
        show.out.print(show.plain(f"{place}: {answer}  [{route}, {result.timings['total']:.0f} ms]"))
        for one in (prediction.boxes or ()) if prediction.index is None else ():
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
        return ", ".join(parts[:LISTED] + ["..."] * (len(parts) > LISTED)) or "nothing found"


def _shapes(prediction: Prediction, saved: Path | None) -> str:
    shapes = ", ".join(
        str(tuple(one.shape)) for one in list(tensors_in(prediction.result.output, arrays=True))[:4]
    )
    what = (
        f"output {shapes}"
        if prediction.embedding is None
        else f"an embedding of {len(prediction.embedding):,} values"
    )
    return f"{what}, " + (f"saved as {saved}" if saved else "not saved (use --out)")


def print_audits(audited: Audited | None) -> None:
    if audited and (audited.audits or not audited.why_no_drafts):
        show.err.print(f"Audited agreement: {audited.summary}.")
