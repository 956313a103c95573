"""Decoding compressed bodies."""

import gzip
import zlib

import brotli
import pytest

from playhead.wire.encoding import Decoder, UndecodableError, zstd

COMPRESSORS = [
    ("gzip", gzip.compress),
    ("GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("br", lambda data: brotli.compress(data, quality=1)),
    ("zstd", zstd.compress),
    ("zstd, gzip", lambda data: gzip.compress(zstd.compress(data))),
]


@pytest.mark.parametrize(("encoding", "compress"), COMPRESSORS)
def test_a_body_is_decoded_a_byte_at_a_time(encoding, compress):
    body = b"data: a word\n\n" * 20_000
    decoder = Decoder(encoding, len(body))
    assert b"".join(decoder.feed(bytes([byte])) for byte in compress(body)) == body


@pytest.mark.parametrize(("encoding", "compress"), COMPRESSORS)
def test_a_decompression_bomb_stops_at_the_limit(encoding, compress):
    with pytest.raises(UndecodableError, match="limit"):
        Decoder(encoding, 1000).feed(compress(bytes(5_000_000)))


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd", "rot13"])
def test_bytes_that_are_not_in_the_encoding_are_refused(encoding):
    with pytest.raises(UndecodableError):
        Decoder(encoding, 1000).feed(b"\xff this is not compressed")
