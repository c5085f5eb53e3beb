"""Each codec as an object: how it packs an array, whether that is exact, and what the planner may expect of it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from shared.arrays import FLOATS, STORAGE, from_float32, to_float32
from shared.codecs import entropy, images, quantise
from shared.codecs.transforms import Transform
from shared.errors import BadOption, suggest

_LARGE_REPLY_BYTES = 64 * 2**10

Parts = list[Any]
Shape = tuple[int, ...]


class Codec(ABC):
    exact = True
    for_images = False
    _fallback, _for_large_replies = "zstd", "zstd"  # names in CODECS

    def __init__(self, name: str, timed_as: str | None = None) -> None:
        self.name = name
        self.timed_as = timed_as or name  # the codec in a profile whose speed stands for this one's

    def __repr__(self) -> str:
        return self.name

    @property
    def fallback(self) -> Codec:
        """The codec for an array that this one declines."""
        return CODECS[self._fallback]

    @abstractmethod
    def pack(self, array: np.ndarray, dtype: str) -> Parts | None:
        """Returns the `data` of a contiguous array's record, or None if this codec does not suit the array."""

    @abstractmethod
    def unpack(self, parts: Parts, dtype: str, shape: Shape) -> np.ndarray:
        """Returns a record's `data` as a writable array, in the storage of `dtype`."""

    def expected_bytes(self, size_bytes: float, packed_bytes: Mapping[str, float]) -> float:
        """Predicts a value's encoded size from its raw size and those under the exact codecs. A lossy codec guesses."""
        return packed_bytes.get(self.name, size_bytes)

    def for_reply(self, size_bytes: float) -> Codec:
        """Returns the codec for one tensor of the reply. Small answers, such as class scores, always return exactly."""
        return RAW if size_bytes < _LARGE_REPLY_BYTES else CODECS[self._for_large_replies]


class Raw(Codec):
    _for_large_replies = "raw"

    def pack(self, array: np.ndarray, dtype: str) -> Parts:
        return [_bytes_of(array).data]

    def unpack(self, parts: Parts, dtype: str, shape: Shape) -> np.ndarray:
        (data,) = parts
        if len(data) != (size_bytes := math.prod(shape) * STORAGE[dtype].itemsize):
            raise ValueError(f"it holds {len(data)} bytes where its shape needs {size_bytes}")
        return _from_bytes(np.frombuffer(data, np.uint8).copy(), dtype, shape)


class Zstd(Codec):
    def pack(self, array: np.ndarray, dtype: str) -> Parts:
        return entropy.pack_words(_bytes_of(array), min(array.itemsize, 8))

    def unpack(self, parts: Parts, dtype: str, shape: Shape) -> np.ndarray:
        width = STORAGE[dtype].itemsize
        return _from_bytes(entropy.unpack_words(parts, math.prod(shape) * width, min(width, 8)), dtype, shape)


class FloatCodec(Codec):
    """A codec that works on float32 values."""

    @abstractmethod
    def _unpack_floats(self, parts: Parts, shape: Shape) -> np.ndarray: ...

    def unpack(self, parts: Parts, dtype: str, shape: Shape) -> np.ndarray:
        if dtype not in FLOATS or not shape or not math.prod(shape):
            raise ValueError(f"only floating-point tensors can use the codec {self.name!r}")
        return from_float32(self._unpack_floats(parts, shape), dtype)


class Pixels(FloatCodec):
    for_images = True

    def pack(self, array: np.ndarray, dtype: str) -> Parts | None:
        found = images.find_pixels(array, any_numbering=True) if dtype == "float32" else None
        return images.pack_pixels(found) if found else None

    def _unpack_floats(self, parts: Parts, shape: Shape) -> np.ndarray:
        return images.unpack_pixels(parts, shape)


class Source(Pixels):
    """The photo's own file or the video's own packets, which a request carries in place of tensors.

    A call that has only a tensor gets `pixels`.
    """

    _fallback = "pixels"

    def pack(self, array: np.ndarray, dtype: str) -> None:
        return None

    def expected_bytes(self, size_bytes: float, packed_bytes: Mapping[str, float]) -> float:
        return PIXELS.expected_bytes(size_bytes, packed_bytes)


