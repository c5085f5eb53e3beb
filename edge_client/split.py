"""The object that `cutline.connect` returns, with the calls, streams and predictions that users make on it."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload
from weakref import WeakSet

from dag.bundle.calls import Arguments
from dag.bundle.manifest import Meaning, Outline
from dag.tasks.answers import Postprocessed, View
from dag.tasks.scores import MIN_SCORE
from dag.values import copied, map_leaves
from edge_client.adapt.records import Use
from edge_client.adapt.route import Route
from edge_client.call import Elsewhere, run_call
from edge_client.client import Client
from edge_client.inputs import Input
from edge_client.jobs import THREAD_NAME
from edge_client.media.input import PictureInput
from edge_client.media.picture import Picture, picture_from
from edge_client.media.prediction import LateResult, Prediction
from edge_client.media.sources import Source, feeds_of
from edge_client.media.stills import Stills
from edge_client.media.wanted import Classes, Wanted
from edge_client.network.remote import Outdated
from edge_client.result import Result
from edge_client.session import Session
from edge_client.stream import Feed, Slot, Stream, as_arguments
from shared.errors import BadOption, Unavailable, require
from shared.media.photos import Photo, photo_array
from shared.media.preprocess import Preprocess
from shared.media.video import BadFrame
from shared.wire import BadSource

if TYPE_CHECKING:
    from torch import nn

_STREAMED_FRAMES = 32  # in flight for all of a client's streams together, which is half a server's queue
_ONE_CALLER = threading.RLock()
_OPEN: WeakSet[Split] = WeakSet()

Frame = TypeVar("Frame")
Answer = TypeVar("Answer")
Bound = TypeVar("Bound", bound=Input)
Opened = TypeVar("Opened", bound="Split")


class Split:
    """A model that runs partly here and partly on a server. It is safe to call from several threads.

    An answer is made on one session from start to end, so none mixes two versions.
    """

    def __init__(self, client: Client) -> None:
        self._client, self._pid, self._closing = client, os.getpid(), threading.Lock()
        self._streams: WeakSet[Stream[Any, Any]] = WeakSet()
        _OPEN.add(self)

    @property
    def _session(self) -> Session:
        return self._client.controller.used.session

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns what the model itself returns for these arguments. NumPy arrays in give arrays out."""
        return self._run((args, kwargs), Slot()).output

    def run(self, /, *args: Any, **kwargs: Any) -> Result:
        """Calls the model, and returns its output in a `Result` that says how it was made."""
        return self._run((args, kwargs), Slot())

    def _run(self, arguments: Arguments, slot: Slot) -> Result:
        return self._call(
            lambda route: Input(route.session.runner, route.session.runner.bind(arguments)), slot
        )[0]

    def _call(self, bind: Callable[[Route], Bound], slot: Slot, exact: bool = False) -> tuple[Result, Bound]:
        """Makes a call on the first route whose server answers. `bind` gives its input on a route."""
        if self._closing.locked():
            raise BadOption("This split model is closed. Call cutline.connect again.")
        if os.getpid() != self._pid:  # two processes on one socket would read each other's answers
            raise BadOption(
                "This split model was connected before a fork. Call cutline.connect in each process."
            )
        client, controller = self._client, self._client.controller
        with self._turn():
            client.take_up_versions()
            started, may_follow = time.perf_counter(), True
            route, *spares = controller.routes[slot.use]
            while True:
                session = route.session
                has_spare = any(not (one.outage and session.setup.can_finish) for one in spares)
                try:
                    if has_spare and route.outage:
                        raise Elsewhere
                    given = bind(route)
                    return run_call(controller, route, given, slot, started, has_spare, exact), given
                except Elsewhere:
                    route, *spares = spares
                except Outdated:
                    if not (may_follow and client.versions) or session.deadline_ms is not None:
                        raise
                    client.catch_up(session)
                    started, may_follow = time.perf_counter(), False
                    route, *spares = controller.routes[slot.use]
                slot.acquire()

    def _turn(self) -> AbstractContextManager[Any]:
        return _ONE_CALLER if self._session.runner.stays_on_caller else nullcontext()

    @overload
    def stream(
        self, inputs: Iterable[Any], latest: bool = False, *, results: Literal[True]
    ) -> Generator[Result, None, None]: ...

    @overload
    def stream(
        self, inputs: Iterable[Any], latest: bool = False, results: bool = False
    ) -> Generator[Any, None, None]: ...

    def stream(
        self, inputs: Iterable[Any], latest: bool = False, results: bool = False
    ) -> Generator[Any, None, None]:
        """Yields the output for each input, in order, with the device, the link and the server working at once.

        An input is a tensor or an array, a tuple of positional arguments or a dict of keywords. With `latest`, inputs
        that arrive while there is no room are skipped for newer ones. With `results`, each output comes in its `Result`.
        """

        def run(frame: tuple[int, Arguments], slot: Slot) -> Any:
            result = self._run(frame[1], slot)
            return replace(result, index=frame[0]) if results else result.output

        # Copies, because a camera may fill the same buffer with its next frame.
        frames = enumerate(map_leaves(copied, as_arguments(one)) for one in inputs)
        yield from self._overlap([Feed(frames, latest)], run)

    def _overlap(
        self, feeds: Sequence[Feed[Frame]], run: Callable[[Frame, Slot], Answer]
    ) -> Generator[Answer, None, None]:
        """Runs the feeds' frames as one stream, and yields the answers."""
        controller = self._client.controller

        def window(use: Use) -> int:
            controller.expect(use)
            route = controller.routes[use][0]
            most = route.live_window() if use == "latest" else route.window
            return min(most, max(_STREAMED_FRAMES // len(self._streams), 2))

        if self._session.runner.stays_on_caller:
            self._streams.add(turns := Stream(feeds, lambda frame, _: frame, lambda _: 1))
            with closing(turns.answers()) as frames:
                yield from (run(frame, Slot()) for frame in frames)
        else:
            self._streams.add(stream := Stream(feeds, run, window))
            yield from stream.answers()

    def predict(
        self, photo: Photo, *, top: int = 5, min_score: float = MIN_SCORE, classes: Classes | None = None
    ) -> Prediction:
        """Returns the answer for a photo's path, its file's bytes, a PIL image or an RGB array.

        It has the `top` best classes, or the boxes that score at least `min_score`. With `classes`, which are names or
        indices, no other class is listed.
        """
        return self._predict(picture_from(photo), Slot(), self._wanted(top, min_score, classes))

    def watch(
        self,
        source: Source | Mapping[str, Source],
        fps: float | None = None,
        *,
        top: int = 5,
        min_score: float = MIN_SCORE,
        classes: Classes | None = None,
    ) -> Generator[Prediction, None, None]:
        """Yields the answer for each frame of a video file, an rtsp:// camera, a camera's number or an iterable of pictures.

        A dict of such sources runs them side by side, and each prediction's `source` is its key. `fps` thins each source's
        frames. A camera skips the frames that come while there is no room, and is tried again whenever it is down.
        The other options are those of `predict`.
        """
        wanted, feeds = self._wanted(top, min_score, classes), feeds_of(source, fps)
        by_name = {feed.name: (feed, Stills(self._client.controller)) for feed in feeds}

        def run(picture: Picture, slot: Slot) -> Prediction | None:
            feed, stills = by_name[picture.place.source]
            try:
                return stills.answer(picture, slot, partial(self._predict, picture, slot, wanted))
            except BadFrame as error:
                feed.skip(picture, error)
                return None

        self._client.sources.update(feeds)
        try:
            with closing(self._overlap(feeds, run)) as predictions:
                yield from filter(None, predictions)
        finally:
            self._client.sources.difference_update(feeds)

    def _wanted(self, top: int, min_score: float, classes: Classes | None) -> Wanted:
        """Checks the options, so that an unknown class is an error before any picture is run."""
        wanted = Wanted.of(top, min_score, classes)
        if wanted.classes:
            wanted.indices(self._described()[1])
        return wanted

    def _predict(
        self, picture: Picture, slot: Slot, wanted: Wanted, exact: bool = False, whole: bool = False
    ) -> Prediction:
        min_score = None if whole else wanted.min_score
        bind = partial(PictureInput, picture=picture, min_score=min_score, preprocess=self._described()[0])
        try:
            result, given = self._call(bind, slot, exact)
        except BadSource:
            slot.acquire()
            picture.decode()  # this raises if the fault is the picture's
            picture.refused()
            result, given = self._call(bind, slot, exact)
        finally:
            picture.done()
        manifest = given.bundle.manifest if given.bundle else None
        preprocess, meaning = (manifest.preprocess, manifest.meaning) if manifest else self._described()
        view = View.of(*given.size, preprocess)
        answer = wanted.read(result.output, meaning, view)
        if isinstance(result.output, Postprocessed):
            result = LateResult(result, lambda: self(self.preprocess(picture.image())))
        return Prediction(answer, result, picture.place, view, picture)

    def _described(self) -> tuple[Preprocess | None, Meaning]:
        for versions in self._client.versions:
            versions.takes_photos = True
        with self._turn():
            self._client.take_up_versions()
        if (bundle := self._session.bundle) is None:
            raise Unavailable(
                "The preprocessing comes with the bundle, and the server has not been reached yet. Try again once it is up."
            )
        return bundle.manifest.preprocess, bundle.manifest.meaning

    def preprocess(self, photo: Photo) -> Any:
        """Returns the model's input for a photo, in NumPy arrays."""
        array = photo_array(self._described()[0], photo)
        args, kwargs = self._session.runner.as_taken(((array,), {}))
        return args[0] if args else next(iter(kwargs.values()))

    @property
    def labels(self) -> list[str] | None:
        """The classes' names by index, if the bundle has them."""
        bundle = self._session.bundle
        return list(bundle.manifest.labels) if bundle and bundle.manifest.labels else None

    def module(self) -> nn.Module:
        """Returns a module to put where the model was, such as in a pipeline or another model. It holds no weights."""

        def call(arguments: Arguments) -> tuple[Any, Outline | None]:
            result, bundle = self._run(arguments, Slot()), self._session.bundle
            outline = bundle.manifest.outline if bundle and bundle.fingerprint == result.version else None
            return result.output, outline

        return require("edge_client.stand_in", "torch").stand_in(call, self._outline())

    def _outline(self) -> Outline:
        """Returns the bundle's outline, or that of the user's own model for as long as the bundle is unknown."""
        if bundle := self._session.bundle:
            return bundle.manifest.outline
        return require("dag.pytorch.outline", "torch").outline_of(self._client.versions[0].model)

    @property
    def cuts(self) -> list[str]:
        """The cuts that this client can run, in order."""
        return self._session.runner.cuts

    def close(self) -> None:
        """Cancels what is in flight and ends the background work. Exit and garbage collection do so too."""
        self._end(has_crashed=False)

    def _end(self, has_crashed: bool) -> None:
        if os.getpid() == self._pid and self._closing.acquire(blocking=False):
            if threading.current_thread().name == THREAD_NAME:  # the collector runs there, maybe under a lock
                threading.Thread(target=self._close, args=(has_crashed,), daemon=True).start()
            else:
                self._close(has_crashed)

    def _close(self, has_crashed: bool) -> None:
        for stream in list(self._streams):
            stream.close()
        self._client.close(has_crashed)

    def __enter__(self: Opened) -> Opened:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._end(has_crashed=isinstance(error, Exception) and not isinstance(error, BrokenPipeError))

    def __del__(self) -> None:
        self.close()


@atexit.register
def _close_all() -> None:
    for split in list(_OPEN):
        split.__exit__(None, getattr(sys, "last_value", None), None)
