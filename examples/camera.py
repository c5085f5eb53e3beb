"""Classify a camera or a video file through a Cutline server. Needs `pip install opencv-python`.

python examples/camera.py http://127.0.0.1:8000 resnet18 0
python examples/camera.py http://127.0.0.1:8000 resnet18 clip.mp4
"""

import sys
from collections.abc import Iterator

import cv2
from PIL import Image

import cutline


def frames(source: int | str) -> Iterator[Image.Image]:
    capture = cv2.VideoCapture(source)
    if not capture.isOpened():
        raise SystemExit(f"Cannot open {source}.")
    try:
        while (frame := capture.read()[1]) is not None:
            yield Image.fromarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
    finally:
        capture.release()


url, name, source = sys.argv[1:]
is_camera = source.isdigit()
with cutline.connect(url, name) as split:
    # A live camera skips the frames that it cannot keep up with; a file keeps every one.
    inputs = map(split.preprocess, frames(int(source) if is_camera else source))
    for scores in split.stream(inputs, latest=is_camera):
        print(f"class {scores.argmax().item()}", flush=True)
