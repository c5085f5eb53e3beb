"""Writes results. A model's output becomes a file that loads without Cutline or the model's classes."""

from __future__ import annotations

import dataclasses
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from dag.values import is_array, is_tensor, to_tensor
from shared.arrays import NATIVE, dtype_name
from shared.errors import BadInput, BadOption, naming_shortages, require
from shared.machine import write_atomically

SUFFIXES = (".npy", ".npz", ".pt")


def save(path: Path, data: str | bytes) -> None:
    """Writes the file whole or not at all, and makes its folder."""
    try:
        with naming_shortages(path):
            write_atomically(path, data.encode(errors="replace") if isinstance(data, str) else data)
    except OSError as error:
        raise BadOption(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error


def save_output(output: object, path: Path) -> None:
    """Writes one tensor to `.npy`, tensors under dotted keys to `.npz`, or the nested output itself to `.pt`."""
    if path.suffix.lower() not in SUFFIXES:
        raise BadOption(f"Cannot tell the format of {path}. End its name with {', '.join(SUFFIXES)}.")
    _write(_plain(output, path), file := io.BytesIO(), path)
    save(path, file.getvalue())


def _write(plain: Any, file: IO[bytes], path: Path) -> None:
    if path.suffix.lower() == ".pt":
        require("torch", "torch").save(plain, file)
        return
    arrays = list(_arrays(plain, ()))
    keys = [key for key, _ in arrays]
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise BadOption(f"{path} can hold one tensor, but the output has {len(arrays)}. Use .npz or .pt.")
        np.save(file, arrays[0][1], allow_pickle=False)
        return
    if len(set(keys)) < len(keys):
        raise BadOption(f"Two outputs would share one dotted key in {path}. Use .pt.")
    with zipfile.ZipFile(file, "w") as archive:  # numpy.savez would take a key `file` for its own argument
        for key, array in arrays:
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _plain(value: Any, path: Path) -> Any:
    """Returns the output in built-in containers, with its tensors on the CPU."""
    if is_array(value):
        return to_tensor(value) if path.suffix.lower() == ".pt" else value
    if is_tensor(value):
        return value.detach().cpu().clone()  # a view would save all of its storage
    if isinstance(value, Mapping):
        return {key: _plain(item, path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, path) for item in value]
        if hasattr(value, "_fields"):
            return dict(zip(value._fields, items, strict=True))
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name), path) for field in dataclasses.fields(value)}
    if value is None or isinstance(value, int | float | complex | str):
        return value
    raise BadInput(f"Cannot write a {type(value).__name__} to {path}. Make the model return tensors.")


def _arrays(value: Any, place: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays(item, (*place, str(key)))
    elif value is not None:
        if is_tensor(value):
            in_numpy = not value.is_floating_point() or dtype_name(value.dtype) in NATIVE
            value = (value if in_numpy else value.float()).numpy(force=True)
        yield ".".join(place) or "output", np.asarray(value)
