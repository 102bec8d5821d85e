"""Stamps: the record that detfs wrote a file, with the file's kind and a checksum of its content.

A stamp is the text `detfs KIND sha256:HEX`. It is stored in the format's metadata, so it
survives a copy. A format without metadata, such as CSV, gets the hidden sidecar `.NAME.detfs`.
"""

import hashlib
import json
import os
import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

type OutputKind = Literal[
    "detector",
    "classifier",
    "replay",
    "sketch",
    "onnx",
    "detections",
    "suggestions",
    "labels",
    "scores",
    "report",
    "drawing",
    "image",
    "verdicts",
    "classifications",
    "table",
    "dataset",
]

STAMP_KEY = "detfs_stamp"
STAMP_PATTERN = re.compile(rb"detfs ([a-z]+) sha256:([0-9a-f]{64})")
TAIL_BYTES = 256  # contains a stamp and the trailer of any format
CHUNK_BYTES = 1 << 20
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
SAFETENSORS_KINDS = ("detector", "classifier", "replay", "sketch")
JSON_KINDS = ("detections", "suggestions", "labels", "scores")


class Stamp(NamedTuple):
    kind: str
    is_unmodified: bool


@dataclass(frozen=True)
class _Encoding:
    """A stamp's representation in one format. It is inserted before the `trailer` bytes."""

    encode: Callable[[bytes], bytes]
    trailer: bytes = b""


def _encode_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    crc = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", crc)


def _encode_protobuf_field(field_number: int, data: bytes) -> bytes:
    """Encode a length-delimited field with `field_number` < 16 and `len(data)` < 128."""
    return bytes([field_number << 3 | 2, len(data)]) + data


_KEY = STAMP_KEY.encode()
_JSON = _Encoding(lambda stamp: b',"%s":"%s"' % (_KEY, stamp), b"}\n")
_HTML = _Encoding(lambda stamp: b"\n<!-- %s -->\n" % stamp)
_PNG = _Encoding(
    lambda stamp: _encode_png_chunk(b"tEXt", _KEY + b"\0" + stamp), _encode_png_chunk(b"IEND", b"")
)
_JPEG = _Encoding(
    lambda stamp: b"\xff\xfe" + struct.pack(">H", len(stamp) + 2) + stamp, b"\xff\xd9"
)
# Protobuf merges appended fields: this adds one entry to ModelProto.metadata_props (field 14).
# Its value is JSON, like every other value there.
_ONNX = _Encoding(
    lambda stamp: _encode_protobuf_field(
        14, _encode_protobuf_field(1, _KEY) + _encode_protobuf_field(2, b'"%s"' % stamp)
    )
)


def get_sidecar_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.detfs")


def add_stamp(path: Path, kind: OutputKind) -> bytes | None:
    """Embed a stamp in the file. If its format has no metadata, return the sidecar's content."""
    with path.open("rb+") as file:
        if kind in SAFETENSORS_KINDS:
            _stamp_safetensors(file, kind)
            return None
        tail_offset, tail = _read_tail(file)
        encoding = _select_encoding(kind, tail)
        if encoding is None:
            return _format_stamp(kind, _hash_range(file, 0, tail_offset + len(tail))) + b"\n"
        if encoding is _JSON:
            tail = tail.rstrip().removesuffix(b"}").rstrip()
        else:
            tail = tail.removesuffix(encoding.trailer)
        content_size = tail_offset + len(tail)
        stamp = _format_stamp(kind, _hash_range(file, 0, content_size))
        file.seek(content_size)
        file.write(encoding.encode(stamp) + encoding.trailer)
        file.truncate()
    return None


def read_stamp(path: Path) -> Stamp | None:
    """Return the stamp of a regular file, verified against its content. `None` if it has none."""
    with path.open("rb") as file:
        return _read_safetensors_stamp(file) or _read_tail_stamp(file) or _read_sidecar(file, path)


