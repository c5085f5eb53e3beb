"""Count the people who cross the middle of two cameras' pictures, to the left and to the right.

It needs the `video` extra, a served detector with the class "person", and `pip install supervision trackers`.

python examples/count_people.py http://127.0.0.1:8000 detr rtsp://door.local/stream rtsp://till.local/stream
"""

import sys

import numpy as np
import supervision as sv
from trackers import ByteTrackTracker

import cutline

url, name, door, till = sys.argv[1:]
cameras = {"door": door, "till": till}
trackers, lines = {camera: ByteTrackTracker() for camera in cameras}, {}

with cutline.connect(url, name) as split:
    for frame in split.watch(cameras, classes=["person"]):
        if frame.source not in lines:
            width, height = frame.image.size
            ends = sv.Point(width // 2, 0), sv.Point(width // 2, height)
            lines[frame.source] = sv.LineZone(*ends, triggering_anchors=[sv.Position.CENTER])
        people = sv.Detections(
            xyxy=np.reshape([one.box for one in frame.boxes], (-1, 4)),
            confidence=np.array([one.score for one in frame.boxes]),
            class_id=np.array([one.index for one in frame.boxes], int),
        )
        # A camera's frames are skipped when the link is busy, so the tracker is told the time of each.
        people = trackers[frame.source].update(people, timestamp=frame.time_s)
        line = lines[frame.source]
        if np.any(line.trigger(people[people.tracker_id >= 0])):
            print(f"{frame.source}: {line.out_count} to the left, {line.in_count} to the right", flush=True)
