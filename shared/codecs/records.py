"""One value as a record: its dtype, shape and layout, and its data under the best codec that suits it."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
import torch
import zstandard

from shared.codecs import entropy, images, quantise
from shared.errors import BadInput, BadMessage, TooLarge, one_line
from shared.options import JPEG_CODECS, LOSSLESS_CODECS, QUANTISED_CODECS

MAX_RANK = 16
MAX_DECODED_BYTES = 512 * 2**20
_SMALL_ELEMENTS = 256  # headers outweigh any gain below this
_LARGE_REPLY_BYTES = 64 * 2**10
_CPU = torch.device("cpu")

DTYPES = {str(t).removeprefix("torch."): t for t in vars(torch).values() if isinstance(t, torch.dtype)}
_NUMPY_DTYPES = {torch.float32: np.float32, torch.int64: np.int64}
_ROUNDABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_SPARSE = {
    str(s): s
    for s in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}

Record = dict[str, Any]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def reply_codec(request_codec: str, size_bytes: float) -> str:
    """The codec for one tensor of a reply. Small answers, such as class scores, always return exactly."""
    if request_codec == "raw" or size_bytes < _LARGE_REPLY_BYTES:
        return "raw"
    if request_codec in LOSSLESS_CODECS:
        return "zstd"
    return "float16" if request_codec == "float16" else "q8"


@cache
def speed_family(codec: str) -> str:
    """The measured codec whose speed stands for `codec`."""
    return "jpeg98" if codec.startswith("jpeg") else "q6" if codec.startswith("q") else codec


def encoded_bytes(record: Record) -> int:
    return sum(len(part) for part in record.get("data", ()))


def encode(value: Any, codec: str) -> Record:
    """A tensor that `codec` does not suit falls back to a lossless one; the record names the one used."""
    if not isinstance(value, torch.Tensor):
        return {"value": value}
    record: Record = {"dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    plain = value.is_cpu and not (value.requires_grad or value.is_conj() or value.is_neg())
    tensor = value if plain else value.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_quantized:
        return _encode_quantised(tensor, codec)
    if tensor.layout != torch.strided:
        if str(tensor.layout) in _SPARSE:
            blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
            record["sparse"] = [str(tensor.layout), list(tensor.values().shape[-2:]) if blocks else None]
        tensor = tensor.to_dense()
    if not tensor.is_contiguous():
        if tensor.ndim in _FORMATS and tensor.is_contiguous(memory_format=_FORMATS[tensor.ndim]):
            record["channels_last"] = True
        tensor = tensor.contiguous()
    record["codec"], record["data"] = _pack(tensor, codec)
    return record


def _encode_quantised(tensor: torch.Tensor, codec: str) -> Record:
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):
        raise BadInput(f"torch cannot rebuild a {tensor.dtype} tensor from bytes; send it dequantised.")
    if tensor.qscheme() == torch.per_tensor_affine:
        scale: list[Any] = [tensor.q_scale(), tensor.q_zero_point()]
    else:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        scale = [scales.tolist(), zeros.tolist(), tensor.q_per_channel_axis()]
    return encode(tensor.int_repr(), codec) | {"scale": scale}


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype in _NUMPY_DTYPES:  # several times quicker than the same views in torch
        return tensor.numpy().reshape(-1).view(np.uint8)
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def _pack(tensor: torch.Tensor, codec: str) -> tuple[str, list[Any]]:
    if codec == "raw" or tensor.numel() < _SMALL_ELEMENTS:
        return "raw", [_bytes_of(tensor).data]
    if codec == "pixels" or codec in JPEG_CODECS:
        pixels = (
            images.find_pixels(tensor.numpy(), codec == "pixels") if tensor.dtype == torch.float32 else None
        )
        if pixels is not None:
            jpeg = images.pack_jpeg(pixels, int(codec[4:])) if codec != "pixels" else None
            return (codec, jpeg) if jpeg else ("pixels", images.pack_pixels(pixels))
    elif codec != "zstd" and tensor.dtype in _ROUNDABLE:
        array = tensor.float().numpy()
        if _may_round(array, limit=65504 if codec == "float16" else 1e30):
            if codec == "float16":
                return codec, entropy.pack_words(_bytes_of(tensor.half()), 2)
            return codec, quantise.quantise(array, int(codec[1:]))
    return "zstd", entropy.pack_words(_bytes_of(tensor), min(tensor.element_size(), 8))


def _may_round(array: np.ndarray, limit: float) -> bool:
    """False for non-finite or huge values, and for a mask: a tensor that holds only two values."""
    low, high = float(array.min()), float(array.max())
    if not -limit <= low <= high <= limit:
        return False
    flat = array.reshape(-1)
    return any(((part != low) & (part != high)).any() for part in (flat[:1024], flat))


def decode(records: Any, max_bytes: int = MAX_DECODED_BYTES, device: torch.device = _CPU) -> list[Any]:
    """The values of untrusted records. Their declared sizes are checked before anything is allocated."""
    try:
        size_bytes = sum(declared_bytes(record) for record in records)
        if size_bytes > max_bytes:
            raise TooLarge(f"The tensors would take {size_bytes:,} bytes; the limit is {max_bytes:,}.")
        with np.errstate(all="ignore"):
            return [_decode_one(record, device) for record in records]
    except torch.cuda.OutOfMemoryError:
        raise
    except (
        LookupError,
        ArithmeticError,
        TypeError,
        ValueError,
        OSError,
        SyntaxError,
        RuntimeError,
        zstandard.ZstdError,
    ) as error:
        raise BadMessage(f"A tensor record is malformed: {one_line(error)}.") from error


def declared_bytes(record: Any) -> int:
    """The most that the record's value can take once it is decoded."""
    if isinstance(record, dict) and "value" in record:
        if not isinstance(record["value"], int | float):
            raise BadMessage("A record's value must be a number.")
        return 0
    if (
        not isinstance(record, dict)
        or not isinstance(record.get("dtype"), str)
        or record["dtype"] not in DTYPES
    ):
        raise BadMessage("A tensor record names no known dtype.")
    if not is_shape(record.get("shape")):
        raise BadMessage(f"A tensor's shape must be at most {MAX_RANK} sizes, none of them negative.")
    index_bytes = 8 * len(record["shape"]) if "sparse" in record else 0
    return math.prod(record["shape"]) * (DTYPES[record["dtype"]].itemsize + index_bytes)


