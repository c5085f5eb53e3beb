"""The Open Inference Protocol's messages, with its binary extension, as arrays and back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from dag.bundle.manifest import ValueInfo
from dag.values import to_numpy
from shared import wire
from shared.arrays import FLOATS, STORAGE, Tagged, dtype_name, from_float32
from shared.errors import BadInput, BadMessage, TooLarge, one_line, suggest

HEADER_LENGTH = "inference-header-content-length"
MAX_JSON_BYTES, MAX_JSON_VALUES = 32 * 2**20, 4_000_000  # parsed JSON takes many times its size
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{kind.upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # JSON has no such numbers, so they travel as text
_UNSUPPORTED = ("classification", "shared_memory_region")  # ignoring these would change the answer

Name = Annotated[str, Field(max_length=256)]
Parameters = Annotated[dict[str, bool | int | float | str], Field(max_length=64)]


class Wanted(BaseModel):
    name: Name
    parameters: Parameters | None = None

    def parameter(self, name: str, default: Any = None) -> Any:
        return (self.parameters or {}).get(name, default)


class Tensor(Wanted):
    shape: wire.Shape
    datatype: Name
    data: list[Any] | None = Field(default=None, description="Flat or nested, in row-major order.")


class InferRequest(BaseModel):
    id: Name | None = None
    parameters: Parameters | None = None
    inputs: list[Tensor] = Field(max_length=wire.MAX_TENSORS)
    outputs: list[Wanted] | None = Field(default=None, max_length=wire.MAX_TENSORS)


class InferResponse(BaseModel):
    model_config = {"protected_namespaces": ()}

    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[dict[str, Any]]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int] = Field(description="-1 for a size that may vary.")

    @classmethod
    def of(cls, name: str, info: ValueInfo) -> TensorMetadata:
        shape = [size if isinstance(size, int) else -1 for size in info.shape]
        return cls(name=name, datatype=_DATATYPES.get(info.dtype or "int64", "BYTES"), shape=shape)


def read_request(body: bytes, header_length: int | None) -> tuple[InferRequest, dict[str, Any]]:
    """Parses a body into the request and its inputs by name. Raw tensors follow the JSON, in the order of its inputs."""
    length = len(body) if header_length is None else header_length
    if length > len(body):
        raise BadMessage(
            f"Inference-Header-Content-Length is {length:,}, but the body has {len(body):,} bytes."
        )
    if length > MAX_JSON_BYTES:
        raise TooLarge(
            f"The JSON is over the limit of {MAX_JSON_BYTES:,} bytes. Send the tensors as binary data."
        )
    try:
        request = InferRequest.model_validate_json(body[:length])
    except ValidationError as error:
        raise BadMessage(f"The body is not an inference request. {one_line(error)}.") from None
    for one in (*request.inputs, *(request.outputs or ())):
        for key in filter(one.parameter, _UNSUPPORTED):
            raise BadInput(f"The parameter {key!r} of {one.name!r} is not supported.")
    arrays, rest = {}, memoryview(body)[length:]
    for tensor in request.inputs:
        if tensor.name in arrays:
            raise BadInput(f"The input {tensor.name!r} was given twice.")
        arrays[tensor.name], rest = _read_tensor(tensor, rest)
    if rest:
        raise BadMessage(
            f"The body has {len(rest):,} more bytes than its inputs' binary_data_size add up to."
        )
    return request, arrays


def _read_tensor(tensor: Tensor, rest: memoryview) -> tuple[Any, memoryview]:
    """Returns one input as an array, and the raw bytes that are left for the later ones."""
    if (dtype := _DTYPES.get(tensor.datatype)) is None:
        raise BadInput(
            f"The input {tensor.name!r} has the datatype {tensor.datatype!r}. Known: {', '.join(_DTYPES)}."
        )
    count, size_bytes = math.prod(tensor.shape), tensor.parameter("binary_data_size")
    what = f"The input {tensor.name!r}, {tensor.datatype} of shape {tensor.shape},"
    if math.prod(filter(None, tensor.shape)) >= 2**40:
        raise TooLarge(f"{what} is too large.")
    if size_bytes is not None:
        needed = count * STORAGE[dtype].itemsize
        if size_bytes != needed or needed > len(rest):
            raise BadInput(
                f"{what} takes {needed:,} bytes, but its binary_data_size is {size_bytes!r:.40}, "
                f"and {len(rest):,} are left in the body."
            )
        values = np.frombuffer(rest[:needed], "u1" if dtype == "bool" else STORAGE[dtype])
        values, rest = values.astype(STORAGE[dtype], copy=False), rest[needed:]
    elif tensor.data is None:
        raise BadInput(f"{what} has neither data nor a binary_data_size.")
    elif (values := _numbers(tensor.data, dtype, what)).size != count:
        raise BadInput(f"{what} needs {count:,} values, but has {values.size:,}.")
    array = values.reshape(tensor.shape)
    return Tagged(array, dtype) if dtype == "bfloat16" else array, rest


def _numbers(data: list[Any], dtype: str, what: str) -> np.ndarray:
    """Converts a JSON list to a flat array, and refuses values that the dtype cannot hold."""
    try:
        given = np.array(data, object).ravel()
        if dtype in FLOATS and str in set(map(type, given)):
            given[:] = [float(one) if one in _NOT_FINITE else one for one in given]
        if not set(map(type, given)) <= {bool, int, float}:
            raise ValueError("not all are numbers in rows of equal length")
        with np.errstate(all="ignore"):
            if dtype in FLOATS:
                return from_float32(given.astype("f4"), dtype) if dtype == "bfloat16" else given.astype(dtype)
            if ((values := given.astype(dtype)) != given).any():
                raise ValueError("some would change")
    except (ValueError, OverflowError) as error:
        raise BadInput(f"{what} has values that it cannot hold: {one_line(error)}.") from None
    return values


def write_response(
    request: InferRequest, model: str, version: str, results: Mapping[str, Any]
) -> tuple[bytes, int | None]:
    """Returns the reply's body, and the length of its JSON if raw tensors follow it."""
    outputs, raw = [], []
    all_binary = (request.parameters or {}).get("binary_data_output", False)
    for name, wanted in {
        one.name: one for one in request.outputs or [Wanted(name=n) for n in results]
    }.items():
        if name not in results:
            raise BadInput(f"The model has no output {name!r}. {suggest(name, results)}")
        leaf = results[name] if isinstance(results[name], Tagged) else np.asarray(results[name])
        if (datatype := _DATATYPES.get(dtype_name(leaf.dtype))) is None:
            raise BadInput(
                f"The output {name!r} is {leaf.dtype}, which the protocol lacks. Ask for the others."
            )
        output = {"name": name, "datatype": datatype, "shape": list(leaf.shape)}
        if wanted.parameter("binary_data", all_binary):
            raw.append((leaf.array if isinstance(leaf, Tagged) else leaf).tobytes())
            outputs.append(output | {"parameters": {"binary_data_size": len(raw[-1])}})
        elif math.prod(leaf.shape) > MAX_JSON_VALUES:
            raise TooLarge(
                f"The output {name!r} has over {MAX_JSON_VALUES:,} values. Ask for it as binary data."
            )
        else:
            outputs.append(output | {"data": to_numpy(leaf).ravel().tolist()})
    fields = {"model_name": model, "model_version": version, "outputs": outputs}
    header = to_json(fields if request.id is None else fields | {"id": request.id}, inf_nan_mode="strings")
    return b"".join([header, *raw]), len(header) if raw else None
