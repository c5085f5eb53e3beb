"""What `infer` does with each prediction: it prints it, saves it and draws it."""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from cutline.cli import show
from cutline.files.inputs import VIDEOS, is_video
from cutline.files.outputs import SUFFIXES, save, save_output
from cutline.files.videos import video_writer
from dag.bundle.manifest import Meaning
from dag.graph.structure import tensors_in
from dag.tasks.answers import Answer
from edge_client.media.container import open_video
from edge_client.media.prediction import Prediction
from edge_client.result import Result
from shared.errors import BadInput, BadOption
from shared.media.addresses import address_in, name_of

LISTED = 6  # labels in one line
_WRITTEN_VIDEOS = (".mp4", ".mkv", ".mov")


def output_files(names: list[str], out: Path) -> dict[str, Path]:
    """Returns the file that `--out` means for each input."""
    if any(map(is_video, names)):
        raise BadOption(
            "For a video, --out takes one .npz file for an embedding model's vectors. Use --json for other answers."
        )
    if out.suffix.lower() in SUFFIXES:
        if len(names) > 1:
            raise BadOption(f"There are {len(names)} inputs, so --out must be a folder, not {out}.")
        return {names[0]: out}
    if out.is_file() or (out.suffix and not out.is_dir()):
        raise BadOption(
            f"--out takes a folder, or a file that ends in {', '.join(SUFFIXES)}; {out} is neither."
        )
    return _files_in(out, names, ".npz", "--out")


def picture_files(names: list[str], draw: Path) -> dict[str, Path]:
    """Returns the file that `--draw` means for each input."""
    if draw.suffix.lower() in VIDEOS and not draw.is_dir():
        if len(names) > 1 or not is_video(names[0]) or draw.suffix.lower() not in _WRITTEN_VIDEOS:
            raise BadOption(
                f"--draw takes a folder, or for one video a file that ends in {', '.join(_WRITTEN_VIDEOS)}."
            )
        show.refuse_overwrite(draw, Path(names[0]))
        return {names[0]: draw}
    if any(Path(name).resolve().parent == draw.resolve() and Path(name).exists() for name in names):
        raise BadOption(f"{draw} holds the inputs themselves. Choose another folder for --draw.")
    return _files_in(draw, names, ".jpg", "--draw")


def _files_in(folder: Path, names: list[str], suffix: str, flag: str) -> dict[str, Path]:
    targets: dict[str, Path] = {}
    inputs, taken = {Path(name).resolve() for name in names}, set()
    for number, name in enumerate(names):
        stem = re.sub(r"\W+", "-", name_of(name)) if address_in(name) else Path(name).stem
        stem = stem if stem.lower() not in taken else f"{stem}-{number}"
        taken.add(stem.lower())
        targets[name] = folder / f"{stem}{'.mp4' if is_video(name) else suffix}"
        if targets[name].resolve() in inputs:
            raise BadOption(f"{targets[name]} is an input, so it is not overwritten. Choose another {flag}.")
    return targets


@dataclass
class Report:
    """Prints predictions, and writes the files that --out and --draw name for each input."""

    meaning: Meaning
    min_score: float
    as_json: bool
    outputs: dict[str, Path]
    pictures: dict[str, Path]
    matrix: Path | None  # for every embedding, in place of `outputs`
    _rows: list[tuple[str, int | None, float | None, np.ndarray]] = field(default_factory=list)

    def file(self, name: str, prediction: Prediction) -> None:
        """Prints, saves and draws the prediction for a photo or a file of arrays."""
        saved = {}
        if self.outputs:
            saved["out"] = self.outputs[name]
            save_output(prediction.result.output, saved["out"])
        if self.pictures:
            if prediction.view is None:
                raise BadInput(f"{name} holds arrays, so there is no photo to draw on. Leave out --draw.")
            if prediction.boxes is None and prediction.segments is None:
                raise BadOption(
                    "--draw needs a detector or a segmenter, and this model gives no boxes or masks. Leave it out."
                )
            _drawn(prediction).save(file := io.BytesIO(), "JPEG", quality=92)
            saved["drawn"] = self.pictures[name]
            save(saved["drawn"], file.getvalue())
        self._print(name, prediction, saved)

    def videos(self, names: dict[str, str], predictions: Iterable[Prediction]) -> None:
        """Prints and draws the frames of videos that run side by side. `names` has each one's input, by its `source`."""
        with ExitStack() as stack:
            drawn = {source: self.pictures[name] for source, name in names.items() if self.pictures}
            writers = {source: stack.enter_context(video_writer(file)) for source, file in drawn.items()}
            bar = stack.enter_context(show.progress(below_results=True))
            totals = {source: _seconds(name) for source, name in names.items()}
            tasks = {one: bar.add_task(f"Seconds of {show.plain(one)}", total=totals[one]) for one in names}
            for prediction in predictions:
                source, time_s = str(prediction.source), prediction.time_s or 0
                if writers:
                    writers[source](_drawn(prediction), time_s)
                self._print(source, prediction, {})
                bar.update(tasks[source], completed=int(time_s))
            for source, task in tasks.items():
                bar.update(task, completed=totals[source])
        for file in drawn.values():
            show.err.print(show.plain(f"Wrote {file}."))

    def _print(self, name: str, prediction: Prediction, saved: dict[str, Path]) -> None:
        """Prints one input's answer, and the files in `saved` that were written for it as `out` and `drawn`."""
        if self.matrix:
            if prediction.embedding is None:
                raise BadInput(
                    f"{name} gives no single vector. Give one sample in each file, and a model that pools."
                )
            if self._rows and prediction.embedding.shape != self._rows[0][3].shape:
                raise BadInput(
                    f"{name} gives a vector of another length than {self._rows[0][0]}. Give --out a folder."
                )
            self._rows.append((name, prediction.index, prediction.time_s, prediction.embedding))
            saved = saved | {"out": self.matrix}
        if self.as_json:
            show.print_json(prediction.as_json() | {key: str(file) for key, file in saved.items()})
            return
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

    def close(self) -> None:
        """Writes the embeddings that were collected for `matrix`."""
        if self.matrix and self._rows:
            names, frames, times, vectors = zip(*self._rows, strict=True)
            arrays = {"embeddings": np.stack(vectors), "files": np.array(names)}
            if any(frame is not None for frame in frames):
                arrays |= {
                    "frames": np.array([frame or 0 for frame in frames]),
                    "times_s": np.array([at or 0.0 for at in times]),
                }
            save_output(arrays, self.matrix)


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


def _drawn(prediction: Prediction) -> Image.Image:
    from cutline.files.pictures import drawn

    assert prediction.view is not None
    return drawn(prediction.image, prediction.answer, prediction.view)


def _seconds(video: str) -> int | None:
    """Returns a video file's length for its progress bar, or None if that is not known."""
    if not Path(video).is_file():
        return None
    with suppress(BadInput), open_video(video) as container:  # `watch` says what is wrong, if anything is
        return container.duration and max(round(container.duration / 1e6), 1)
    return None
