"""Converts between torch's tensors and the arrays that the codecs and the ONNX engine use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from dag.pytorch import private
from shared.arrays import NATIVE, STORAGE, Tagged, dtype_name
from shared.codecs.records import MAX_DECODED_BYTES, decode
from shared.errors import BadInput

DTYPES = {dtype_name(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_NATIVE = {DTYPES[name] for name in NATIVE}
_SPARSE = {
    str(s): s
    for s in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def to_array(value: Any) -> Any:
    """Returns a tensor as an array, or as a `Tagged` one if NumPy cannot describe it. They may share memory."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype in _NATIVE and value.layout == torch.strided and value.is_contiguous():
        return value.numpy(force=True)
    tensor, layout = value.detach().cpu().resolve_conj().resolve_neg(), dict[str, Any]()
    if tensor.is_quantized and tensor.dtype not in (torch.quint4x2, torch.quint2x4):
        tensor, layout["scale"] = tensor.int_repr(), _scale_of(tensor)
    if (dtype := dtype_name(tensor.dtype)) not in STORAGE:
        raise BadInput(f"A {tensor.dtype} tensor cannot be rebuilt from bytes; send it in another dtype.")
    if tensor.layout != torch.strided:
        if str(tensor.layout) in _SPARSE:
            blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
            layout["sparse"] = [str(tensor.layout), list(tensor.values().shape[-2:]) if blocks else None]
        tensor = tensor.to_dense()
    last = _FORMATS.get(tensor.ndim)
    if last and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=last):
        layout["channels_last"] = True
    array = tensor.view(DTYPES[STORAGE[dtype].name]).contiguous().numpy()
    return array if dtype in NATIVE and not layout else Tagged(array, dtype, layout)


def _scale_of(tensor: torch.Tensor) -> list[Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.q_scale(), tensor.q_zero_point()]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [scales.tolist(), zeros.tolist(), tensor.q_per_channel_axis()]


def to_tensor(value: Any) -> Any:
    """Returns the tensor that `to_array` was given, on the CPU."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value if value.flags.carray else value.copy())
    if not isinstance(value, Tagged):
        return value
    tensor, layout = torch.from_numpy(value.array).view(DTYPES[value.dtype]), value.layout
    if layout.get("channels_last"):
        tensor = tensor.contiguous(memory_format=_FORMATS[tensor.ndim])
    if "sparse" in layout:
        name, blocksize = layout["sparse"]
        tensor = tensor.to_sparse(layout=_SPARSE[name], blocksize=blocksize)
    return private.with_scale(tensor, *layout["scale"]) if "scale" in layout else tensor


def to_tensors(values: Iterable[Any]) -> list[Any]:
    return list(map(to_tensor, values))


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def moved(leaves: Iterable[Any], device: torch.device | str) -> list[Any]:
    """Returns the leaves, with the tensors among them on `device`."""
    return [leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def decode_tensors(records: Any, max_bytes: int = MAX_DECODED_BYTES) -> list[Any]:
    """Decodes records from an untrusted message into tensors."""
    return decode(records, max_bytes, to_tensors)
