"""The photo that a guest of the demo sends, drawn here as a PNG."""

import base64
import struct
import zlib

_WIDTH, _HEIGHT, _HORIZON, _SHORE = 240, 120, 66, 96


def beach_url() -> str:
    rows = b"".join(b"\0" + b"".join(bytes(_colour(x, y)) for x in range(_WIDTH)) for y in range(_HEIGHT))
    chunks = (
        (b"IHDR", struct.pack(">IIBBBBB", _WIDTH, _HEIGHT, 8, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(rows)),
        (b"IEND", b""),
    )
    png = b"\x89PNG\r\n\x1a\n" + b"".join(_chunk(*one) for one in chunks)
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _colour(x: int, y: int) -> tuple[int, int, int]:
    if y > _SHORE + (x - 120) ** 2 // 1200:
        return 238, 216, 170
    if y > _HORIZON:
        return 30, 60 + y, 190
    return (255, 226, 120) if (x - 176) ** 2 + (y - 30) ** 2 < 220 else (130 + y, 190 + y // 2, 245)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
