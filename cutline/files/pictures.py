"""Draws an answer's boxes, masks or best label on its photo."""

from __future__ import annotations

import colorsys

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dag.tasks.answers import Answer, View

Colour = tuple[int, int, int]
_NAMED_SHARE = 0.002  # of the picture; smaller segments are coloured but not named
_MASK_OPACITY = 130


def _colour(index: int) -> Colour:
    """Returns a class's colour. Steps of the golden ratio keep neighbouring classes far apart."""
    red, green, blue = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


class _Canvas:
    def __init__(self, photo: Image.Image, view: View) -> None:
        self.image, self._view = photo.copy(), view
        self._draw, self.line = ImageDraw.Draw(self.image), max(round(max(photo.size) / 300), 2)
        self._font, self.tag_height = ImageFont.load_default(6 * self.line), 8 * self.line

    def tint(self, mask: np.ndarray, colour: Colour) -> None:
        """Colours the pixels of a mask, which covers the model's input at any resolution."""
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
        """Writes a label at this point, or as near to it as fits inside the picture."""
        width, height = self._draw.textlength(text, self._font) + 2 * self.line, self.tag_height
        x, y = max(min(x, self.image.width - width), 0), max(min(y, self.image.height - height), 0)
        self._draw.rectangle((x, y, x + width, y + height), colour)
        self._draw.text((x + self.line, y), text, "black", self._font)


def drawn(photo: Image.Image, answer: Answer, view: View) -> Image.Image:
    canvas, boxes = _Canvas(photo, view), (answer.boxes or ())[::-1]  # the surest on top
    for one in boxes:
        if one.mask is not None:
            canvas.tint(one.mask, _colour(one.index))
        canvas.frame(one.box, _colour(one.index))
    for one in boxes:
        canvas.tag(
            one.box[0], one.box[1] - canvas.tag_height, f"{one.label} {one.score:.0%}", _colour(one.index)
        )
    segments = [part for part in answer.segments or () if "background" not in part.label.lower()]
    for part in segments:
        canvas.tint(part.mask, _colour(part.index))
    for line, part in enumerate(segments):
        if part.share >= _NAMED_SHARE and (y := line * canvas.tag_height) < 0.9 * photo.height:
            canvas.tag(0, y, f"{part.label} ({part.share:.1%})", _colour(part.index))
    for best in answer.top[:1]:
        canvas.tag(0, 0, f"{best.label} {best.score:.0%}", _colour(best.index))
    return canvas.image
