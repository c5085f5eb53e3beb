"""Runs the inputs of `infer`, so that a bad file fails alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.cli import show
from cutline.cli.report import Report
from cutline.files.inputs import is_arrays, is_video, read_input
from dag.bundle.manifest import Meaning
from dag.graph.structure import tensors_in
from dag.tasks.answers import View
from dag.values import map_leaves, to_tensor
from edge_client.media.container import may_be_camera
from edge_client.media.picture import Place, picture_from
from edge_client.media.prediction import Prediction
from edge_client.media.wanted import Wanted
from edge_client.split import Split
from edge_client.stream import Feed, Slot
from shared.errors import BadInput, CutlineError, LayerFailed, MissingExtra, ReplayDiverged, TooLarge
from shared.media.addresses import distinct_names, name_of
from shared.media.preprocess import Preprocess
from shared.messages import Audited

if TYPE_CHECKING:
    from cutline.models.request import Source

# These errors fail one file, and the run goes on.
_OWN_FAULTS = (BadInput, LayerFailed, TooLarge, ReplayDiverged, MissingExtra)


class FileSplit(Split):
    """A split that also runs files of arrays, and tells `infer` what the model's answers mean."""

    _own: tuple[Preprocess | None, Meaning] | None = None

    def meaning(self, own: Source | None, sample: Path) -> Meaning:
        """Returns what the answers mean. Until a server is reached, that is found from the user's `own` model."""
        if own and not self._session.bundle:
            from cutline.models.preparing import example_for
            from dag.pytorch.meaning import meaning_of

            args, kwargs = example_for(own, own.preprocess, None if own.preprocess else sample, None)
            shape = (*args, *kwargs.values())[0].shape
            meaning = meaning_of(own.model, lambda: own.model(*args, **kwargs), shape, own.task, own.labels)
            self._own = own.preprocess, meaning.model_copy(update=own.embedding)
        return self._described()[1]

    def audited(self) -> Audited | None:
        (controller := self._client.controller).catch_up()
        return controller.audited(controller.used)

    def _described(self) -> tuple[Preprocess | None, Meaning]:
        return self._own if self._own and not self._session.bundle else super()._described()

    def predict_files(
        self, paths: list[Path], wanted: Wanted, saved_as: str | None
    ) -> Iterator[Prediction | CutlineError]:
        """Yields each file's prediction or error, in order. `saved_as` is the suffix of the outputs' files."""

        def run(path: Path, slot: Slot) -> Prediction | CutlineError:
            try:
                if is_arrays(path):
                    return self._predict_arrays(path, slot, wanted, as_tensors=saved_as == ".pt")
                return self._predict(picture_from(path), slot, wanted, whole=saved_as is not None)
            except _OWN_FAULTS as error:
                return error

        return self._overlap([Feed(paths)], run) if len(paths) > 1 else (run(path, Slot()) for path in paths)

    def _predict_arrays(self, path: Path, slot: Slot, wanted: Wanted, as_tensors: bool) -> Prediction:
        given = read_input(path, None)
        arguments, meaning = self._session.runner.as_taken(given), self._described()[1]
        result = self._run(map_leaves(to_tensor, arguments) if as_tensors else arguments, slot)
        height, width = (1, 1, *next(tensors_in(given, arrays=True)).shape)[-2:]
        view, mask = View.of(height, width, None), given[1].get("attention_mask")
        return Prediction(wanted.read(result.output, meaning, view, mask), result, Place(str(path)))


def run_inputs(split: FileSplit, names: list[str], wanted: Wanted, fps: float | None, report: Report) -> int:
    """Runs the files in order, and then the cameras together, since those never end. Returns how many files failed."""

    def watch(inputs: list[str]) -> None:
        sources = dict(zip(distinct_names(list(map(_as_video, inputs))), inputs, strict=True))
        videos = {source: _as_video(name) for source, name in sources.items()}
        with closing(split.watch(videos, fps, **wanted._asdict())) as frames:
            first = [] if inputs is cameras else list(itertools.islice(frames, 1))
            if first and first[0].captured_at:  # its address looked like a file's
                cameras.extend(inputs)
            else:
                report.videos(sources, itertools.chain(first, frames))

    failures, saved_as = 0, next((file.suffix.lower() for file in report.outputs.values()), None)
    cameras = [name for name in dict.fromkeys(names) if may_be_camera(_as_video(name)) and is_video(name)]
    for are_videos, group in itertools.groupby([name for name in names if name not in cameras], is_video):
        alike = list(group)
        predictions = split.predict_files([] if are_videos else list(map(Path, alike)), wanted, saved_as)
        for name in alike:
            try:
                if are_videos:
                    watch([name])
                elif isinstance(prediction := next(predictions), CutlineError):
                    raise prediction
                else:
                    report.file(name, prediction)
            except _OWN_FAULTS as error:
                failures, shown = failures + 1, name_of(name)
                place = "" if shown in str(error) else f"{shown}: "
                show.err.print(show.plain(f"error: {place}{error}"), style="red")
    if cameras:
        watch(cameras)
    return failures


def _as_video(name: str) -> str | int:
    return int(name) if name.isdecimal() else name
