"""Takes one inference request through the limits, the queue and the metrics, whichever route it came by."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from cloud_server.access import CALLER
from cloud_server.fleet import Fleet
from cloud_server.jobs import Job
from cloud_server.models.served import Served
from cloud_server.state import State
from dag.bundle.calls import Arguments, photo_arguments
from dag.graph.cuts import Cut
from dag.graph.nodes import INPUT
from dag.graph.structure import Structure, unflatten
from dag.pytorch.tensors import decode_tensors
from dag.tasks.agreement import input_traits
from dag.tasks.answers import FOUND_TASKS, postprocess
from dag.values import like
from shared import codecs, wire
from shared.calibration import FLOAT32
from shared.codecs.records import declared_bytes
from shared.errors import BadInput, MissingExtra, WeightsMismatch
from shared.media.photos import size_of
from shared.messages import DeviceReport

Value = TypeVar("Value")

_SMALL_BYTES = 32_000  # these are decoded in less time than it takes to wake a thread


class Exchange:
    """One inference request. It holds its body's bytes, and then its place in the queue, until the `with` block ends."""

    def __init__(self, name: str, http: Request) -> None:
        self._opened = self._arrived = time.perf_counter()
        self._state: State = http.app.state.cutline
        self._name, self._http, self._admitted = name, http, False
        self._sender: str = http.scope[CALLER].sender
        self._reply: wire.Reply | None = None
        self.received_bytes = self._held_bytes = 0
        self._state.versions.of(name)  # an unknown one is refused before its body is read

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, *_: object) -> None:
        self._hold(-self._held_bytes)
        self._state.scheduler.places.add(self._sender, -self._admitted)

    def _hold(self, size_bytes: int) -> None:
        self._state.scheduler.bytes.add(self._sender, size_bytes)
        self._held_bytes += size_bytes

    async def receive(self) -> bytes:
        """Reads the body, and raises Overloaded as soon as the queue has no room for it."""
        scheduler, sender, chunks = self._state.scheduler, self._sender, []
        scheduler.check_room(sender)
        async for chunk in self._http.stream():
            scheduler.check_room(sender, len(chunk))
            self._hold(len(chunk))
            self.received_bytes += len(chunk)
            chunks.append(chunk)
        self._arrived = time.perf_counter()
        scheduler.places.add(sender, 1)
        self._admitted = True
        return b"".join(chunks)

    async def _convert(self, work: Callable[[], Value]) -> Value:
        return await self._state.converters.run(self._sender, work)

    async def _tail(self, served: Served, cut: Cut, precision: str) -> Any:
        state = self._state
        return state.engines.find(served, cut, precision) or await asyncio.wrap_future(
            state.loader.submit(state.load, served, cut, precision)
        )

    async def run(self, request: wire.Request, is_picture: bool = False) -> wire.Reply:
        """Checks a request against its cut, makes any engine that it lacks, and waits for the scheduler's reply."""
        tail = exact_tail = None
        while tail is None or exact_tail is None:  # again only if the model was reloaded meanwhile
            served = self._state.model(self._name, request.fingerprint)
            cut = served.check(request)
            first, surer = (
                served.precision_for(one, request.ranges)
                for one in (request.precision, request.redo_precision or FLOAT32)
            )
            tail = await self._tail(served, cut, first)
            exact_tail = await self._tail(served, cut, surer) if request.check and first != FLOAT32 else tail
        if request.warm:
            reply = wire.Reply(engine=served.engine_of(tail, ()), queue_ms=self._state.scheduler.queue_ms)
        else:
            inputs = await self._decode(request)
            # On a CPU a batch of pictures saves nothing, and its replies would come in a burst that stalls their stream.
            is_alone = is_picture and served.place == "cpu"
            job = Job(served, cut, request, inputs, tail, exact_tail, self._arrived, is_alone, self._sender)
            reply = self._reply = await self._queued(job)
        reply.receive_ms, reply.server_ms = (self._arrived - self._opened) * 1000, self.server_ms
        return reply

    async def _decode(self, request: wire.Request) -> list[Any]:
        """Decodes the request's tensors. They wait in the queue decoded, so that size now counts against its limit."""
        scheduler, size_bytes = self._state.scheduler, sum(map(declared_bytes, request.tensors))
        if (more_bytes := size_bytes - self._held_bytes) > 0:
            scheduler.check_room(self._sender, more_bytes, places=0)
            self._hold(more_bytes)
        decode = partial(decode_tensors, request.tensors, size_bytes)
        is_raw = all(record.get("codec", "raw") == "raw" for record in request.tensors)
        return decode() if is_raw or size_bytes < _SMALL_BYTES else await self._convert(decode)

    async def _queued(self, job: Job) -> wire.Reply:
        scheduler, done = self._state.scheduler, asyncio.wrap_future(job.done)
        if job.request.aside:
            scheduler.submit_aside(job)
            return await done
        scheduler.submit(job)
        if scheduler.places.total == 1:
            return await done
        # It may have to wait, and should not run if its device hangs up meanwhile.
        hung_up = asyncio.ensure_future(self._http.receive())
        try:
            await asyncio.wait([done, hung_up], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        finally:
            hung_up.cancel()
        if not done.done() and scheduler.withdraw(job):
            raise ClientDisconnect
        return await done

    async def run_whole(
        self,
        version: str | None,
        read: Callable[[Served], Arguments],
        write: Callable[[Served, list[Any], Structure], Value],
    ) -> Value:
        """Runs the whole model for a client that runs no layer. `read` and `write` are called off the event loop."""
        served = self._state.model(self._name, version)

        def request() -> tuple[list[Any], wire.Request]:
            return served.whole_request(read(served))

        inputs, message = await self._convert(request)
        try:
            reply = await self.run(message)
        except WeightsMismatch:  # a rollout let this version go meanwhile
            return await self.run_whole(version, read, write)
        if device := self._http.scope[CALLER].device:  # it sends no reports, and must not be taken for silent
            names = {"name": device.name, "model": self._name, "version": served.bundle.fingerprint}
            await self._state.cluster.ask(Fleet.add, DeviceReport(**names, calls=1, next_report_s=None))
        return await self._convert(lambda: write(served, *served.whole_result(inputs, reply)))

    async def run_source(self, request: wire.Request, source: wire.Source) -> wire.Reply:
        """Decodes a photo or a video's frame, and answers as if the device had sent its tensor."""
        served = self._state.model(self._name, request.fingerprint)
        bundle, meaning = served.bundle, served.bundle.manifest.meaning
        is_found = source.min_score is not None
        if request.cut != INPUT or not bundle.takes_photos or (is_found and meaning.task not in FOUND_TASKS):
            raise wire.BadSource(
                "A source is for the cut input of a model that takes photos, and a min_score is for boxes and masks."
            )
        read = await self._state.sources.reader(source, self._sender, bundle.manifest.preprocess)

        def decode() -> tuple[tuple[int, int], list[Any], wire.Request]:
            try:
                image = read()
                return size_of(image), *served.whole_request(photo_arguments(bundle.manifest, image))
            except (BadInput, MissingExtra) as error:
                raise wire.BadSource(str(error)) from error

        def find() -> list[dict[str, Any]]:
            leaves, structure = served.whole_result(inputs, reply)
            found = postprocess(unflatten(structure, like(leaves, ())), meaning, source.min_score or 0)
            return [codecs.encode(array, codecs.ZSTD) for array in found.arrays]

        size, inputs, whole = await self._convert(decode)
        asked = {
            name: getattr(request, name)
            for name in ("timeout_ms", "precision", "ranges", "check", "redo_precision", "aside")
        }
        reply = await self.run(
            whole.model_copy(update=asked | {"codec": "raw" if is_found else "zstd"}), is_picture=True
        )
        if is_found:
            reply.tensors, reply.structure = await self._convert(find), None
        reply.traits = input_traits(inputs) if request.ranges else None
        reply.picture, reply.server_ms = size, self.server_ms
        return reply

    @property
    def server_ms(self) -> float:
        return (time.perf_counter() - self._arrived) * 1000

    def respond(self, body: bytes, media_type: str, headers: Mapping[str, str] | None = None) -> Response:
        if self._reply:  # it is counted once the reply has been sent
            counted = self._name, self._reply, self.received_bytes, len(body)
            asyncio.get_running_loop().call_soon(self._state.metrics.answered, *counted)
        return Response(body, headers=headers, media_type=media_type)


def binary_schema(media_type: str) -> dict[str, Any]:
    """Returns the OpenAPI description of a body that a route reads or writes by itself."""
    return {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}
