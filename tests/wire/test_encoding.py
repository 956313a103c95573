import gzip
import zlib

import brotli
import pytest

from playhead.wire.encoding import Decoder, UndecodableError, zstd

PACKERS = [
    ("gzip", gzip.compress),
    ("GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("br", lambda data: brotli.compress(data, quality=1)),
    ("zstd", zstd.compress),
    ("zstd, gzip", lambda data: gzip.compress(zstd.compress(data))),
]


@pytest.mark.parametrize(("encoding", "pack"), PACKERS)
def test_a_body_is_decoded_a_byte_at_a_time(encoding, pack):
    body = b"data: a word\n\n" * 20_000
    decoder = Decoder(encoding, len(body))
    assert b"".join(decoder.feed(bytes([byte])) for byte in pack(body)) == body


@pytest.mark.parametrize(("encoding", "pack"), PACKERS)
def test_a_bomb_stops_at_the_limit(encoding, pack):
    with pytest.raises(UndecodableError, match="limit"):
        Decoder(encoding, 1000).feed(pack(bytes(5_000_000)))


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd", "rot13"])
def test_other_bytes_are_refused(encoding):
    with pytest.raises(UndecodableError):
        Decoder(encoding, 1000).feed(b"\xff this is not compressed")
