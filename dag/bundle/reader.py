"""Opens a bundle, and checks each of its files against the manifest before the first use."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import msgpack
from pydantic import ValidationError

from dag.bundle.kinds import Kind
from dag.bundle.manifest import CALIBRATION, DAG, EXAMPLE, FITS, FORMAT_VERSION, MANIFEST, Manifest, ValueInfo
from dag.bundle.migration import migrate, upgraded
from dag.graph.cuts import Cut, cut_names, resolve_cut
from dag.graph.dagfile import parse_dag
from dag.graph.nodes import INPUT, Graph, Value
from shared import codecs
from shared.calibration import Calibration
from shared.codecs.transforms import Transform
from shared.errors import BadBundle, BadInput, one_line


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """Returns what changes when a file is written or replaced. It has ctime, since a copy may keep its mtime."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _damaged(folder: Path, why: str) -> BadBundle:
    return BadBundle(f"The bundle {folder} is damaged: {why}. Run cutline prepare again.")


def _parse_manifest(data: bytes, folder: Path) -> tuple[Manifest, bool]:
    """Returns the manifest, and whether it was stored in an earlier format."""
    try:
        fields = json.loads(data)
        if fields["format_version"] > FORMAT_VERSION:
            raise BadBundle(
                f"{folder} has bundle format {fields['format_version']}, and this Cutline reads up to "
                f"{FORMAT_VERSION}. Upgrade Cutline."
            )
        is_old = fields["format_version"] < FORMAT_VERSION
        manifest = Manifest.model_validate(upgraded(fields) if is_old else fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({one_line(error)})") from error
    for file in manifest.files:
        if file.startswith("/") or ".." in PurePosixPath(file).parts or "\\" in file or ":" in file:
            raise _damaged(folder, f"{MANIFEST} lists {file!r}, which is outside it")
    return manifest, is_old


class Bundle:
    """A prepared model in a folder. It has a `name` and a `folder`, and can be used as a path."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.folder = self._files = folder.resolve()
        self.name = name or Path(os.path.normpath(folder.absolute())).name
        self._verified: dict[str, tuple[int, ...]] = {}
        self._encoders: dict[str, list[Transform | None]] = {}
        self.manifest_bytes = self._read_manifest()
        self.manifest, is_old = _parse_manifest(self.manifest_bytes, self.folder)
        self.graph = self.read_graph()
        self.kind = Kind(self.manifest, self.graph)
        self._named_cut = lru_cache(256)(partial(resolve_cut, self.graph))
        is_old = migrate(self, is_old)
        # In today's format, since a device may lack the files that a migration reads.
        self.served_manifest = self.manifest.model_dump_json().encode() if is_old else self.manifest_bytes

    def _read_manifest(self) -> bytes:
        try:
            return (self.folder / MANIFEST).read_bytes()
        except OSError as error:
            raise BadBundle(
                f"{self.folder} is not a bundle: it has no {MANIFEST} that can be read. Make one with cutline prepare."
            ) from error

    def __repr__(self) -> str:
        return f"Bundle({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def fingerprint(self) -> str:
        """The digest of the model's graph and weights, which names this version of it."""
        return self.manifest.fingerprint

    @cached_property
    def manifest_sha256(self) -> str:
        return hashlib.sha256(self.served_manifest).hexdigest()

    @cached_property
    def architecture(self) -> str:
        """A digest that is equal for bundles that differ only in their weights' values, and so run equally fast."""
        example_bytes = [self.info(value).size_bytes for value in self.inputs]
        nodes = {
            name: (node.weight_bytes, [(one.dtype, one.shape) for one in node.outputs])
            for name, node in self.manifest.nodes.items()
        }
        return hashlib.sha256(json.dumps([self.graph.args, nodes, example_bytes]).encode()).hexdigest()[:32]

    @property
    def cuts(self) -> list[str]:
        """The names of the cuts in order, with `input` first and `output` last."""
        return cut_names(self.graph)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple((INPUT, index) for index in range(len(self.manifest.inputs)))

    @cached_property
    def takes_photos(self) -> bool:
        """Whether a server can make the model's whole answer from a photo."""
        is_returned = any(value in self.inputs for value in self.graph.outputs) and self.kind.has_layers
        return self.manifest.preprocess is not None and len(self.inputs) == 1 and not is_returned

    def cut(self, spec: str | Mapping[str, int]) -> Cut:
        """Returns the cut that a name or a layer map stands for, or raises UnknownCut."""
        return self._named_cut(spec) if isinstance(spec, str) else resolve_cut(self.graph, spec)

    def info(self, value: Value) -> ValueInfo:
        return self.manifest.nodes[value[0]].outputs[value[1]]

    def by_row(self, values: Iterable[Value]) -> bool:
        """Whether each row of these values depends only on the same row of the inputs."""
        return all(self.info(value).rowwise for value in (*self.inputs, *values))

    def layer_files(self, nodes: Iterable[str]) -> list[str]:
        return [file for node in nodes if (file := self.manifest.nodes[node].file)]

    def read(self, file: str) -> bytes:
        """Returns the checked bytes of a file that the manifest lists. They are a copy, so later writes do not show."""
        try:
            with (self._files / file).open("rb") as source:
                data, identity = source.read(), _identity(os.fstat(source.fileno()))
        except OSError as error:
            raise _damaged(self.folder, f"{file} is missing or cannot be read") from error
        self._verify(file, identity, lambda: hashlib.sha256(data).hexdigest())
        return data

    def path(self, file: str) -> Path:
        """Checks a file that the manifest lists against its checksum, and returns its path."""
        path = self._files / file
        try:
            self._verify(file, _identity(path.stat()), partial(file_sha256, path))
        except OSError as error:
            raise _damaged(self.folder, f"{file} is missing or cannot be read") from error
        return path

    def _verify(self, file: str, identity: tuple[int, ...], sha256: Callable[[], str]) -> None:
        if file not in self.manifest.files:
            raise _damaged(self.folder, f"{file} is missing from {MANIFEST}")
        if self._verified.get(file) != identity:
            if sha256() != self.manifest.files[file].sha256:
                raise _damaged(self.folder, f"{file} does not match its checksum")
            self._verified[file] = identity

    def has(self, file: str) -> bool:
        """Whether the file can be read without a download."""
        return file in self.manifest.files

    def fetch(self, files: Iterable[str]) -> None:
        """Makes sure that these files can be read without waiting."""
        for file in files:
            self.path(file)

    def derived(self, name: str, make: Callable[[], bytes]) -> bytes:
        """Returns `make()`, which is slow. A device's bundle keeps the result under `name` for its next start."""
        return make()

    def trust(self, file: str) -> None:
        """Records that the caller has just checked or written `file`, so that it is not hashed until it changes."""
        self._verified[file] = _identity((self._files / file).stat())

    def example_inputs(self) -> list[Any]:
        """Returns the stored example's inputs as arrays. They have the real example's shapes, and made-up values."""
        return codecs.decode(self._example["inputs"])

    def example_outputs(self) -> list[Any] | None:
        """Returns the model's outputs for the stored example as arrays, or None if they were too large to store."""
        records = self._example["result"]
        return None if records is None else codecs.decode(records)

    @cached_property
    def _example(self) -> dict[str, Any]:
        return msgpack.unpackb(self.read(EXAMPLE))

    def calibration(self) -> Calibration | None:
        """Reads the bundle's calibration, or returns None if it has none."""
        path = self.folder / CALIBRATION
        if not path.exists():
            return None
        try:
            calibration = Calibration.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise BadBundle(f"{path} is damaged ({one_line(error)}). Run cutline calibrate again.") from None
        if calibration.fingerprint != self.fingerprint:
            raise BadBundle(f"{path} was measured on other weights. Run cutline calibrate again.")
        return calibration

    def read_fit(self, digest: str) -> bytes:
        """Returns the checked bytes of one of the fitted codec's files."""
        path = self.folder / FITS / digest
        with suppress(OSError):
            if hashlib.sha256(data := path.read_bytes()).hexdigest() == digest:
                return data
        raise BadBundle(
            f"{path} is missing or damaged. Copy it with {CALIBRATION}, or run cutline calibrate again."
        )

    def encoders(self, cut: str) -> list[Transform | None]:
        """Returns the fitted codec's encoder for each value that crosses a calibrated cut, or None where it has none."""
        if cut not in self._encoders:
            calibration = self.calibration()
            assert calibration is not None
            self._encoders[cut] = [
                Transform.from_bytes(self.read_fit(fit.encoder)) if fit else None
                for fit in calibration.fits[cut]
            ]
        return self._encoders[cut]

    def read_graph(self) -> Graph:
        try:
            predecessors = parse_dag(self.read(DAG).decode(), self.folder / DAG).predecessors
            args = {
                node: [(before[which], index) for which, index in self.manifest.nodes[node].args]
                for node, before in predecessors.items()
            }
            graph = Graph(args, self.manifest.aliases)
            for value in graph.consumers:
                self.info(value)
            return graph
        except (BadInput, LookupError, ValueError) as error:
            raise _damaged(self.folder, f"{DAG} and {MANIFEST} disagree ({one_line(error)})") from error