class Jpeg(FloatCodec):
    exact, for_images = False, True
    _fallback, _for_large_replies = "pixels", "q8"

    def __init__(self, quality: int) -> None:
        super().__init__(f"jpeg{quality}", timed_as="jpeg98")
        self._quality = quality

    def pack(self, array: np.ndarray, dtype: str) -> Parts | None:
        found = images.find_pixels(array) if dtype == "float32" else None
        return images.pack_jpeg(found, self._quality) if found else None

    def _unpack_floats(self, parts: Parts, shape: Shape) -> np.ndarray:
        return images.unpack_jpeg(parts, shape)

    def expected_bytes(self, size_bytes: float, packed_bytes: Mapping[str, float]) -> float:
        return PIXELS.expected_bytes(size_bytes, packed_bytes) / 2


class Rounding(FloatCodec):
    """A lossy codec that keeps about `bits` of each value."""

    exact, largest, _for_large_replies = False, 1e30, "q8"
    bits: int

    @abstractmethod
    def _pack_floats(self, values: np.ndarray) -> Parts | None: ...

    def pack(self, array: np.ndarray, dtype: str) -> Parts | None:
        """Packs floats, or returns None for other dtypes, non-finite or huge values, and a mask of only two values."""
        if dtype not in FLOATS:
            return None
        values = to_float32(array, dtype)
        flat, low, high = values.reshape(-1), float(values.min()), float(values.max())
        if not -self.largest <= low <= high <= self.largest:
            return None
        varied = any(((part != low) & (part != high)).any() for part in (flat[:1024], flat))
        return self._pack_floats(values) if varied else None

    def expected_bytes(self, size_bytes: float, packed_bytes: Mapping[str, float]) -> float:
        return ZSTD.expected_bytes(size_bytes, packed_bytes) * self.bits / 32


class Float16(Rounding):
    bits, largest, _for_large_replies = 16, 65504.0, "float16"

    def _pack_floats(self, values: np.ndarray) -> Parts:
        return ZSTD.pack(values.astype(np.float16), "float16")

    def _unpack_floats(self, parts: Parts, shape: Shape) -> np.ndarray:
        return ZSTD.unpack(parts, "float16", shape).astype(np.float32)


class Quantised(Rounding):
    def __init__(self, bits: int) -> None:
        super().__init__(f"q{bits}", timed_as="q6")
        self.bits = bits

    def _pack_floats(self, values: np.ndarray) -> Parts:
        return quantise.quantise(values, self.bits)

    def _unpack_floats(self, parts: Parts, shape: Shape) -> np.ndarray:
        return quantise.dequantise(parts, shape, self.bits)


class Fitted(Rounding):
    """One rate of the codec that a calibration fits to each value. It works once it has that value's transform."""

    bits, _fallback = 1, "pixels"

    def __init__(self, name: str, rate: int, transform: Transform | None = None) -> None:
        super().__init__(name, timed_as="fitted")
        self.rate, self._transform = rate, transform
        self._for_large_replies = "float16" if rate == 1 else "q8"  # q8 would lose more than the finest rate

    def using(self, transform: Transform | None) -> Fitted:
        return Fitted(self.name, self.rate, transform)

    def _pack_floats(self, values: np.ndarray) -> Parts | None:
        return self._transform.at_rate(self.rate).encode(values, self.rate) if self._transform else None

    def _unpack_floats(self, parts: Parts, shape: Shape) -> np.ndarray:
        if not isinstance(self._transform, Transform):
            raise ValueError(f"the codec {self.name!r} has no fit for it")
        return self._transform.decode(parts, shape)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _from_bytes(data: np.ndarray, dtype: str, shape: Shape) -> np.ndarray:
    if dtype == "bool":
        np.minimum(data, 1, out=data)  # any other byte is undefined behaviour in torch's kernels
    return data.view(STORAGE[dtype]).reshape(shape)


RAW, ZSTD, PIXELS = Raw("raw"), Zstd("zstd"), Pixels("pixels")
SOURCE = Source("source", timed_as="pixels")
FITTED = Fitted("fitted", 1)  # stands for any of the rates
RATES = [Fitted(f"fitted{rate}", rate) for rate in range(1, 5)]  # from the finest
CODECS: dict[str, Codec] = {
    codec.name: codec
    for codec in (
        *(RAW, ZSTD, PIXELS, SOURCE, Float16("float16")),
        *map(Quantised, range(8, 1, -1)),
        *map(Jpeg, (100, 99, 98, 97, 95, 90, 75)),
        *(FITTED, *RATES),
    )
}


def codec_named(name: str) -> Codec | None:
    """Returns the codec of this name, or None for `auto`."""
    if name != "auto" and name not in CODECS:
        raise BadOption(f"Unknown codec {name[:40]!r}. {suggest(name, CODECS)}")
    return CODECS.get(name)
