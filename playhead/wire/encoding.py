"""Decodes a `Content-Encoding` as the bytes arrive. A limit on the output stops decompression bombs."""

import sys
import zlib
from typing import Any

import brotli
from msgspec.structs import replace

from playhead.schemas.exchange import Request, get_header

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# zlib's `wbits` for each container around a deflate stream.
_GZIP_CONTAINER = 31
_ZLIB_CONTAINER = 15
_NO_CONTAINER = -15
_DEFLATE_METHOD = 8  # in the low four bits of a zlib header's first byte


class UndecodableError(ValueError):
    """The encoding is unknown, the bytes are not valid in that encoding, or they decompress to more than the limit."""


class TooLargeToDecodeError(UndecodableError):
    """The bytes decompress to more than the limit."""


class Decoder:
    """Decodes one body, chunk by chunk. The header may list several encodings."""

    def __init__(self, content_encoding: str, limit: int) -> None:
        names = (name.strip().lower() for name in reversed(content_encoding.split(",")))
        self._layers = [_EncodingLayer(name, limit) for name in names if name not in ("", "identity")]

    def feed(self, data: bytes) -> bytes:
        """Return whatever this chunk decodes to. Raises UndecodableError."""
        try:
            for layer in self._layers:
                data = layer.feed(data)
        except (zlib.error, brotli.error, zstd.ZstdError) as error:
            raise UndecodableError(str(error)) from None
        return data


def decode_request(request: Request, limit: int) -> Request:
    """Decode a request's body. If that fails, the request keeps its body and is marked as `encoded`."""
    if not request.body:
        return request
    encoding = get_header(request.headers, "content-encoding")
    if not encoding:
        return request
    try:
        body = Decoder(encoding, limit).feed(request.body)
    except UndecodableError:
        body = b""
    if not body:
        return replace(request, encoded=True)
    return replace(request, body=body)


class _EncodingLayer:
    """Decodes one encoding. gzip and zstd allow several members in a row, and each needs a new decompressor."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._remaining = limit
        self._decompressor: Any = None

    def feed(self, data: bytes) -> bytes:
        chunks = []
        while data:
            chunk, data = self._decompress(data)
            self._remaining -= len(chunk)
            if self._remaining < 0:
                raise TooLargeToDecodeError("it unpacks past the limit")
            chunks.append(chunk)
        return b"".join(chunks)

    def _decompress(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the output of the current member, and the input that belongs to the next one."""
        if self._decompressor is None:
            self._decompressor = self._create_decompressor(data[0])
        max_length = self._remaining + 1  # One more byte shows that the limit is exceeded.
        if self._name == "br":
            return self._decompressor.process(data, output_buffer_limit=max_length), b""
        chunk = self._decompressor.decompress(data, max_length)
        if not self._decompressor.eof:
            return chunk, b""
        rest = self._decompressor.unused_data
        self._decompressor = None
        return chunk, rest

    def _create_decompressor(self, first_byte: int) -> Any:
        match self._name:
            case "gzip" | "x-gzip":
                return zlib.decompressobj(_GZIP_CONTAINER)
            case "deflate":  # Some servers send raw deflate, without zlib's header.
                has_header = first_byte & 0x0F == _DEFLATE_METHOD
                return zlib.decompressobj(_ZLIB_CONTAINER if has_header else _NO_CONTAINER)
            case "br":
                return brotli.Decompressor()
            case "zstd":
                return zstd.ZstdDecompressor()
        raise UndecodableError(f"unknown encoding {self._name}")
