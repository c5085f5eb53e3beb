"""The engines that run a part of a model's graph.

A backend (`backend.py`) is a library that makes such parts: ONNX Runtime, its providers, OpenVINO or the walker.
`choice.py` times those that this machine has, and picks the one for exact answers.
`trust.py` picks one for each lower precision. `compared.py` checks the less tested ones on each new size of input.
"""
