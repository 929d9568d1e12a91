"""The container format: a JSON document, arrays and a checksum. See docs/model-files.md."""

import hashlib
import json
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from polars_bag.runtime.checks import InputError
from polars_bag.runtime.types import Array
from polars_bag.storage.file_replacement import replace_file
from polars_bag.storage.migration import migrate_document

FORMAT_VERSION = 3
_MAGIC = b"\x89PBAG\r\n\x1a"
_HEADER_STRUCT = struct.Struct("<8sIQ")  # magic, version, length of the document
_CHECKSUM_SIZE = 32
_ARRAY_DTYPES = ("|u1", "<u2", "<u4", "<u8", "<i8", "<f8")


def write_document(path: Path, document: Any) -> None:
    """Write `document`, a JSON-serializable value that may contain NumPy arrays, to `path`."""
    array_sections: list[bytes] = []

    def encode_array(array: Array) -> dict[str, Any]:
        flat_array = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel()
        # Byte shuffle: the high-order bytes are nearly constant, so they compress well together.
        byte_planes = flat_array.view(np.uint8).reshape(-1, flat_array.itemsize).T
        array_sections.append(zlib.compress(byte_planes.tobytes(), 1))
        return {
            "array": flat_array.dtype.str,
            "length": len(flat_array),
            "n_bytes": len(array_sections[-1]),
        }

    json_bytes = json.dumps(document, default=encode_array, allow_nan=False).encode()
    chunks = [
        _HEADER_STRUCT.pack(_MAGIC, FORMAT_VERSION, len(json_bytes)),
        json_bytes,
        *array_sections,
    ]
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
    replace_file(path, [*chunks, checksum.digest()])


def read_document(path: Path) -> Any:
    """Return the document at `path`, migrated to the latest format. Parser errors propagate."""
    version, json_bytes, array_sections = _read_verified_file(path)

    def decode_array(json_object: dict[str, Any]) -> Any:
        nonlocal array_sections
        if "array" not in json_object:
            return json_object
        if (
            json_object["array"] not in _ARRAY_DTYPES
            or json_object["length"] < 0
            or json_object["n_bytes"] < 0
        ):
            raise ValueError(
                f"invalid array header: dtype {json_object['array']!r}, length "
                f"{json_object['length']}, byte count {json_object['n_bytes']}"
            )
        array_section = array_sections[: json_object["n_bytes"]]
        array_sections = array_sections[json_object["n_bytes"] :]
        return _decompress_array(
            array_section, np.dtype(json_object["array"]), json_object["length"]
        )

    document = json.loads(json_bytes, object_hook=decode_array)
    if len(array_sections):
        raise ValueError(f"{len(array_sections)} trailing bytes after the last array")
    return migrate_document(document, version)


def _read_verified_file(path: Path) -> tuple[int, bytes, memoryview]:
    with path.open("rb") as file:
        header = file.read(_HEADER_STRUCT.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise InputError("the file is not a polars_bag model file")
        if len(header) < _HEADER_STRUCT.size:
            raise InputError(
                f"the file is truncated: its header has {len(header)} of {_HEADER_STRUCT.size} "
                "bytes"
            )
        content = memoryview(header + file.read())
    _, version, document_length = _HEADER_STRUCT.unpack(header)
    if version > FORMAT_VERSION:
        raise InputError(
            f"the file has format version {version}, but this release supports at most version "
            f"{FORMAT_VERSION}; upgrade polars_bag"
        )
    if hashlib.sha256(content[:-_CHECKSUM_SIZE]).digest() != content[-_CHECKSUM_SIZE:]:
        raise InputError("the file is truncated or altered: its checksum does not match")
    body = content[_HEADER_STRUCT.size : -_CHECKSUM_SIZE]
    if version < 1 or document_length > len(body):
        raise ValueError(
            f"invalid header: format version {version}, document length {document_length}"
        )
    return version, bytes(body[:document_length]), body[document_length:]


def _decompress_array(array_section: memoryview, dtype: np.dtype[Any], length: int) -> Array:
    """Decompress `array_section`. Memory use follows its actual size, not the declared `length`."""
    raw_bytes = zlib.decompressobj().decompress(array_section, length * dtype.itemsize + 1)
    byte_planes = np.frombuffer(raw_bytes, np.uint8).reshape(dtype.itemsize, length)
    return byte_planes.T.copy().view(dtype).ravel().astype(dtype.newbyteorder("="), copy=False)
