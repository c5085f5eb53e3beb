"""What `predict` and `watch` give."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from PIL import Image

from dag.tasks.answers import Answer, Postprocessed, View
from edge_client.media.picture import Picture
from edge_client.result import Result


@dataclass(frozen=True, kw_only=True)
class Prediction(Answer):
    """The model's answer for one picture, in the terms of its task."""

    result: Result = field(repr=False)
    index: int | None = None  # from `watch`: the frame's place in its source, counted from 0
    time_s: float | None = None  # and its time since the first frame
    reused: bool = False  # nothing had changed, so it has the answer of an earlier frame
    view: View | None = field(default=None, repr=False)
    picture: Picture | None = field(default=None, repr=False, compare=False)

    @cached_property
    def image(self) -> Image.Image:
        """The upright picture. It is decoded when it is first asked for."""
        assert self.picture is not None
        return self.picture.image()


class LateResult(Result):
    """The server sent only what it found, so the model's whole output is fetched if it is ever asked for."""

    postprocessed: Postprocessed
    _fetch: Callable[[], Any]

    def __init__(self, result: Result, fetch: Callable[[], Any]) -> None:
        vars(self).update(
            {one.name: getattr(result, one.name) for one in fields(Result)[1:]},
            postprocessed=result.output,
            _fetch=fetch,
        )

    @cached_property
    def output(self) -> Any:
        return self._fetch()

    def __repr__(self) -> str:
        return f"Result(cut={self.cut!r}, codec={self.codec!r}, bytes_sent={self.bytes_sent}, ...)"


def brief_output(result: Result) -> Any:
    """Its output, or its postprocessed form if the output would have to be fetched."""
    return result.postprocessed if isinstance(result, LateResult) else result.output
