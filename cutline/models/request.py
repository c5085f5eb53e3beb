"""The request that each family's loader takes, and the source that it returns."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import nn

from cutline.models.options import Loading
from cutline.models.transforms import Unstorable, describe
from shared.errors import Unavailable, one_line
from shared.media.preprocess import Preprocess

Labels = list[str] | dict[int, str]  # by index: a dict where the indices are not 0, 1, 2 and so on


@dataclass
class Source:
    """A loaded model, with what its publisher says of its input and its answer. Its loader fills it in."""

    model: nn.Module
    preprocess: Preprocess | None = None
    labels: Labels | None = None
    input_shape: tuple[int, ...] | None = None  # with batch 1; only where `preprocess` is None
    code: ModuleType | None = None  # the user's file, which the model's classes may live in
    notes: list[str] = field(default_factory=list)
    example: dict[str, Any] | None = None  # keywords, for text and speech
    outputs: list[str] | None = None  # the fields that are kept unless --outputs says otherwise
    # classification, multi-label, detection, segmentation, embedding or regression, where the source knows it
    task: str | None = None
    embedding: dict[str, Any] | None = None  # the publisher's pooling, as fields of `Meaning`
    no_embedding: str | None = None  # why that pooling cannot be followed
    unstorable: str | None = None  # why a bundle cannot hold the publisher's preprocessing
    advice: str | None = None  # for whoever gives no preprocessing of their own
    closed: Collection[str] = ()  # modules that stay one layer at any depth
    is_random: bool = False

    def take_photos(self, transform: Any, channels: int | None = None) -> None:
        """Sets the publisher's preprocessing, or the reason why a bundle cannot hold it."""
        try:
            self.preprocess, self.input_shape = describe(transform, channels), None
        except Unstorable as error:
            self.unstorable = str(error)
            self.notes.append(f"It will take no photos. {error}")


class Request(Loading):
    """Which model and weights the user asked for, with the rules about them that all families share."""

    spec: str

    @property
    def pretrained(self) -> bool:
        return self.weights is None and not self.random_weights

    def changes_head(self, published_classes: int) -> bool:
        return self.num_classes not in (None, published_classes)

    def labels(self, published: Labels | None) -> Labels | None:
        """Returns the publisher's labels, unless they cannot belong to these weights."""
        fits = published and not self.random_weights and not self.changes_head(len(published))
        return published if fits else None

    def notes(self, published_classes: int) -> list[str]:
        if self.num_classes == 0:
            return []
        if self.pretrained and self.changes_head(published_classes):
            return [
                f"The new head for {self.num_classes} classes is random. Give --weights for a trained one."
            ]
        if self.weights:
            kept = "preprocessing" if self.changes_head(published_classes) else "preprocessing and labels"
            return [f"{self.weights.name} has no {kept} of its own, so the publisher's are the default."]
        return []

    @contextmanager
    def downloading(self) -> Iterator[None]:
        """Turns any failure into an error that says how to do without the publisher's weights."""
        try:
            yield
        except Exception as error:
            raise Unavailable(
                f"Cannot get the pretrained weights of {self.spec} ({one_line(error).rstrip('.')}). "
                "Give your own with --weights FILE, or go without with --random-weights."
            ) from error
