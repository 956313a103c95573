"""Writes a recording as a tape."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.config import Price, Rules
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import check_writable, replacing, unicode_encoding
from playhead.schemas.pieces import SplitBody, digest
from playhead.schemas.recording import Recording
from playhead.schemas.tape_lines import (
    FORMAT,
    EncodedBytes,
    EventLine,
    ExchangeLine,
    HeaderLine,
    Line,
    PieceLine,
    Pieces,
    PricesLine,
    RulesLine,
)

_TAPE_START = re.compile(r'\s*(?:<{7}.*\s*)?\{[^{}]*"type"\s*:\s*"playhead-tape"')  # a merge conflict may come first


def starts_like_a_tape(path: Path) -> bool:
    """Whether the file is a tape, if perhaps a damaged one."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(1000)
    except OSError:
        return False
    return bool(_TAPE_START.match(start.decode(unicode_encoding(start), "replace")))


def check_tape_path(path: Path) -> None:
    """Raises PlayheadError unless a tape can be written there without the loss of another kind of file."""
    check_writable(path)
    if path.is_file() and path.stat().st_size and not starts_like_a_tape(path):
        raise PlayheadError(f"{path} exists and is not a tape. Name another file, or remove that one.")


def write_tape(recording: Recording, numbers: Mapping[str, int], path: Path) -> None:
    """`numbers` has each step's `n`, in which tool steps count too."""
    check_tape_path(path)
    with replacing(path) as file:
        file.writelines(spelled_tape(recording, numbers))


def spelled_tape(recording: Recording, numbers: Mapping[str, int]) -> Iterator[bytes]:
    return (_on_one_line(jsontext.dumps(line)) + b"\n" for line in _lines(recording, numbers))


def _on_one_line(line: bytes) -> bytes:
    """JSON allows these three raw, but editors take them for line ends and offer to remove them."""
    for character in "\u0085\u2028\u2029":
        line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line


def _lines(recording: Recording, numbers: Mapping[str, int]) -> Iterator[Line]:
    yield HeaderLine(FORMAT, recording.run, len(recording), len(recording.events))
    names: dict[bytes, str] = {}
    taken: set[str] = set()
    prices: dict[str, Price] = {}
    rules: Rules | None = None
    for exchange, body in recording.calls():
        if list(exchange.prices.items()) != list(prices.items()):
            prices = exchange.prices
            yield PricesLine(prices)
        if exchange.rules != rules:
            rules = exchange.rules
            yield RulesLine(rules)
        body = _with_text_gaps(body)
        for key, piece in zip(body.hashes, body.pieces, strict=True):
            if key not in names:
                # Named by content, so that recording again changes only the lines of what changed.
                names[key] = key.hex() if key.hex()[:8] in taken else key.hex()[:8]
                taken.add(names[key])
                yield PieceLine.of(piece, id=names[key])
        response = exchange.response
        bare = replace(exchange, prices={}, rules=None, response=response and replace(response, body=b""))
        fields = msgspec.to_builtins(bare)
        fields["request"].pop("body", None)
        fields.get("response", {}).pop("body", None)
        yield ExchangeLine(
            numbers[exchange.id], fields, _stretches(body, names), EncodedBytes.of(response.body) if response else None
        )
    for event in sorted(recording.events, key=lambda event: (event.time, event.id)):
        yield EventLine(event)


def _with_text_gaps(body: SplitBody) -> SplitBody:
    """Only a piece can hold bytes that are not UTF-8, so a body with such a gap becomes one piece."""
    try:
        b" ".join(body.gaps).decode()
    except UnicodeDecodeError:
        whole = body.join()
        return SplitBody((b"", b""), (whole,), (digest(whole),))
    return body


def _stretches(body: SplitBody, names: Mapping[bytes, str]) -> list[Pieces | str]:
    stretches: list[Pieces | str] = []
    for raw_gap, key in zip(body.gaps, body.hashes, strict=False):
        gap, last = raw_gap.decode(), stretches[-1] if stretches else None
        if isinstance(last, Pieces) and gap.strip() == "," and last.between in ("", gap):
            last.between = gap
            last.pieces.append(names[key])
        else:
            stretches += [gap, Pieces([names[key]])]
    return [stretch for stretch in (*stretches, body.gaps[-1].decode()) if stretch]
