"""Classify a camera or a video file through a Cutline server. Needs `pip install opencv-python`.

python examples/camera.py http://127.0.0.1:8000 resnet18 0
python examples/camera.py http://127.0.0.1:8000 resnet18 clip.mp4
"""

import sys
from collections.abc import Iterator

import cv2
import torch

import cutline

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def frames(source: int | str) -> Iterator[torch.Tensor]:
    capture = cv2.VideoCapture(source)
    if not capture.isOpened():
        raise SystemExit(f"Cannot open {source}.")
    try:
        while (frame := capture.read()[1]) is not None:
            pixels = cv2.cvtColor(cv2.resize(frame, (224, 224)), cv2.COLOR_BGR2RGB)
            yield ((torch.from_numpy(pixels).permute(2, 0, 1) / 255 - MEAN) / STD)[None]
    finally:
        capture.release()


url, name, source = sys.argv[1:]
is_camera = source.isdigit()
with cutline.connect(url, name) as split:
    # A live camera skips the frames that it cannot keep up with; a file keeps every one.
    for scores in split.stream(frames(int(source) if is_camera else source), latest=is_camera):
        print(f"class {scores.argmax().item()}: {scores.softmax(1).max().item():.0%}", flush=True)
