"""Raises on import if one of the application's modules hides one of Cutline's packages, which have plain names."""

from importlib.util import find_spec
from pathlib import Path

_ROOT = Path(__file__).parents[1].resolve()

for _name in ("shared", "dag", "edge_client", "cloud_server"):
    _spec = find_spec(_name)
    if _spec and _spec.origin and Path(_spec.origin).resolve() != _ROOT / _name / "__init__.py":
        raise ImportError(
            f"{_spec.origin} hides Cutline's own package {_name!r}. Rename it, or move it into a package of your own."
        )
