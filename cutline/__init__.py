"""Split inference for PyTorch. These names are the whole public Python surface, which docs/reference/api.md describes."""

from importlib import import_module
from typing import TYPE_CHECKING

from cutline import _collisions  # noqa: F401 (it checks as it is imported)
from cutline._api import connect, create_app, prepare
from cutline._studies import bench, calibrate, plan
from shared.errors import CutlineError

if TYPE_CHECKING:
    from edge_client.media.prediction import Prediction
    from edge_client.result import Result
    from edge_client.split import Split
else:
    # Imported when they are first used, so that a command starts quickly.
    _HOMES = {
        "Prediction": "edge_client.media.prediction",
        "Result": "edge_client.result",
        "Split": "edge_client.split",
    }

    def __getattr__(name: str) -> type:
        if name not in _HOMES:
            raise AttributeError(f"module 'cutline' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


__all__ = [
    "CutlineError",
    "Prediction",
    "Result",
    "Split",
    "bench",
    "calibrate",
    "connect",
    "create_app",
    "plan",
    "prepare",
]
