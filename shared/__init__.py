"""What both ends agree on: errors, messages, framing and tensor codecs."""

import os

# ONNX Runtime reads this as it is imported, which a model's own library may do before any engine is made.
# Its telemetry would send error texts, and those can hold the values of an input.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
