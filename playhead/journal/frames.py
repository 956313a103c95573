"""A journal file: a line that names its format, then checksummed frames. docs/formats.md describes it."""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from playhead.journal.entries import Entry, RequestEntry

FORMAT = 1
FILE_START = b"playhead-journal %04d\n" % FORMAT

_MAGIC = b"\xf5PHJ"
_FIELDS = struct.Struct("<4scQII")  # magic, kind, time in microseconds, the payload's length and its CRC-32
_HEADER_SIZE = _FIELDS.size + 4  # a CRC-32 of the fields follows them
_SCAN_BLOCK = 2**20

OPENING, ENTRY, SEAL, DAMAGE = b"O", b"E", b"S", b"?"

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Entry)


class Frame(NamedTuple):
    kind: bytes
    time: int
    start: int
    end: int
    checksum: int = 0


def pack(entry: Entry | None, time: int) -> bytearray:
    """The frame of an entry, or for None the seal that ends a file."""
    frame = bytearray(_HEADER_SIZE)
    if entry is not None:
        _encoder.encode_into(entry, frame, _HEADER_SIZE)
    kind = SEAL if entry is None else OPENING if isinstance(entry, RequestEntry) else ENTRY
    checksum = zlib.crc32(memoryview(frame)[_HEADER_SIZE:])
    fields = _FIELDS.pack(_MAGIC, kind, time, len(frame) - _HEADER_SIZE, checksum)
    frame[:_HEADER_SIZE] = fields + zlib.crc32(fields).to_bytes(4, "little")
    return frame


def is_newer(file: BinaryIO) -> bool:
    file.seek(0)
    name, _, number = file.read(len(FILE_START)).partition(b" ")
    return name == b"playhead-journal" and number.strip().isdigit() and int(number) > FORMAT


def walk(file: BinaryIO, at: int, size: int, finished: bool) -> Iterator[Frame]:
    """The frames from `at` on, without reading their payloads.

    Bytes that are no frame come as one of kind DAMAGE. So does an incomplete last frame, if nobody can still finish it.
    """
    at = max(at, len(FILE_START))
    frame = _header_at(file, at)
    while at < size:
        is_torn = frame and frame.end > size
        after = _header_at(file, frame.end) if frame and not is_torn else None
        # A frame that has lost bytes seems to end inside the next one, which must not go with it.
        if frame and not is_torn and (after or frame.end == size or _payload(file, frame) is not None):
            yield frame
            at, frame = frame.end, after
            continue
        # What a crash has torn is not searched: a caller's body could spell a frame.
        resume = None if is_torn and not _is_sealed(file, size) else _next_header(file, at + 1, size)
        if resume is None and not finished:
            return
        yield Frame(DAMAGE, 0, at, resume or size)
        at, frame = resume or size, _header_at(file, resume or size)


def unpack(file: BinaryIO, frame: Frame) -> Entry | None:
    """None if the payload is damaged."""
    try:
        entry: Entry | None = _decoder.decode(payload) if (payload := _payload(file, frame)) else None
    except (ValueError, RecursionError):
        return None
    return entry


def _payload(file: BinaryIO, frame: Frame) -> bytes | None:
    file.seek(frame.start + _HEADER_SIZE)
    payload = file.read(frame.end - frame.start - _HEADER_SIZE)
    return payload if zlib.crc32(payload) == frame.checksum else None


def _is_sealed(file: BinaryIO, size: int) -> bool:
    last = _header_at(file, size - _HEADER_SIZE)
    return last is not None and last.kind == SEAL


def _header_at(file: BinaryIO, at: int) -> Frame | None:
    file.seek(at)
    header = file.read(_HEADER_SIZE)
    fields = header[: _FIELDS.size]
    if len(header) < _HEADER_SIZE or zlib.crc32(fields).to_bytes(4, "little") != header[_FIELDS.size :]:
        return None
    magic, kind, time, length, checksum = _FIELDS.unpack(fields)
    return Frame(kind, time, at, at + _HEADER_SIZE + length, checksum) if magic == _MAGIC else None


def _next_header(file: BinaryIO, at: int, size: int) -> int | None:
    while at < size:
        file.seek(at)
        block = file.read(_SCAN_BLOCK + len(_MAGIC))
        found = -1
        while (found := block.find(_MAGIC, found + 1)) >= 0:
            if _header_at(file, at + found):
                return at + found
        at += _SCAN_BLOCK
    return None
