"""Undoes a content-encoding as the bytes arrive, never making more than a limit."""

import sys
import zlib
from collections.abc import Callable
from typing import Any

import brotli
from msgspec.structs import replace

from playhead.schemas.exchange import Request, get_header

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class UndecodableError(ValueError):
    """The encoding is unknown, the bytes are not in it, or they unpack past the limit."""


class _Layer:
    """One encoding. gzip and zstd allow several members in a row, each with a decompressor of its own."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._room = limit
        self._member: Any = None

    def feed(self, data: bytes) -> bytes:
        made = []
        while data:
            self._member = self._member or self._start(data)
            if self._name == "br":
                made.append(self._member.process(data, output_buffer_limit=self._room + 1))
                data = b""
            else:
                made.append(self._member.decompress(data, self._room + 1))
                data, self._member = (self._member.unused_data, None) if self._member.eof else (b"", self._member)
            self._room -= len(made[-1])
            if self._room < 0:
                raise UndecodableError("it unpacks past the limit")
        return b"".join(made)

    def _start(self, data: bytes) -> Any:
        has_header = data[0] & 0x0F == 8  # some servers send "deflate" without zlib's header
        makers: dict[str, Callable[[], Any]] = {
            "gzip": lambda: zlib.decompressobj(31),
            "x-gzip": lambda: zlib.decompressobj(31),
            "deflate": lambda: zlib.decompressobj(15 if has_header else -15),
            "br": brotli.Decompressor,
            "zstd": zstd.ZstdDecompressor,
        }
        if self._name not in makers:
            raise UndecodableError(f"unknown encoding {self._name}")
        return makers[self._name]()


class Decoder:
    def __init__(self, content_encoding: str, limit: int) -> None:
        names = (name.strip().lower() for name in reversed(content_encoding.split(",")))
        self._layers = [_Layer(name, limit) for name in names if name not in ("", "identity")]

    def feed(self, data: bytes) -> bytes:
        try:
            for layer in self._layers:
                data = layer.feed(data)
        except (zlib.error, brotli.error, zstd.ZstdError) as error:
            raise UndecodableError(str(error)) from None
        return data


def decoded_request(request: Request, limit: int) -> Request:
    """With its content-encoding undone, or else marked as still encoded."""
    if not request.body or not (encoding := get_header(request.headers, "content-encoding")):
        return request
    try:
        body = Decoder(encoding, limit).feed(request.body)
    except UndecodableError:
        body = b""
    return replace(request, body=body) if body else replace(request, encoded=True)