def is_shape(shape: Any) -> bool:
    return (
        isinstance(shape, list)
        and len(shape) <= MAX_RANK
        and all(type(n) is int and 0 <= n < 2**31 for n in shape)
    )


def _decode_one(record: Record, device: torch.device) -> Any:
    if "value" in record:
        return record["value"]
    dtype, shape = DTYPES[record["dtype"]], tuple(record["shape"])
    if dtype in _QUANTISED:
        raise ValueError("a quantised tensor travels as integers with a scale")
    tensor = _unpack(record["codec"], record["data"], dtype, shape, device)
    if record.get("channels_last"):
        tensor = tensor.contiguous(memory_format=_FORMATS[tensor.ndim])
    if "sparse" in record:
        layout, blocksize = record["sparse"]
        tensor = tensor.to_sparse(layout=_SPARSE[layout], blocksize=blocksize)
    if "scale" in record:
        scale, zero, *axis = record["scale"]
        if axis:
            scales = torch.tensor(scale, dtype=torch.float64)
            tensor = torch._make_per_channel_quantized_tensor(tensor, scales, torch.tensor(zero), axis[0])
        else:
            tensor = torch._make_per_tensor_quantized_tensor(tensor, scale, zero)
    if device.type == "cuda" and not tensor.is_cuda and tensor.layout == torch.strided:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _unpack(
    codec: str, parts: list[bytes], dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    size_bytes = math.prod(shape) * dtype.itemsize
    if codec == "raw":
        (data,) = parts
        if len(data) != size_bytes:
            raise ValueError(f"it holds {len(data)} bytes where its shape needs {size_bytes}")
        return _from_bytes(np.frombuffer(data, np.uint8).copy(), dtype, shape)
    if codec == "zstd":
        return _from_bytes(entropy.unpack_words(parts, size_bytes, min(dtype.itemsize, 8)), dtype, shape)
    if dtype not in _ROUNDABLE or not size_bytes or not shape:
        raise ValueError(f"only floating-point tensors can use the codec {codec!r:.40}")
    if codec == "float16":
        tensor = _from_bytes(entropy.unpack_words(parts, math.prod(shape) * 2, 2), torch.float16, shape)
    elif codec in QUANTISED_CODECS:
        tensor = quantise.dequantise(parts, shape, int(codec[1:]), device)
    elif codec == "pixels":
        tensor = torch.from_numpy(images.unpack_pixels(parts, shape))
    elif codec in JPEG_CODECS:
        tensor = torch.from_numpy(images.unpack_jpeg(parts, shape))
    else:
        raise ValueError(f"unknown codec {codec!r:.40}")
    return tensor.to(dtype)


def _from_bytes(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not len(data):
        return torch.empty(shape, dtype=dtype)
    if dtype == torch.bool:
        np.minimum(data, 1, out=data)  # any other byte is undefined behaviour in torch's kernels
    if dtype in _NUMPY_DTYPES:
        return torch.from_numpy(data.view(_NUMPY_DTYPES[dtype]).reshape(shape))
    return torch.from_numpy(data).view(dtype).reshape(shape)
