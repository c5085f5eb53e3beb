"""A replayed model, whose own code finishes the call that a device recorded."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from typing import Any

import torch

from cloud_server.models.folders import KeptBundle
from cloud_server.models.served import Served
from dag.bundle.calls import Arguments, unbind
from dag.bundle.manifest import MODEL, Replay, ValueInfo
from dag.engines.hooks import Hooked
from dag.engines.walker.lookups import CheckedLookups, refuse_strays
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT
from dag.graph.structure import Structure, flatten
from dag.profiling.layers import profile_model
from dag.profiling.load import watching_load
from dag.pytorch.devices import at_precision
from dag.pytorch.tensors import decode_tensors, moved
from dag.replay.trace import Replayer
from dag.values import is_array
from shared import codecs, wire
from shared.arrays import dtype_name
from shared.errors import BadInput, BadOption, LayerFailed, one_line
from shared.options import Serving


class ReplayedModel(Served):
    engine_name = "replay"

    def __init__(self, bundle: KeptBundle, replay: Replay, settings: Serving, device: torch.device) -> None:
        if not settings.trust_code:
            raise BadOption(
                f"{bundle.name} is split by replay, which runs the model's own code on the server. "
                "If you trust the bundle, serve it with --trust-code."
            )
        super().__init__(bundle, settings, device)
        self._replay = replay

    def measure(self, whole: Replayer) -> None:
        hooked = Hooked(whole.model, self.bundle.manifest.signature)
        try:
            with at_precision(self.precision, self.device):
                self.profile = watching_load(
                    lambda: profile_model(self.bundle, hooked, "server", self.engine_name)
                )
        except RuntimeError as error:  # such as a forward that makes its tensors on the CPU
            raise BadOption(
                f"The code of {self.bundle.name} fails on {self.device} ({one_line(error)}). "
                "If it was written for the CPU, serve it with --device cpu."
            ) from error

    def warm_up(self, tail: Replayer, cut: Cut) -> None:
        arguments = unbind(self.bundle.manifest.signature, self.bundle.example_inputs())
        _, request = self.whole_request(arguments)
        with suppress(LayerFailed):  # `measure` meets the same error, and reports it
            self.run(tail, cut, request, moved(decode_tensors(request.tensors), self.device))

    def tail_key(self, cut: Cut) -> str:
        return INPUT

    def tail_bytes(self, cut: Cut) -> int:
        return self.bundle.manifest.files[MODEL].size_bytes

    def make_tail(self, cut: Cut, precision: str) -> Replayer:
        return Replayer.load(self.bundle, self._replay, self.device)

    def run(
        self, tail: Replayer, cut: Cut, request: wire.Request, inputs: list[Any]
    ) -> tuple[list[Any], Structure]:
        lookups = CheckedLookups()
        with (
            at_precision(self.precision, self.device),
            lookups if self.device.type == "cuda" else nullcontext(),
        ):
            result = tail(request.trace or [], inputs)
        refuse_strays(lookups.verdict())
        return result

    def whole_request(self, arguments: Arguments) -> tuple[list[Any], wire.Request]:
        inputs, structure = flatten(arguments, arrays=True)
        return inputs, self._request_for(inputs, trace=[["", structure, len(inputs)]])

    def whole_result(self, inputs: list[Any], reply: wire.Reply) -> tuple[list[Any], Structure]:
        return codecs.decode(reply.tensors), reply.structure

    def output_infos(self) -> list[ValueInfo]:
        """Returns the dtypes and ranks of the example's outputs, if stored. The model's code may give any size."""
        return [
            ValueInfo(dtype=dtype_name(leaf.dtype), shape=[None] * len(leaf.shape))
            if is_array(leaf)
            else ValueInfo()
            for leaf in self.bundle.example_outputs() or ()
        ]

    def _check_tensors(self, cut: Cut, request: wire.Request) -> None:
        if request.check:
            raise BadInput(f"{self.bundle.name} is replayed, so it has no drafts to check.")
        if request.trace is None:
            raise BadInput(f"{self.bundle.name} is replayed, so a request needs a trace.")
