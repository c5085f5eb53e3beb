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
from edge_client.result import Result
from shared.messages import Audited

LISTED = 6  # labels in one line


@dataclass(frozen=True)
class Answers:
    """Prints each prediction as a line of text or of JSON."""

    meaning: Meaning
    min_score: float
    as_json: bool

    def print(self, name: str, prediction: Prediction, saved: dict[str, Path]) -> None:
        """Prints one input's answer, and the files in `saved` that were written for it as `out` and `drawn`."""
        if self.as_json:
            return show.print_json(prediction.as_json() | {key: str(file) for key, file in saved.items()})
        answer = self._summary(prediction.answer) or _shapes(prediction, saved.get("out"))
        answer += f"; drawn in {saved['drawn']}" if "drawn" in saved else ""
        frame = "" if prediction.index is None else f", frame {prediction.index} at {prediction.time_s:.2f} s"
        route = "as before" if prediction.reused else _route(prediction.result)
        show.out.print(
            show.plain(f"{name}{frame}: {answer}  [{route}, {prediction.result.timings['total']:.0f} ms]")
        )
        for one in () if frame else prediction.boxes or ():
            corners = ", ".join(str(round(value)) for value in one.box)
            show.out.print(show.plain(f"  {one.label} ({one.score:.1%}) at {corners}"))
        return None

    def _summary(self, answer: Answer) -> str | None:
        if answer.boxes is not None:
            counts = Counter(one.label for one in answer.boxes)
            parts = [f"{count} {label}" for label, count in counts.items()]
        elif answer.segments is not None:
            parts = [f"{one.label} ({one.share:.1%})" for one in answer.segments]
        elif not answer.top:
            return None
        elif self.meaning.task == "regression":
            values = sorted(answer.top, key=lambda one: one.index)
            parts = [f"{one.label}: " * bool(self.meaning.labels) + f"{one.score:.6g}" for one in values]
        else:
            others = answer.top[1:] if self.meaning.task == "multi-label" else ()
            listed = answer.top[0], *(one for one in others if one.score >= self.min_score)
            parts = [f"{one.label} ({one.score:.1%})" for one in listed]
        return ", ".join(parts[:LISTED] + ["..."] * (len(parts) > LISTED)) or "nothing found"


def _route(result: Result) -> str:
    sent = f"cut {result.cut}, {result.codec}, {result.bytes_sent / 1000:.1f} kB"
    route = "on the device" if result.ran_locally else sent
    return route + ", redone" * result.redone + " as a fallback" * bool(result.fallback)


def _shapes(prediction: Prediction, saved: Path | None) -> str:
    """Describes an output that has no labels to show, and says where it went."""
    if prediction.embedding is None:
        tensors = list(tensors_in(prediction.result.output, arrays=True))[:4]
        what = "output " + ", ".join(str(tuple(one.shape)) for one in tensors)
    else:
        what = f"an embedding of {len(prediction.embedding):,} values"
    return f"{what}, " + (f"saved as {saved}" if saved else "not saved (use --out)")


def print_audits(audited: Audited | None) -> None:
    if audited and (audited.audits or not audited.why_no_drafts):
        show.err.print(f"Audited agreement: {audited.summary}.")
