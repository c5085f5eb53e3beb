"""A photo with a detector's boxes or a segmenter's masks drawn on it."""

from __future__ import annotations

import colorsys
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dag.answers import Legend, View
from dag.detections import detections_in, pixel_scores

Colour = tuple[int, int, int]
_NAMED_SHARE = 0.002  # of the picture; smaller segments are coloured but not named
_MASK_OPACITY = 130


def _colour(index: int) -> Colour:
    """Steps of the golden ratio keep neighbouring classes far apart."""
    red, green, blue = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


class _Canvas:
    def __init__(self, photo: Image.Image, view: View) -> None:
        self.image, self._view = photo.copy(), view
        self._draw, self.line = ImageDraw.Draw(self.image), max(round(max(photo.size) / 300), 2)
        self._font, self.tag_height = ImageFont.load_default(6 * self.line), 8 * self.line

    def tint(self, mask: np.ndarray, colour: Colour) -> None:
        """`mask` covers the model's input, at any resolution."""
        left, top, right, bottom = (
            self._view.in_photo(np.array([0, 0, 1, 1]), True).round().astype(int).tolist()
        )
        alpha = Image.fromarray(mask.astype(np.uint8) * _MASK_OPACITY)
        self.image.paste(colour, (left, top, right, bottom), alpha.resize((right - left, bottom - top)))

    def frame(self, box: list[float], colour: Colour) -> None:
        self._draw.rectangle(
            (*np.minimum(box[:2], box[2:]), *np.maximum(box[:2], box[2:])), None, colour, self.line
        )

    def tag(self, x: float, y: float, text: str, colour: Colour) -> None:
        """It is moved inside the picture."""
        width, height = self._draw.textlength(text, self._font) + 2 * self.line, self.tag_height
        x, y = max(min(x, self.image.width - width), 0), max(min(y, self.image.height - height), 0)
        self._draw.rectangle((x, y, x + width, y + height), colour)
        self._draw.text((x + self.line, y), text, "black", self._font)


def drawn(
    photo: Image.Image, output: Any, legend: Legend, view: View, min_score: float
) -> Image.Image | None:
    """None if the output has neither boxes nor masks."""
    canvas = _Canvas(photo, view)
    if pictures := detections_in(output, legend.classes, min_score):
        found = pictures[0]
        colours, boxes = (
            list(map(_colour, found.classes)),
            view.in_photo(found.boxes, found.relative).tolist(),
        )
        for index in reversed(range(len(boxes))):
            if found.masks is not None:
                canvas.tint(found.masks[index], colours[index])
            canvas.frame(boxes[index], colours[index])
        for index in reversed(range(len(boxes))):  # the surest on top
            text = f"{legend.label(found.classes[index])} {found.scores[index]:.0%}"
            canvas.tag(boxes[index][0], boxes[index][1] - canvas.tag_height, text, colours[index])
    elif (scores := pixel_scores(output, legend.classes)) is not None:
        best = scores[0].argmax(0)
        classes, counts = np.unique(best, return_counts=True)
        shown = [
            index for index in classes[np.argsort(-counts)] if "background" not in legend.label(index).lower()
        ]
        for index in shown:
            canvas.tint(best == index, _colour(index))
        y = 0.0
        for index in shown:
            if (share := np.mean(best == index)) >= _NAMED_SHARE and y < 0.9 * photo.height:
                canvas.tag(0, y, f"{legend.label(index)} ({share:.1%})", _colour(index))
                y += canvas.tag_height
    else:
        return None
    return canvas.image
