"""Runs many files for `infer`, so that a bad file fails alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from cutline.files.inputs import is_arrays, read_input
from dag.bundle.manifest import Meaning
from dag.graph.structure import tensors_in
from dag.tasks.answers import View
from dag.values import map_leaves, to_tensor
from edge_client.media.picture import Place, picture_from
from edge_client.media.prediction import Prediction
from edge_client.media.wanted import Wanted
from edge_client.split import Split
from edge_client.stream import Feed, Slot
from shared.errors import BadInput, CutlineError, LayerFailed, MissingExtra, ReplayDiverged, TooLarge
from shared.media.preprocess import Preprocess
from shared.messages import Audited

# These errors fail one file, and the run goes on.
OWN_FAULTS = (BadInput, LayerFailed, TooLarge, ReplayDiverged, MissingExtra)


class FileSplit(Split):
    """A split that also runs files of arrays, and tells `infer` what the model's answers mean."""

    _own: tuple[Preprocess | None, Meaning] | None = None

    def meaning(self, of_own_model: Callable[[], tuple[Preprocess | None, Meaning]]) -> Meaning:
        """Returns what the answers mean. Until the server's bundle is reached, `of_own_model` says that."""
        self._own = None if self._session.bundle else of_own_model()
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
            except OWN_FAULTS as error:
                return error

        return self._overlap([Feed(paths)], run) if len(paths) > 1 else (run(path, Slot()) for path in paths)

    def _predict_arrays(self, path: Path, slot: Slot, wanted: Wanted, as_tensors: bool) -> Prediction:
        given = read_input(path, None)
        arguments, meaning = self._session.runner.as_taken(given), self._described()[1]
        result = self._run(map_leaves(to_tensor, arguments) if as_tensors else arguments, slot)
        height, width = (1, 1, *next(tensors_in(given, arrays=True)).shape)[-2:]
        view, mask = View.of(height, width, None), given[1].get("attention_mask")
        return Prediction(wanted.read(result.output, meaning, view, mask), result, Place(str(path)))
