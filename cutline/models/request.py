"""What a model family is asked for and what it gives back, with the rules that all families share."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from shared.errors import Unavailable, one_line
from shared.preprocess import Preprocess


@dataclass(frozen=True)
class Source:
    model: nn.Module
    preprocess: Preprocess | None = None
    labels: list[str] | dict[int, str] | None = None  # by index; a dict where some indices have no name
    input_shape: tuple[int, ...] | None = None  # with batch 1; only where `preprocess` is None
    code: ModuleType | None = None  # the user's file, which the model's classes may live in
    notes: list[str] = field(default_factory=list)
    example: dict[str, Any] | None = None  # keywords, for text and speech
    outputs: list[str] | None = None  # the fields that are kept unless --outputs says otherwise
    # classification, multi-label, detection, segmentation, embedding or regression, where the source knows it
    task: str | None = None


@dataclass(frozen=True)
class Request:
    spec: str
    weights: Path | None
    num_classes: int | None
    random_weights: bool

    @property
    def pretrained(self) -> bool:
        return self.weights is None and not self.random_weights

    def changes_head(self, published_classes: int) -> bool:
        return self.num_classes not in (None, published_classes)

    def labels(self, published: list[str] | None) -> list[str] | None:
        """The publisher's labels, unless they cannot belong to the weights."""
        return (
            None if not published or self.random_weights or self.changes_head(len(published)) else published
        )

    def notes(self, published_classes: int) -> list[str]:
        if self.pretrained and self.changes_head(published_classes):
            return [
                f"The new head for {self.num_classes} classes is random. Give --weights for a trained one."
            ]
        if self.weights:
            kept = "preprocessing" if self.changes_head(published_classes) else "preprocessing and labels"
            return [f"{self.weights.name} gets the publisher's {kept} unless you give your own."]
        return []

    def download_failed(self, error: Exception) -> Unavailable:
        return Unavailable(
            f"Cannot get the pretrained weights of {self.spec} ({one_line(error).rstrip('.')}). "
            "Give your own with --weights FILE, or go without with --random-weights."
        )
