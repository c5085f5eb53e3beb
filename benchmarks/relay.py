"""The camera's own stream, decoded, resized and run in float32 on ONNX Runtime, with no link in its way.

It shares no code with Cutline. It reads a number of frames on each line, and prints the seconds that they took.
"""

import itertools
import json
import os
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import av
import numpy as np
import onnxruntime as ort
from PIL import Image


def main() -> None:
    graph, clip, core, described = sys.argv[1:]
    os.sched_setaffinity(0, {int(core)})
    resized, box, filter_name = json.loads(described)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    frames = av.open(clip).decode(video=0)
    for line in sys.stdin:
        started = time.perf_counter()
        for frame in itertools.islice(frames, int(line)):
            picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
            picture = picture.resize(resized, Image.Resampling[filter_name]).crop(box)
            session.run(None, {"picture": np.asarray(picture)})
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
