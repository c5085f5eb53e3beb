"""What `infer` does with each prediction: it prints it, saves it and draws it."""

from __future__ import annotations

import io
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from cutline.cli import show
from cutline.cli.answers import Answers
from cutline.files.outputs import save, save_output
from cutline.files.videos import video_writer
from edge_client.media.container import is_camera, open_video
from edge_client.media.prediction import Prediction
from shared.errors import BadInput, BadOption


@dataclass
class Report:
    """Prints predictions, and writes the files that --out and --draw name for each input."""

    answers: Answers
    outputs: dict[str, Path]
    pictures: dict[str, Path]
    matrix: Path | None  # for every embedding, in place of `outputs`
    _rows: list[tuple[str, int | None, float | None, np.ndarray]] = field(default_factory=list)

    def file(self, name: str, prediction: Prediction) -> None:
        """Prints, saves and draws the prediction for a photo or a file of arrays."""
        saved = {
            key: files[name] for key, files in (("out", self.outputs), ("drawn", self.pictures)) if files
        }
        if self.outputs:
            save_output(prediction.result.output, self.outputs[name])
        if self.pictures:
            if prediction.view is None:
                raise BadInput(f"{name} holds arrays, so there is no photo to draw on. Leave out --draw.")
            if prediction.boxes is None and prediction.segments is None:
                raise BadOption(
                    "--draw needs a detector or a segmenter, and this model gives no boxes or masks. Leave it out."
                )
            _drawn(prediction).save(file := io.BytesIO(), "JPEG", quality=92)
            save(self.pictures[name], file.getvalue())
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
        self.answers.print(name, prediction, saved | ({"out": self.matrix} if self.matrix else {}))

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


def _drawn(prediction: Prediction) -> Image.Image:
    from cutline.files.pictures import drawn

    assert prediction.view is not None
    return drawn(prediction.image, prediction.answer, prediction.view)


def _seconds(video: str) -> int | None:
    """Returns a video file's length for its progress bar, or None if that is not known."""
    if is_camera(video) or not Path(video).is_file():
        return None
    with suppress(BadInput), open_video(video) as container:  # `watch` says what is wrong, if anything is
        return container.duration and max(round(container.duration / 1e6), 1)
    return None
