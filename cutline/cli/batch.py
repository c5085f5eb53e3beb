"""Running many files, of which a bad one fails alone."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from cutline.files.inputs import read_input
from dag.bundle.reader import Bundle
from dag.values import map_leaves, to_tensor
from edge_client.call import Result
from edge_client.split import Split
from edge_client.stream import Slot
from shared.errors import BadInput, CutlineError, LayerFailed, MissingExtra, ReplayDiverged, TooLarge
from shared.preprocess import Preprocess

# These spoil one file, not the run.
OWN_FAULTS = (BadInput, LayerFailed, TooLarge, ReplayDiverged, MissingExtra)


class FileSplit(Split):
    @property
    def bundle(self) -> Bundle | None:
        return self._session.bundle

    def run_files(
        self, paths: list[Path], preprocess: Preprocess | None, as_tensors: bool
    ) -> Iterator[Result | CutlineError]:
        runner = self._session.runner

        def run(path: Path, slot: Slot) -> Result | CutlineError:
            try:
                arguments = runner.as_taken(read_input(path, preprocess))
                return self._run(map_leaves(to_tensor, arguments) if as_tensors else arguments, slot)
            except OWN_FAULTS as error:
                return error

        return self._overlap(paths, run) if len(paths) > 1 else (run(path, Slot()) for path in paths)
