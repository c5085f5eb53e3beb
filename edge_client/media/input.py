"""A picture as the input of one call, which the plan may decode here or leave to the server."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np

from dag.engines.rows import Rows
from dag.tasks.answers import FOUND_TASKS, Postprocessed
from dag.tasks.scores import MIN_SCORE
from edge_client.adapt.records import Decision, Record
from edge_client.adapt.route import Route
from edge_client.inputs import Ask, Input
from edge_client.media.picture import PACKET_SHARE, Picture
from edge_client.runners.base import Call, Head
from shared import wire
from shared.codecs import SOURCE
from shared.media.photos import needed, preprocessed, size_of
from shared.media.preprocess import Preprocess

# For outputs that are larger than this, the server sends boxes or masks. Masks take a small share of their scores.
_LARGE_REPLY_BYTES, _BOXES_BYTES, _MASK_SHARE = 16_000, 500, 0.002


class PictureInput(Input):
    """A picture as a call's input. Its `call` holds a blank of the right size while the picture may be sent as it came."""

    def __init__(
        self, route: Route, picture: Picture, min_score: float | None, preprocess: Preprocess | None
    ) -> None:
        """Prepares a picture for a call. `min_score=None` asks for all outputs. `preprocess` serves with no bundle."""
        self.runner, self.bundle, self._route = route.session.runner, route.session.bundle, route
        bundle, self._picture, self._min_score = self.bundle, picture, None
        self._preprocess = needed(bundle.manifest.preprocess if bundle else preprocess, picture.name)
        self._decoded: Call | None = None
        self._decoding_ms, self._server = 0.0, route.session.remote.url
        self._offer = offer = picture.offer(self._server) if bundle and bundle.takes_photos else None
        if bundle and offer:
            self.size = offer.size  # the upright picture's height and width
            shape = 1, self._preprocess.channels, *self._preprocess.window(*offer.size).size
            self.call = self._bound(np.broadcast_to(np.float32(0), shape))
        if not (bundle and offer) or self.call.change:  # a hook must see the real input
            self._offer, self.call = None, self._tensors().call
            return
        task = bundle.manifest.meaning.task
        output_bytes = sum(bundle.info(one).size_bytes for one in bundle.graph.outputs)
        reply_bytes = math.inf
        is_large = task in FOUND_TASKS and output_bytes > _LARGE_REPLY_BYTES
        if is_large and min_score is not None and not self.runner.has_own_model:
            self._min_score = min(min_score, MIN_SCORE)
            reply_bytes = _BOXES_BYTES + _MASK_SHARE * output_bytes * (task == "segmentation")
        cost = route.source_cost(offer.size_bytes, offer.pixels, reply_bytes)
        self.call = self.call._replace(size=self.call.size._replace(source=cost))

    def _bound(self, array: np.ndarray) -> Call:
        return self.runner.bind(self.runner.as_taken(((array,), {})))

    def _tensors(self) -> Input:
        """The picture, decoded and preprocessed on the device."""
        if self._decoded is None:
            started, image = time.perf_counter(), self._picture.decode(self._preprocess)
            self._decoded = self._bound(preprocessed(self._preprocess, image, self._picture.name))
            self.size, self._decoding_ms = size_of(image), (time.perf_counter() - started) * 1000
        return Input(self.runner, self._decoded)

    def _is_sent(self, decision: Decision) -> bool:
        return self._offer is not None and decision.plan.first.codec is SOURCE

    def head(self, decision: Decision) -> AbstractContextManager[Head]:
        if self._is_sent(decision):
            return self._undecoded(decision)
        return Input(self.runner, self._tensors().call._replace(is_redo=self.call.is_redo)).head(decision)

    @contextmanager
    def _undecoded(self, decision: Decision) -> Iterator[Head]:
        def finish_locally() -> Any:
            running.close()
            with self.runner.run(self._route.planner.local, self._tensors().call, with_tail=True) as head:
                return head.finish_locally()

        with ExitStack() as running:
            head = running.enter_context(super().head(decision))._replace(finish_locally=finish_locally)
            if self._min_score is not None:
                head = head._replace(assemble=lambda reply: Postprocessed(reply.values), returned=None)
            yield head

    def send(self, head: Head, decision: Decision, ask: Ask) -> wire.Reply:
        if not self._is_sent(decision):
            return super().send(head, decision, ask)
        link, cost = decision.measured.link, decision.size.source

        def ask_for(source: wire.Source, ahead_bytes: int) -> wire.Reply:
            wait_s = decision.wait_s(sum(map(len, source.data)))
            # Requests overtake each other, so the server waits for those that are ahead.
            if source.frame and cost:
                patience_ms = min(round(link.rtt_ms + 2 * link.upload_ms(ahead_bytes)), wire.MAX_PATIENCE_MS)
                frame = source.frame._replace(patience_ms=patience_ms if ahead_bytes else 0)
                source, decoding_ms = (
                    source._replace(frame=frame),
                    len(source.data) * PACKET_SHARE * cost.server_ms,
                )
                wait_s += (link.upload_ms(ahead_bytes) + decoding_ms) / 1000
            return ask(wait_s, source=source._replace(min_score=self._min_score))

        reply = self._picture.send(self._server, ask_for)
        self.size = reply.picture or self.size
        return reply

    def redo(self, rows: Rows) -> Input:
        return self.again()

    def again(self) -> Input:
        (again := copy.copy(self)).call = self.call._replace(is_redo=True)
        return again

    def traits(self, reply: wire.Reply | None) -> list[float]:
        return (reply.traits or []) if reply and reply.picture else self._tensors().traits(reply)

    def describe(self, record: Record, takes_sample: Callable[[], bool]) -> None:
        if self._decoded:
            self._tensors().describe(record, takes_sample)
            record.decoding = self._offer and (self._decoding_ms, self._offer.pixels)
