"""The object that `cutline.connect` returns."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

from dag.bundle.calls import Arguments
from dag.bundle.manifest import Outline
from dag.values import copied, map_leaves
from edge_client.call import Result
from edge_client.client import Client
from edge_client.stream import as_arguments
from shared.errors import Unavailable, require
from shared.photos import Photo, photo_array

if TYPE_CHECKING:
    from torch import nn


class Split:
    """A model that runs partly here and partly on a server. It is safe to call from several threads."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._close = weakref.finalize(self, client.close)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the model itself returns for these arguments. NumPy arrays in give arrays out."""
        return self._client.run((args, kwargs)).output

    def run(self, /, *args: Any, **kwargs: Any) -> Result:
        """The same answer, with how it was made."""
        return self._client.run((args, kwargs))

    def stream(self, inputs: Iterable[Any], latest: bool = False) -> Generator[Any, None, None]:
        """The output for each input, in order, with the device, the link and the server working at once.

        An input is a tensor or an array, a tuple of positional arguments or a dict of keywords. With `latest`, inputs
        that arrive while there is no room are skipped for newer ones.
        """
        # Copies, because a camera may fill the same buffer with its next frame.
        frames = (map_leaves(copied, as_arguments(frame)) for frame in inputs)
        yield from self._client.stream(
            frames, lambda frame, slot: self._client.run(frame, slot).output, latest
        )

    def preprocess(self, photo: Photo) -> Any:
        """The model's input for a photo's path, its file's bytes or a PIL image, in NumPy arrays."""
        if (bundle := self._client.bundle_for_photos()) is None:
            raise Unavailable(
                "The preprocessing comes with the bundle, and the server has not been reached yet."
            )
        args, kwargs = self._client.as_taken(((photo_array(bundle.manifest.preprocess, photo),), {}))
        return args[0] if args else next(iter(kwargs.values()))

    def module(self) -> nn.Module:
        """A module to put where the model was, such as in a pipeline or inside another model. It holds no weights."""

        def call(arguments: Arguments) -> tuple[Any, Outline | None]:
            result, bundle = self._client.run(arguments), self._client.bundle
            return (
                result.output,
                bundle.manifest.outline if bundle and bundle.fingerprint == result.version else None,
            )

        return require("edge_client.stand_in", "torch").stand_in(call, self._client.outline)

    @property
    def cuts(self) -> list[str]:
        """The cuts that this client can run, in order."""
        return self._client.cuts

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Split:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
