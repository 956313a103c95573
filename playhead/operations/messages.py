"""Writes and reads the bodies that a command and a server send each other.

A body is JSON Lines. The first line holds the arguments or the result. Each recording in it, and each series of rows,
is replaced by a number, and follows as a block of lines that ends with an empty one. A recording's block is its tape.
So neither side needs a large run as one string, and a body that was cut short is never taken for a whole one.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from playhead.formats.recording import Recording
from playhead.formats.tape import parse_tape, serialize_tape
from playhead.schemas import jsontext

MEDIA_TYPE = "application/jsonl"
PATH = "/api/commands"
VERSION_HEADER = "x-playhead-version"

_CHUNK_BYTES = 2**16

_Value = TypeVar("_Value")


class _FirstLine(msgspec.Struct, frozen=True):
    value: Any
    blocks: int


def write_message(value: object) -> Iterator[bytes]:
    """Yield the body for a value, in chunks."""
    chunk = bytearray()
    for line in _write_lines(value):
        chunk += line
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _write_lines(value: object) -> Iterator[bytes]:
    blocks: list[Iterator[bytes]] = []

    def add_block(item: Recording | Iterator[object]) -> int:
        if isinstance(item, Recording):
            blocks.append(serialize_tape(item, defaultdict(int)))  # Only people need a tape's step numbers.
        else:
            blocks.append(jsontext.dumps(row) + b"\n" for row in item)
        return len(blocks) - 1

    plain = msgspec.to_builtins(value, enc_hook=add_block, str_keys=True)
    yield jsontext.dumps(_FirstLine(plain, len(blocks))) + b"\n"
    for block in blocks:
        yield from block
        yield b"\n"


class ReceivedBody:
    """A body that has been read to its end. Creating it raises ValueError if the body is damaged or incomplete."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        lines = _split_lines(chunks)
        first = jsontext.decode(next(lines, b""), _FirstLine)
        self.value = first.value
        """The value as plain JSON, with a number in place of each block."""
        self._blocks = [_read_block(lines) for _ in range(first.blocks)]

    def convert(self, plain: object, kind: type[_Value]) -> _Value:
        """Return `value`, or a part of it, as the given type. Raises ValueError if it has another shape."""
        return msgspec.convert(plain, kind, dec_hook=self._find_block, str_keys=True)

    def _find_block(self, kind: type, number: object) -> object:
        if not isinstance(number, int) or not 0 <= number < len(self._blocks):
            raise ValueError("the body lacks a block")
        block = self._blocks[number]
        if isinstance(block, Recording):
            return block
        return map(jsontext.loads, block)


def _read_block(lines: Iterator[bytes]) -> Recording | list[bytes]:
    """Read a tape as it arrives. Rows stay as text, which is smaller, until they are used."""
    block = _until_empty_line(lines)
    first = next(block, None)
    if first is None:
        return []
    if first.startswith(b"["):
        return [first, *block]
    return parse_tape(map(bytes.decode, itertools.chain([first], block)), "the run that was sent")


def _until_empty_line(lines: Iterator[bytes]) -> Iterator[bytes]:
    for line in lines:
        if not line:
            return
        yield line
    raise ValueError("the body ends too early")


def _split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each whole line, without its line break."""
    parts: list[bytes] = []
    for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*parts, end])
            parts = []
        parts.append(rest)
