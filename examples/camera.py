"""Print what a detector sees in a camera or a video. It needs the `video` extra.

python examples/camera.py http://127.0.0.1:8000 detr rtsp://camera.local/stream
python examples/camera.py http://127.0.0.1:8000 detr 0
"""

import sys

import cutline

url, name, source = sys.argv[1:]
with cutline.connect(url, name) as split:
    for frame in split.watch(int(source) if source.isdecimal() else source):
        print(f"{frame.time_s:.1f} s:", [one.label for one in frame.boxes or frame.top[:1]], flush=True)
