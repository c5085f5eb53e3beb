"""Split inference for PyTorch. These four names are the whole public Python surface."""

from cutline import _collisions  # noqa: F401 (it checks as it is imported)
from cutline._api import connect, create_app, prepare
from shared.errors import CutlineError

__all__ = ["CutlineError", "connect", "create_app", "prepare"]
