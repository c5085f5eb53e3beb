"""A picture as the input of one call, which the plan may decode here or leave to the server."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from dag.answers import FOUND_TASKS
from dag.scores import MIN_SCORE
from edge_client.heads.base import Call
from edge_client.pictures.picture import PACKET_SHARE, Offer, Picture
from edge_client.routing.records import Decision
from shared import wire
from shared.photos import needed, preprocessed
from shared.preprocess import Preprocess

if TYPE_CHECKING:
    from edge_client.session import Session

# For outputs that are larger than this, the server is asked for its findings. Masks take a small share of their scores.
_LARGE_REPLY_BYTES, _FINDINGS_BYTES, _MASK_SHARE = 16_000, 500, 0.002
_PATIENCE_S = 0.1  # besides the uploads that are ahead: requests overtake each other at both ends


class PictureCall:
    """After the call, `size` is the upright picture's height and width, and `session` is the one that answered."""

    session: Session
    size: tuple[int, int]

    def __init__(
        self, picture: Picture, min_score: float | None, preprocess: Preprocess | None, is_exact: bool
    ) -> None:
        """With no `min_score`, the whole output is wanted. A call that `is_exact` is never a draft.

        `preprocess` is for as long as the bundle is unknown.
        """
        self._picture, self._min_score, self._preprocess = picture, min_score, preprocess
        self.is_exact = is_exact
        self._offer: Offer | None = None
        self._decoded: Call | None = None
        self.asks_findings = False

    def bind(self, session: Session) -> Call:
        self.session, self._decoded, bundle, runner = session, None, session.bundle, session.runner
        self._preprocess = preprocess = needed(
            bundle.manifest.preprocess if bundle else self._preprocess, self._picture.name
        )
        self._offer = offer = self._picture.offer() if bundle and bundle.takes_photos else None
        if bundle is None or offer is None:
            return self.decoded()
        self.size = offer.size
        blank = np.broadcast_to(np.float32(0), (1, preprocess.channels, *preprocess.window(*offer.size).size))
        call = runner.bind(runner.as_taken(((blank,), {})))
        if call.change:  # a hook must see the real input
            return self.decoded()
        task, output_bytes = (
            bundle.manifest.meaning.task,
            sum(bundle.info(one).size_bytes for one in bundle.graph.outputs),
        )
        is_large = task in FOUND_TASKS and output_bytes > _LARGE_REPLY_BYTES
        self.asks_findings = is_large and not runner.has_own_model and self._min_score is not None
        found_bytes = _FINDINGS_BYTES + _MASK_SHARE * output_bytes * (task == "segmentation")
        cost = session.router.source_cost(
            offer.size_bytes, offer.pixels, found_bytes if self.asks_findings else math.inf
        )
        return call._replace(size=call.size._replace(source=cost), source=self)

    def decoded(self) -> Call:
        if self._decoded is None:
            assert self._preprocess is not None
            session, started, image = self.session, time.perf_counter(), self._picture.decode()
            array, self.size = (
                preprocessed(self._preprocess, image, self._picture.name),
                (image.height, image.width),
            )
            self._decoded = session.runner.bind(session.runner.as_taken(((array,), {})))
            if self._offer:
                session.router.learn_decoding((time.perf_counter() - started) * 1000, self._offer.pixels)
                session.inputs.notice(self._decoded, at_once=False)
        return self._decoded

    def send(self, ask: Callable[..., wire.Reply], decision: Decision) -> wire.Reply:
        """A server that has lost a video's packets gets them again. The last try needs no other request."""
        for _ in range(2):
            try:
                return self._send(ask, decision, whole=False)
            except wire.MissingPackets:
                continue
        return self._send(ask, decision, whole=True)

    def _send(self, ask: Callable[..., wire.Reply], decision: Decision, whole: bool) -> wire.Reply:
        with self._picture.sending(self.session.remote.url, whole) as (source, ahead_bytes):
            cost, patience_s = decision.size.source, 0.0
            if source.frame and cost:
                patience_s = _PATIENCE_S + 2e-3 * decision.measured.link.upload_ms(ahead_bytes)
                source = source._replace(
                    frame=source.frame._replace(patience_ms=min(round(patience_s * 1000), 60_000))
                )
                patience_s += len(source.data) * PACKET_SHARE * cost.server_ms / 1000
            source = source._replace(
                min_score=min(self._min_score or 0, MIN_SCORE) if self.asks_findings else None
            )
            reply = ask(decision.wait_s(sum(map(len, source.data))) + patience_s / 2, source=source)
        self.size = reply.picture or self.size
        return reply