def _select_encoding(kind: str, tail: bytes) -> _Encoding | None:
    if kind in JSON_KINDS:
        return _JSON if tail.rstrip().endswith(b"}") else None
    if kind in ("drawing", "image"):
        return next((image for image in (_PNG, _JPEG) if tail.endswith(image.trailer)), None)
    return {"report": _HTML, "onnx": _ONNX}.get(kind)


def _format_stamp(kind: str, checksum: str) -> bytes:
    return f"detfs {kind} sha256:{checksum}".encode()


def _read_tail(file: BinaryIO) -> tuple[int, bytes]:
    offset = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
    return offset, file.read()


def _hash_range(file: BinaryIO, start: int, stop: int, digest: Any = None) -> str:
    """Add the bytes from `start` to `stop` to `digest`, by default a new SHA-256."""
    digest = digest or hashlib.sha256()
    file.seek(start)
    while start < stop and (chunk := file.read(min(CHUNK_BYTES, stop - start))):
        digest.update(chunk)
        start += len(chunk)
    return str(digest.hexdigest())


def _read_tail_stamp(file: BinaryIO) -> Stamp | None:
    tail_offset, tail = _read_tail(file)
    if not (match := STAMP_PATTERN.search(tail)):
        return None
    kind, checksum = match[1].decode(), match[2].decode()
    encoding = _select_encoding(kind, tail)
    if encoding is None or not tail.endswith(
        suffix := encoding.encode(match[0]) + encoding.trailer
    ):
        return Stamp(kind, is_unmodified=False)
    return Stamp(kind, _hash_range(file, 0, tail_offset + len(tail) - len(suffix)) == checksum)


def _read_sidecar(file: BinaryIO, path: Path) -> Stamp | None:
    sidecar_path = get_sidecar_path(path.resolve())
    if not sidecar_path.is_file():
        return None
    if not (match := STAMP_PATTERN.match(sidecar_path.read_bytes())):
        return None
    checksum = _hash_range(file, 0, file.seek(0, os.SEEK_END))
    return Stamp(match[1].decode(), checksum == match[2].decode())


def _read_safetensors_header(file: BinaryIO) -> Any:
    """Parse the JSON header, and leave the file position at the start of the tensor data."""
    file.seek(0)
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > MAX_HEADER_BYTES:
        raise ValueError("not a safetensors file")
    return json.loads(file.read(header_size))


def _encode_safetensors_header(header: Any) -> bytes:
    text = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensor data
    return len(text).to_bytes(8, "little") + text


def _stamp_safetensors(file: BinaryIO, kind: str) -> None:
    header = _read_safetensors_header(file)
    data = file.read()
    metadata = header.setdefault("__metadata__", {})
    digest = hashlib.sha256(_encode_safetensors_header(header))
    digest.update(data)
    metadata[STAMP_KEY] = _format_stamp(kind, digest.hexdigest()).decode()
    file.seek(0)
    file.writelines([_encode_safetensors_header(header), data])
    file.truncate()


def _read_safetensors_stamp(file: BinaryIO) -> Stamp | None:
    try:
        header = _read_safetensors_header(file)
        data_offset, file_size = file.tell(), file.seek(0, os.SEEK_END)
        metadata = header["__metadata__"]
        if STAMP_KEY in metadata:
            if not (match := STAMP_PATTERN.fullmatch(metadata.pop(STAMP_KEY).encode())):
                return None
            digest = hashlib.sha256(_encode_safetensors_header(header))
            checksum = _hash_range(file, data_offset, file_size, digest)
            return Stamp(match[1].decode(), checksum == match[2].decode())
        # A model without a stamp has a checksum of its tensors, in the order of their names.
        description = json.loads(header.pop("__metadata__")["detfs"])
        digest = hashlib.sha256()
        for name in sorted(header):
            start, stop = header[name]["data_offsets"]
            _hash_range(file, data_offset + start, data_offset + stop, digest)
        kind = "classifier" if description.get("kind") == "classifier" else "detector"
        return Stamp(kind, digest.hexdigest() == description["tensors_sha256"])
    except AttributeError, KeyError, RecursionError, TypeError, ValueError:
        return None
