"""The binary format of a journal file.

A file starts with the line `playhead-journal 0001`, and continues with frames. A frame is a little-endian header
followed by one entry in MessagePack:

    bytes  header field
    4      F5 50 48 4A
    1      the kind: O for a request, E for any other entry, S for the seal that ends the file
    8      the time, in microseconds
    4      the entry's length
    4      the entry's CRC-32
    4      the CRC-32 of the fields above

A seal has no entry. Because each header and each entry has its own checksum, damage costs only the frame that it hits.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from playhead.journal.entries import Entry, RequestEntry

FORMAT = 1
FILE_START = b"playhead-journal %04d\n" % FORMAT

REQUEST = b"O"
ENTRY = b"E"
SEAL = b"S"
DAMAGE = b"?"  # Never written. `walk` gives this kind to bytes that are not a frame.

_MAGIC = b"\xf5PHJ"
_FIELDS = struct.Struct("<4scQII")
_HEADER_SIZE = _FIELDS.size + 4
_SCAN_BLOCK_SIZE = 2**20

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Entry)


class Frame(NamedTuple):
    """A frame's header, and where in its file the frame lies."""

    kind: bytes
    time: int
    start: int
    end: int
    checksum: int = 0

    @property
    def size(self) -> int:
        return self.end - self.start


def pack(entry: Entry, time: int) -> bytearray:
    """Build the frame of an entry."""
    frame = bytearray(_HEADER_SIZE)
    _encoder.encode_into(entry, frame, _HEADER_SIZE)  # In place, so that a large body is not copied again.
    kind = REQUEST if isinstance(entry, RequestEntry) else ENTRY
    frame[:_HEADER_SIZE] = _pack_header(kind, time, memoryview(frame)[_HEADER_SIZE:])
    return frame


def pack_seal(time: int) -> bytes:
    """Build the frame that ends a file."""
    return _pack_header(SEAL, time, b"")


def _pack_header(kind: bytes, time: int, payload: bytes | memoryview) -> bytes:
    fields = _FIELDS.pack(_MAGIC, kind, time, len(payload), zlib.crc32(payload))
    return fields + _header_checksum(fields)


def _header_checksum(fields: bytes) -> bytes:
    return zlib.crc32(fields).to_bytes(4, "little")


def unpack(file: BinaryIO, frame: Frame) -> Entry | None:
    """Read a frame's entry, or return None if it is damaged."""
    if frame.kind == DAMAGE:
        return None
    payload = _read_payload(file, frame)
    if not payload:
        return None
    try:
        entry: Entry = _decoder.decode(payload)
    except (ValueError, RecursionError):
        return None
    return entry


def has_newer_format(file: BinaryIO) -> bool:
    file.seek(0)
    name, _, version = file.read(len(FILE_START)).partition(b" ")
    return name == b"playhead-journal" and version.strip().isdigit() and int(version) > FORMAT


def walk(file: BinaryIO, offset: int, size: int, finished: bool) -> Iterator[Frame]:
    """Yield the frames from `offset` up to `size`, normally reading only their headers.

    A stretch of bytes that is not a frame comes as one frame of the kind `DAMAGE`. An incomplete last frame is also
    yielded as `DAMAGE` if the file is `finished`, which means that its writer will add nothing.
    """
    position = max(offset, len(FILE_START))
    frame = _read_header(file, position)
    while position < size:
        if frame and frame.end <= size:
            next_frame = _read_header(file, frame.end)
            # A frame that has lost bytes seems to end inside the next frame. Trusting its length would lose both
            # frames.
            if next_frame or frame.end == size or _read_payload(file, frame) is not None:
                yield frame
                position = frame.end
                frame = next_frame
                continue

        damage_end = _find_end_of_damage(file, frame, position, size)
        if damage_end is None:
            if not finished:
                return
            damage_end = size
        yield Frame(DAMAGE, 0, position, damage_end)
        position = damage_end
        frame = _read_header(file, position)


def _find_end_of_damage(file: BinaryIO, frame: Frame | None, position: int, size: int) -> int | None:
    """Return where the next valid frame starts, or None if there is no further valid frame."""
    is_incomplete = frame is not None and frame.end > size
    if is_incomplete and not _is_sealed(file, size):
        # A crash cut this frame short. Do not search inside it, because a caller's body could imitate a frame.
        return None
    for block_start in range(position + 1, size, _SCAN_BLOCK_SIZE):
        file.seek(block_start)
        block = file.read(_SCAN_BLOCK_SIZE + len(_MAGIC))
        index = block.find(_MAGIC)
        while index >= 0:
            if _read_header(file, block_start + index):
                return block_start + index
            index = block.find(_MAGIC, index + 1)
    return None


def _is_sealed(file: BinaryIO, size: int) -> bool:
    last = _read_header(file, size - _HEADER_SIZE)
    return last is not None and last.kind == SEAL


def _read_header(file: BinaryIO, position: int) -> Frame | None:
    """Return the frame that starts here, or None if these bytes are not a valid header."""
    file.seek(position)
    header = file.read(_HEADER_SIZE)
    fields = header[: _FIELDS.size]
    if header[_FIELDS.size :] != _header_checksum(fields):
        return None
    magic, kind, time, length, checksum = _FIELDS.unpack(fields)
    if magic != _MAGIC:
        return None
    return Frame(kind, time, position, position + _HEADER_SIZE + length, checksum)


def _read_payload(file: BinaryIO, frame: Frame) -> bytes | None:
    """Return a frame's encoded entry, or None if its checksum is wrong."""
    file.seek(frame.start + _HEADER_SIZE)
    payload = file.read(frame.size - _HEADER_SIZE)
    if zlib.crc32(payload) != frame.checksum:
        return None
    return payload
