"""What `predict` and `watch` return."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import cached_property
from typing import Any

from PIL import Image
from pydantic_core import core_schema

from dag.tasks.answers import Answer, Postprocessed, View
from edge_client.media.picture import Picture, Place
from edge_client.result import Result


class Prediction:
    """The model's answer for one picture: its `top` classes, `boxes`, `segments` or `embedding`, as the task has it.

    `source` names where the picture came from. A frame also has its `index` in that source, its `time_s` since the first
    frame, and from a camera its `captured_at` in UNIX seconds. It is `reused` if it has an earlier, equal frame's answer.
    """

    def __init__(
        self,
        answer: Answer,
        result: Result,
        place: Place,
        view: View | None = None,
        picture: Picture | None = None,
        reused: bool = False,
    ) -> None:
        self.top, self.boxes, self.segments = answer.top, answer.boxes, answer.segments
        self.embedding, self.answer, self.result, self.reused = answer.embedding, answer, result, reused
        self.source, self.index, self.time_s, self.captured_at = place
        self.view, self._picture = view, picture

    @cached_property
    def image(self) -> Image.Image:
        """The upright picture. It is decoded when it is first asked for."""
        assert self._picture is not None
        return self._picture.image()

    def as_json(self) -> dict[str, Any]:
        """Returns the line of `cutline infer --json`, as a dict of plain values."""
        result, line = self.result, dict[str, Any](source=self.source, file=self.source)
        if self.index is not None:
            line |= {"index": self.index, "frame": self.index, "time_s": self.time_s}
            line |= {"captured_at": self.captured_at, "reused": self.reused}
        line |= self.answer.as_json()
        line |= {name: getattr(result, name) for name in ("cut", "codec", "bytes_sent", "ran_locally")}
        line |= {"latency_ms": round(result.timings["total"], 3), "redone": result.redone}
        return line | {"version": result.version} | ({"fallback": result.fallback} if result.fallback else {})

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Yields the items of `as_json`. FastAPI encodes what a route returns with `dict`."""
        return iter(self.as_json().items())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        """Lets a route's return type or a pydantic field be a `Prediction`, which is written as `as_json`."""
        as_json = core_schema.plain_serializer_function_ser_schema(
            cls.as_json, return_schema=core_schema.dict_schema()
        )
        return core_schema.is_instance_schema(cls, serialization=as_json)

    def __repr__(self) -> str:
        names = "source", "index", "time_s", "captured_at", "top", "boxes", "segments", "embedding", "reused"
        return f"Prediction({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class LateResult(Result):
    """A result for which the server sent only what it found. The model's whole output is fetched if it is asked for."""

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
    """Returns a result's output, or its postprocessed form if the output would have to be fetched."""
    return result.postprocessed if isinstance(result, LateResult) else result.output
