"""Writes a recording as a tape.

Reads a tape, whole or not at all. An error names the line and what to do.

The lines of a tape, and how bytes are spelled in them. docs/formats.md describes the format.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from playhead.formats.files import check_writable, read_lines, replacing, unicode_encoding
from playhead.formats.pieces import SplitBody, digest
from playhead.formats.recording import Recording, with_request_body
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, Exchange, run_id_problem
from playhead.schemas.settings import LARGEST_BODY_MB, Price, Rules, pattern_problem

FORMAT = 1
TAPE_SUFFIXES = (".jsonl", ".json", ".tape")

# How common encoders write JSON. A body that one of them reproduces exactly is kept as a value, which reads well.
_SPACINGS: dict[str, dict[str, Any]] = {
    "compact": {"separators": (",", ":")},
    "spaced": {},
    "indented": {"indent": 2},
}
_DEEPEST_VALUE = 100  # JSON tools refuse deeper documents, so such a body is kept as text


class EncodedBytes(Struct, omit_defaults=True, kw_only=True):
    """Exact bytes, in the most readable of three forms."""

    json: Any | UnsetType = UNSET
    style: str = "compact"  # a spacing, then "ascii" if other characters are escaped, "newline" if one ends it
    text: str | None = None
    base64: str | None = None

    @classmethod
    def of(cls, data: bytes, **more: Any) -> Self:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return cls(base64=base64.b64encode(data).decode(), **more)
        value = jsontext.loads_or_none(data)
        if value is not None and jsontext.is_shallow(value, _DEEPEST_VALUE):
            ending = " ascii" * (text.isascii() and "\\u" in text) + " newline" * text.endswith("\n")
            for spacing in _SPACINGS:
                spelled = cls(json=value, style=spacing + ending, **more)
                try:
                    if spelled.to_bytes() == data:
                        return spelled
                except ValueError:
                    break
        return cls(text=text, **more)

    def to_bytes(self) -> bytes:
        """Raises ValueError when the line holds no valid form."""
        if self.text is not None:
            return self.text.encode()
        if self.base64 is not None:
            return base64.b64decode(self.base64, validate=True)
        spacing, *flags = self.style.split() or [""]
        if self.json is UNSET or spacing not in _SPACINGS:
            raise ValueError("a body needs `json` with a known `style`, `text` or `base64`")
        text = json.dumps(self.json, ensure_ascii="ascii" in flags, allow_nan=False, **_SPACINGS[spacing])
        return (text + "\n" * ("newline" in flags)).encode()


class HeaderLine(Struct, tag="playhead-tape"):
    format: int
    run: str
    exchanges: int  # the two counts reveal a tape that lost whole lines
    events: int


class PieceLine(EncodedBytes, tag="piece", omit_defaults=True, kw_only=True):
    id: str


class Pieces(Struct, omit_defaults=True):
    """A stretch of a request body: these pieces in order, with the same text between each two."""

    pieces: list[str]
    between: str = ""


class PricesLine(Struct, tag="prices"):
    """The [prices] that hold for the exchanges after this line."""

    prices: dict[str, Price]


class RulesLine(Struct, tag="rules"):
    """The [findings] and [tools] that hold for the exchanges after this line."""

    rules: Rules | None


class ExchangeLine(Struct, tag="exchange", omit_defaults=True):
    n: int
    exchange: dict[str, Any]  # an Exchange without its bodies, prices and rules
    request: list[Pieces | str]
    response: EncodedBytes | None = None


class EventLine(Struct, tag="event"):
    event: Event


Line = HeaderLine | PieceLine | PricesLine | RulesLine | ExchangeLine | EventLine


def parse_line(value: Any) -> Line:
    line: Line = msgspec.convert(value, Line)  # mypy infers no type from a union
    return line


_LARGEST_TAPE = 2**31
_DEEPEST_EVENT = 100
_MEND = "Restore the tape from version control, export the run again, or record it again."
_MAKE = "Make a tape with `playhead run --save` or `playhead export`."


def read_tape(path: Path) -> Recording:
    return tape_in(read_lines(path, largest_tape()), str(path))


def largest_tape() -> int:
    """The limit on a tape's size. Reading one takes several times its size in memory."""
    import psutil

    return min(_LARGEST_TAPE, psutil.virtual_memory().total // 8)


def tape_in(text: Iterable[str], path: str) -> Recording:
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    number, first = next(lines, (0, ""))
    if not first:
        raise PlayheadError(f"{path} is empty. {_MAKE}")
    try:
        head = _head(first, f"{path}, line {number}")
        reader = _TapeReader(head.run)
        for number, line in lines:  # noqa: B007 - the error names it
            reader.take(_parse(line))
    except (ValueError, RecursionError) as error:
        raise PlayheadError(f"{path}, line {number} is damaged: {error}. {_MEND}") from None
    found = len(reader.recording), len(reader.recording.events)
    if found != (head.exchanges, head.events):
        raise PlayheadError(
            f"{path} ends at line {number} with {found[0]} exchanges and {found[1]} events, but its first line "
            f"promises {head.exchanges} and {head.events}. {_MEND} If you edited it, correct those counts."
        )
    return reader.recording


def _parse(line: str) -> Any:
    if re.match(r"<{7}|={7}|>{7}", line):
        raise ValueError("it is a merge conflict's marker")
    try:
        return jsontext.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})") from None


