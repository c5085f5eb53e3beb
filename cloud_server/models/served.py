"""One bundle as the server runs it: what a valid request looks like, and the tail for each cut."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from itertools import zip_longest
from typing import Any

import torch

from cloud_server.models.folders import KeptBundle
from dag.bundle.calls import Arguments
from dag.bundle.manifest import ValueInfo
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT
from dag.graph.sizes import Shapes
from dag.graph.structure import Structure
from shared import codecs, wire
from shared.calibration import FLOAT32, Calibration
from shared.codecs import Fitted, codec_named
from shared.codecs.records import DECODER, declared_bytes
from shared.errors import BadOption, TooLarge, UnknownCut
from shared.messages import Profile
from shared.options import Serving


class Served(ABC):
    """One version of a served model. A *tail* is its engine for everything after one cut, at one precision."""

    engine_name: str
    profile: Profile
    precision, precision_agreement = FLOAT32, 1.0

    def __init__(self, bundle: KeptBundle, settings: Serving, device: torch.device) -> None:
        self.bundle, self.settings, self.device = bundle, settings, device
        self.place = str(device)  # where it computes. A provider takes its tensors on the CPU.
        self.used_at = time.monotonic()
        self.calibration: Calibration | None = None
        self.calibration_id: str | None = None
        # The calibration's digest, for each precision that passed its check here.
        self.checked: dict[str, str] = {}
        self._calibrated_at: int | None = None

    def take_profile(self, other: Served) -> bool:
        """Copies another version's profile if that is valid for this version, and returns whether it did."""
        same_weights = other.bundle.fingerprint == self.bundle.fingerprint
        theirs, ours = ((one.bundle.architecture, one.engine_name, one.precision) for one in (other, self))
        if theirs != ours or (self.precision != FLOAT32 and not same_weights):
            return False
        self.profile = other.profile.model_copy(update={"fingerprint": self.bundle.fingerprint})
        self.precision_agreement = other.precision_agreement
        return True

    @abstractmethod
    def measure(self, whole: Any) -> None:
        """Profiles this machine with `whole`, the tail of the `input` cut, which warms it up as well."""

    @abstractmethod
    def warm_up(self, tail: Any, cut: Cut) -> None:
        """Runs a new tail on a GPU, whose first runs load kernels and take many times as long."""

    @abstractmethod
    def tail_key(self, cut: Cut) -> str:
        """Returns a key that is equal for cuts that share their tails."""

    @abstractmethod
    def tail_bytes(self, cut: Cut) -> int:
        """Estimates the memory that a cut's tail holds."""

    @abstractmethod
    def make_tail(self, cut: Cut, precision: str) -> Any: ...

    @abstractmethod
    def run(
        self, tail: Any, cut: Cut, request: wire.Request, inputs: list[Any]
    ) -> tuple[list[Any], Structure]:
        """Runs a tail, and returns its outputs, with their structure if the device cannot know it."""

    @abstractmethod
    def _check_tensors(self, cut: Cut, request: wire.Request) -> None: ...

    @abstractmethod
    def whole_request(self, arguments: Arguments) -> tuple[list[Any], wire.Request]:
        """Returns a call's arrays, and the request that a device that runs no layer would send for it."""

    @abstractmethod
    def whole_result(self, inputs: list[Any], reply: wire.Reply) -> tuple[list[Any], Structure]:
        """Returns the arrays of the model's result for such a request, and how they nest."""

    @abstractmethod
    def output_infos(self) -> list[ValueInfo]:
        """Returns what is known of each array of the model's result."""

    def _request_for(self, sent: list[Any], **fields: Any) -> wire.Request:
        tensors = [codecs.encode(array, codecs.RAW) for array in sent]
        return wire.Request(fingerprint=self.bundle.fingerprint, cut=INPUT, tensors=tensors, **fields)

    def grown_bytes(self, cut: Cut, shapes: Shapes) -> int:
        """Estimates what a tail goes on holding, besides `tail_bytes`, once it has run inputs of these shapes."""
        return 0

    def engine_of(self, tail: Any, shapes: Shapes) -> str:
        return self.engine_name

    def batchable(self, cut: Cut) -> bool:
        return False

    def batched_shapes(self, cut: Cut, shapes: Shapes, count: int) -> list[list[int]] | None:
        """Returns the input shapes of `count` such requests run together, or None if the bundle forbids them."""
        return None

    def calibration_changed(self) -> bool:
        return self.bundle.calibration_changed() or self._calibrated_at != self.bundle.calibrated_at

    def read_calibration(self, quiet: threading.Lock) -> None:
        """Takes up the folder's calibration and checks its precisions, so that calibrating needs no restart."""
        self.bundle.follow_calibration()
        stamp, calibration = self.bundle.calibrated_at, self.bundle.calibration()
        self.check_precisions(calibration, quiet)
        self._calibrated_at, self.calibration = stamp, calibration
        self.calibration_id = wire.checksum(calibration.model_dump_json().encode()) if calibration else None

    def check_precisions(self, calibration: Calibration | None, quiet: threading.Lock) -> None:  # noqa: B027
        """Checks and profiles the calibration's lower precisions, if it has any. Holding `quiet` pauses requests."""

    def precision_for(self, wanted: str | None, digest: str | None) -> str:
        """Returns the precision to run at. It is float32 if the wanted one was not checked with the device's calibration."""
        if wanted is None or wanted == self.precision:
            return self.precision
        return wanted if digest and self.checked.get(wanted) == digest else FLOAT32

    def check(self, request: wire.Request) -> Cut:
        """Checks that a request's records are what its cut sends, without allocating them, and returns that cut.

        Each fitted record is given its decoder, which it keeps even if the calibration changes while it waits.
        """
        bundle = self.bundle
        cut = bundle.cut(request.cut)
        if codec_named(request.codec) is None:
            raise BadOption("A request names the codec that it used, not 'auto'.")
        if cut.local:
            raise UnknownCut(f"The cut {request.cut[:200]!r} leaves nothing for the server to run.")
        if request.warm:
            return cut
        size_bytes = sum(map(declared_bytes, request.tensors))
        if size_bytes > self.settings.max_body_mb * 1e6:
            raise TooLarge(
                f"The tensors would take {size_bytes:,} bytes; the limit is {self.settings.max_body_mb:g} MB. "
                "Send a smaller batch, or raise the server's --max-body-mb."
            )
        self._check_tensors(cut, request)
        for record, decoder in zip_longest(request.tensors, bundle.decoders.get(cut.key, ())):
            if isinstance(codecs.CODECS.get(str(record.get("codec"))), Fitted):
                if not (
                    decoder and isinstance(record.get("data"), list) and record["data"][:1] == [decoder.key]
                ):
                    raise wire.OtherCalibration(
                        f"The request's codec was fitted by another calibration of {bundle.name} than the server's. "
                        "Send exact tensors, or connect again."
                    )
                record[DECODER] = decoder
        return cut
