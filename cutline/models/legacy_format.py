"""Rewrites a file that torch saved before 1.6 as a zip file, the only kind that its restricted loading takes.

Such a file is three pickles of header, the pickle of the saved object, a pickled list of storage keys, and the storages.
Nothing is unpickled here.
"""

from __future__ import annotations

import io
import pickletools
import zipfile
from typing import Any, BinaryIO

from torch.serialization import StorageType

_OLD_BACKEND = (
    b"ctorch.nn.backends.thnn\n_get_thnn_function_backend\n"  # an unused field of the oldest modules
)
_PLACEHOLDER = b"ccollections\nOrderedDict\n"


def as_zip(file: BinaryIO) -> BinaryIO:
    """Returns a zip file as it is, and converts an older one. It raises ValueError for any other file."""
    is_zip = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    if is_zip:
        return file
    data = file.read()
    stream, copy = io.BytesIO(data), io.BytesIO()
    for _ in range(3):
        list(pickletools.genops(stream))
    try:
        pickled, sizes_bytes = _rewritten(data, stream)
        keys = [arg for _, arg, _ in pickletools.genops(stream) if isinstance(arg, str)]
        with zipfile.ZipFile(copy, "w") as archive:
            archive.writestr("archive/version", "3\n")
            archive.writestr("archive/data.pkl", pickled)
            for key in keys:
                stream.read(8)  # the number of elements, which the pickle has too
                if len(storage := stream.read(sizes_bytes[key])) != sizes_bytes[key]:
                    raise ValueError("it is cut short")
                archive.writestr(f"archive/data/{key}", storage)
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("its storages do not match its pickle") from error
    copy.seek(0)
    return copy


def _rewritten(data: bytes, stream: BinaryIO) -> tuple[bytes, dict[str, int]]:
    """Returns the next pickle with its references as a zip file has them, and the size of each of its storages.

    `("module", class, file, source)` becomes the class. `("storage", type, key, device, count, None)` loses the None.
    """
    parts: list[bytes] = []
    values: list[Any] = []  # what each part puts on the stack, where that is a string, a number or a name
    memo, sizes_bytes, mark = {}, {}, 0
    for opcode, arg, start in pickletools.genops(stream):
        part = data[start : stream.tell()]
        if opcode.name.endswith("PUT"):
            memo[arg] = values[-1]
            parts[-1] += part
            continue
        if opcode.name == "MARK":
            mark = len(parts)
        elif opcode.name == "BINPERSID":
            kind, cls, *fields = values[mark + 1 : -1]
            if kind == "module":
                parts[mark:], values[mark:] = [parts[mark + 2]], [cls]
                continue
            key, _, count, _ = fields
            sizes_bytes[key] = count * StorageType(cls.split()[-1]).dtype.itemsize
            del parts[-2], values[-2]
        parts.append(_PLACEHOLDER if part == _OLD_BACKEND else part)
        values.append(memo[arg] if opcode.name.endswith("GET") else arg)
    return b"".join(parts), sizes_bytes