def _head(line: str, place: str) -> HeaderLine:
    if "git-lfs" in line[:60]:
        raise PlayheadError(f"{place}: this is a Git LFS pointer, not the tape. Run `git lfs pull`.")
    value = _parse(line) if "playhead-tape" in line or line.startswith("<<<<<<<") else None
    if not isinstance(value, dict) or value.get("type") != "playhead-tape":
        raise PlayheadError(
            f"{place} is not the start of a tape, which is JSON Lines: one whole object on each line, "
            f'the first with "type": "playhead-tape". {_MAKE}'
        )
    if isinstance(value.get("format"), int) and value["format"] > FORMAT:
        raise PlayheadError(
            f"{place}: the tape has format {value['format']}, from a newer Playhead; this one reads format {FORMAT}. "
            "Upgrade Playhead."
        )
    head = msgspec.convert(value, HeaderLine)
    if problem := run_id_problem(head.run):
        raise ValueError(problem)
    return head


class _TapeReader:
    def __init__(self, run: str) -> None:
        self.recording = Recording(run)
        self._pieces: dict[str, bytes] = {}
        self._prices: dict[str, Price] = {}
        self._rules: Rules | None = None

    def take(self, value: Any) -> None:
        match line := parse_line(value):
            case HeaderLine():
                raise ValueError("a second tape starts here, and a tape holds one run")
            case PieceLine():
                self._pieces[line.id] = line.to_bytes()
            case PricesLine():
                self._prices = line.prices
                _check_storable(line.prices)
            case RulesLine():
                self._rules = line.rules
                _check_storable(line.rules)
                for name, tool in (line.rules or Rules()).tools.items():
                    if problem := pattern_problem(tool.error_pattern or ""):
                        raise ValueError(f"the error_pattern of {name} {problem}")
            case EventLine():
                check_event(line.event)
                self.recording.events.append(replace(line.event, run=self.recording.run))
            case ExchangeLine():
                self._take_call(line)

    def _take_call(self, line: ExchangeLine) -> None:
        exchange = msgspec.convert(line.exchange, Exchange)
        _check_identity(exchange.id, exchange.started_at)
        _check_storable(exchange)
        if exchange.id in self.recording:
            raise ValueError(f"step {exchange.id} is on the tape twice")
        if not all(0 <= (ms or 0) < 1e12 for ms in (exchange.latency_ms, exchange.first_token_ms)):
            raise ValueError("a duration is out of range")
        if (exchange.response is None) != (line.response is None):
            raise ValueError("a response needs both its status and its body")
        response = exchange.response and line.response and replace(exchange.response, body=line.response.to_bytes())
        exchange = replace(exchange, response=response, prices=self._prices, rules=self._rules)
        self.recording.add(with_request_body(exchange, self._join(line.request)))

    def _join(self, stretches: list[Pieces | str]) -> bytes:
        parts: list[bytes] = []
        for stretch in stretches:
            if isinstance(stretch, str):
                parts.append(stretch.encode())
                continue
            between = stretch.between.encode()
            for index, name in enumerate(stretch.pieces):
                if name not in self._pieces:
                    raise ValueError(f"it needs piece {name}, which no earlier line holds")
                parts += [between if index else b"", self._pieces[name]]
        if sum(map(len, parts)) > LARGEST_BODY_MB * 2**20:
            raise ValueError(f"its request would be over {LARGEST_BODY_MB} MB")
        return b"".join(parts)


def check_event(event: Event) -> None:
    _check_identity(event.id, event.time)
    if not jsontext.is_shallow(event.data, _DEEPEST_EVENT):
        raise ValueError(f"an event's data is nested more than {_DEEPEST_EVENT} deep")
    _check_storable(event)


def _check_identity(id: str, time: datetime) -> None:
    if not re.fullmatch(r"[\w.:-]{1,200}", id, re.ASCII):
        raise ValueError("an id has only letters, digits and '.', ':', '_' or '-'")
    if not 1971 <= time.year <= 2140:
        raise ValueError(f"the year {time.year} is out of range")


def _check_storable(value: object) -> None:
    """What the journal could not carry must be refused here, where there is a line to name."""
    try:
        msgspec.msgpack.encode(value)
    except (UnicodeEncodeError, OverflowError):
        raise ValueError("it holds half a character or an endless number outside a body") from None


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
