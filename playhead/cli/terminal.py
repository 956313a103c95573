"""Writes to the terminal. Recorded text may hold escape sequences, which must be shown and not obeyed."""

import contextlib
import re
import sys
from typing import TextIO

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"  # a progress bar puts a stream with none in the place of stderr
    print(harmless(text).encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def out(text: str = "") -> None:
    _write(text, sys.stdout)


def say(text: str) -> None:
    """Playhead speaks on stderr, since stdout belongs to the command or to the result. A closed one stops nothing."""
    with contextlib.suppress(OSError):
        _write(text, sys.stderr)


def out_json(value: object) -> None:
    from playhead.schemas import jsontext

    text = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", jsontext.dumps(value).decode())
    sys.stdout.buffer.write(text.encode() + b"\n")
    sys.stdout.buffer.flush()
