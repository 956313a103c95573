"""Reads and writes tapes: files that hold one run as JSON Lines. `docs/formats.md` describes the format.

A tape is read whole or not at all. People edit tapes and merge them in version control, so each error names the line
and says what to do.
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

from playhead.formats.files import atomic_write, check_writable, read_lines
from playhead.formats.pieces import SplitBody, content_hash
from playhead.formats.recording import Recording, with_request_body
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, Exchange, find_run_id_problem
from playhead.schemas.patterns import pattern_problem
from playhead.schemas.settings import MAX_BODY_MB, Price, Rules

# The ways in which common encoders lay out JSON, as arguments of `json.dumps`.
_SPACINGS: dict[str, dict[str, Any]] = {
    "compact": {"separators": (",", ":")},
    "spaced": {},
    "indented": {"indent": 2},
}
_MAX_JSON_DEPTH = 100  # JSON tools reject deeper documents, so a deeper body is kept as text.


class EncodedBytes(Struct, omit_defaults=True, kw_only=True):
    """Exact bytes, in the most readable form that preserves them: a JSON value, text, or base64."""

    json: Any | UnsetType = UNSET
    style: str = "compact"
    """How to write `json`: a spacing, then `ascii` if non-ASCII characters are escaped, then `newline` if the text ends
    with a newline.
    """
    text: str | None = None
    base64: str | None = None

    @classmethod
    def from_bytes(cls, data: bytes, **other_fields: Any) -> Self:
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return cls(base64=base64.b64encode(data).decode(), **other_fields)
        value = jsontext.loads_or_none(data)
        style = _find_style(value, text)
        if style is None:
            return cls(text=text, **other_fields)
        return cls(json=value, style=style, **other_fields)

    def to_bytes(self) -> bytes:
        """Return the original bytes. Raises `ValueError` if none of the three forms is valid."""
        if self.text is not None:
            return self.text.encode()
        if self.base64 is not None:
            return base64.b64decode(self.base64, validate=True)
        spacing, *flags = self.style.split() or [""]
        if self.json is UNSET or spacing not in _SPACINGS:
            raise ValueError("a body needs `json` with a known `style`, `text` or `base64`")
        return _dump_json(self.json, spacing, flags).encode()


def _find_style(value: Any, text: str) -> str | None:
    """Return the style in which the value is written as exactly this text, if there is one."""
    if value is None or not jsontext.is_shallow(value, _MAX_JSON_DEPTH):
        return None
    flags = []
    if text.isascii() and "\\u" in text:
        flags.append("ascii")
    if text.endswith("\n"):
        flags.append("newline")
    try:
        for spacing in _SPACINGS:
            if _dump_json(value, spacing, flags) == text:
                return " ".join([spacing, *flags])
    except ValueError:  # It holds NaN or an infinite number.
        pass
    return None


def _dump_json(value: Any, spacing: str, flags: list[str]) -> str:
    text = json.dumps(value, ensure_ascii="ascii" in flags, allow_nan=False, **_SPACINGS[spacing])
    if "newline" in flags:
        return text + "\n"
    return text


class HeaderLine(Struct, tag="playhead-tape"):
    """The first line. Its two counts reveal a tape that has lost whole lines."""

    format: int
    run: str
    exchanges: int
    events: int


class PieceLine(EncodedBytes, tag="piece", omit_defaults=True, kw_only=True):
    """One message, tool or other long value of a request. It is written once, before its first use."""

    id: str


class PricesLine(Struct, tag="prices"):
    """The `[prices]` that apply to the exchanges after this line."""

    prices: dict[str, Price]


class RulesLine(Struct, tag="rules"):
    """The `[findings]` and `[tools]` that apply to the exchanges after this line."""

    rules: Rules | None


class PieceList(Struct, omit_defaults=True):
    """A part of a request body: the pieces with these ids, joined by `between`."""

    pieces: list[str]
    between: str = ""


class ExchangeLine(Struct, tag="exchange", omit_defaults=True):
    """One request and its response."""

    n: int
    """The step's number in the run, in which tool steps count too."""
    exchange: dict[str, Any]
    """The `Exchange`, without its bodies, prices and rules."""
    request: list[PieceList | str]
    """The request's body, as literal text and references to pieces."""
    response: EncodedBytes | None = None


class EventLine(Struct, tag="event"):
    """One event of the run."""

    event: Event


TapeLine = HeaderLine | PieceLine | PricesLine | RulesLine | ExchangeLine | EventLine


FORMAT = 1
TAPE_SUFFIXES = (".jsonl", ".json", ".tape")

_MAX_TAPE_BYTES = 2**31
_MAX_EVENT_DEPTH = 100
_MAX_DURATION_MS = 1e12
_SHORT_ID_LENGTH = 8

_CONFLICT_MARKER = re.compile(r"<{7}|={7}|>{7}")
_TAPE_START = re.compile(
    r"""
    \s* (?: <{7} .* \s* )?  # a merge conflict's marker may come first
    \{ [^{}]* "type" \s* : \s* "playhead-tape"
    """,
    re.VERBOSE,
)
_UNICODE_LINE_BREAKS = "\u0085\u2028\u2029"

_HOW_TO_REPAIR = "Restore the tape from version control, export the run again, or record it again."
_HOW_TO_CREATE = "Make a tape with `playhead run --save` or `playhead export`."


def read_tape(path: Path) -> Recording:
    return parse_tape(read_lines(path, max_tape_bytes()), str(path))


def write_tape(recording: Recording, numbers: Mapping[str, int], path: Path) -> None:
    """Write a tape. `numbers` maps the id of each exchange to its step number, in which tool steps count too."""
    check_tape_path(path)
    with atomic_write(path) as file:
        file.writelines(serialize_tape(recording, numbers))


def check_tape_path(path: Path) -> None:
    """Raise `PlayheadError` unless a tape can be written there without replacing another kind of file."""
    check_writable(path)
    has_content = path.is_file() and path.stat().st_size > 0
    if has_content and not starts_like_a_tape(path):
        raise PlayheadError(f"{path} exists and is not a tape. Name another file, or remove that one.")


def starts_like_a_tape(path: Path) -> bool:
    """Whether the file is a tape, even a damaged one."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(1000)
    except OSError:
        return False
    return bool(_TAPE_START.match(start.decode(json.detect_encoding(start), "replace")))


def max_tape_bytes() -> int:
    """Return the limit on a tape's size: 2 GB, or an eighth of the memory, since reading takes several times that."""
    import psutil

    return min(_MAX_TAPE_BYTES, psutil.virtual_memory().total // 8)


def parse_tape(lines: Iterable[str], name: str) -> Recording:
    """Build a recording from the lines of a tape. `name` is what errors call the tape."""
    reader: _TapeReader | None = None
    last_number = 0
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        last_number = number
        try:
            if reader is None:
                reader = _TapeReader(_parse_header(line, f"{name}, line {number}"))
            else:
                reader.add(msgspec.convert(_parse_json(line), TapeLine))
        except (ValueError, RecursionError) as error:
            raise PlayheadError(f"{name}, line {number} is damaged: {error}. {_HOW_TO_REPAIR}") from None

    if reader is None:
        raise PlayheadError(f"{name} is empty. {_HOW_TO_CREATE}")
    _check_counts(reader.recording, reader.header, f"{name} ends at line {last_number}")
    return reader.recording


def _parse_json(line: str) -> Any:
    if _CONFLICT_MARKER.match(line):
        raise ValueError("it is a merge conflict's marker")
    try:
        return jsontext.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1})") from None


def _parse_header(line: str, place: str) -> HeaderLine:
    if "git-lfs" in line[:60]:
        raise PlayheadError(f"{place}: this is a Git LFS pointer, not the tape. Run `git lfs pull`.")

    # Only a line that could come from a tape is reported as damaged. Anything else is another kind of file.
    value = None
    if "playhead-tape" in line or line.startswith("<<<<<<<"):
        value = _parse_json(line)
    if not isinstance(value, dict) or value.get("type") != "playhead-tape":
        raise PlayheadError(
            f"{place} is not the start of a tape, which is JSON Lines: one whole object on each line, "
            f'the first with "type": "playhead-tape". {_HOW_TO_CREATE}'
        )

    version = value.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise PlayheadError(
            f"{place}: the tape has format {version}, from a newer Playhead; this one reads format {FORMAT}. "
            "Upgrade Playhead."
        )
    header = msgspec.convert(value, HeaderLine)
    if problem := find_run_id_problem(header.run):
        raise ValueError(problem)
    return header


def _check_counts(recording: Recording, header: HeaderLine, ending: str) -> None:
    if len(recording) == header.exchanges and len(recording.events) == header.events:
        return
    raise PlayheadError(
        f"{ending} with {len(recording)} exchanges and {len(recording.events)} events, but its first line "
        f"promises {header.exchanges} and {header.events}. {_HOW_TO_REPAIR} If you edited it, correct those counts."
    )


class _TapeReader:
    """Adds the lines that follow a tape's header to a recording. It raises `ValueError` for a damaged line."""

    def __init__(self, header: HeaderLine) -> None:
        self.header = header
        self.recording = Recording(header.run)
        self._pieces: dict[str, bytes] = {}
        self._prices: dict[str, Price] = {}
        self._rules: Rules | None = None

    def add(self, line: TapeLine) -> None:
        match line:
            case HeaderLine():
                raise ValueError("a second tape starts here, and a tape holds one run")
            case PieceLine():
                self._pieces[line.id] = line.to_bytes()
            case PricesLine():
                _check_storable(line.prices)
                self._prices = line.prices
            case RulesLine():
                _check_rules(line.rules or Rules())
                self._rules = line.rules
            case EventLine():
                check_event(line.event)
                self.recording.events.append(replace(line.event, run=self.recording.run))
            case ExchangeLine():
                self._add_exchange(line)

    def _add_exchange(self, line: ExchangeLine) -> None:
        exchange = msgspec.convert(line.exchange, Exchange)
        _check_exchange(exchange)
        if exchange.id in self.recording:
            raise ValueError(f"step {exchange.id} is on the tape twice")
        if exchange.response and line.response:
            exchange = replace(exchange, response=replace(exchange.response, body=line.response.to_bytes()))
        elif exchange.response or line.response:
            raise ValueError("a response needs both its status and its body")
        exchange = replace(exchange, prices=self._prices, rules=self._rules)
        self.recording.add(with_request_body(exchange, self._join_request(line.request)))

    def _join_request(self, parts: list[PieceList | str]) -> bytes:
        # Collect references first. A small tape can name one large piece very many times.
        chunks: list[bytes] = []
        for part in parts:
            if isinstance(part, str):
                chunks.append(part.encode())
                continue
            separator = part.between.encode()
            for index, piece_id in enumerate(part.pieces):
                if piece_id not in self._pieces:
                    raise ValueError(f"it needs piece {piece_id}, which no earlier line holds")
                if index > 0:
                    chunks.append(separator)
                chunks.append(self._pieces[piece_id])
        if sum(map(len, chunks)) > MAX_BODY_MB * 2**20:
            raise ValueError(f"its request would be over {MAX_BODY_MB} MB")
        return b"".join(chunks)


def check_event(event: Event) -> None:
    """Raise `ValueError` if an event from a file could not be stored."""
    _check_id_and_time(event.id, event.time)
    if not jsontext.is_shallow(event.data, _MAX_EVENT_DEPTH):
        raise ValueError(f"an event's data is nested more than {_MAX_EVENT_DEPTH} deep")
    _check_storable(event)


def _check_exchange(exchange: Exchange) -> None:
    _check_id_and_time(exchange.id, exchange.started_at)
    _check_storable(exchange)
    for duration_ms in (exchange.latency_ms, exchange.first_token_ms):
        if duration_ms is not None and not 0 <= duration_ms < _MAX_DURATION_MS:
            raise ValueError("a duration is out of range")


def _check_rules(rules: Rules) -> None:
    _check_storable(rules)
    for name, tool in rules.tools.items():
        if problem := pattern_problem(tool.error_pattern):
            raise ValueError(f"the error_pattern of {name} {problem}")


def _check_id_and_time(id: str, time: datetime) -> None:
    if not re.fullmatch(r"[\w.:-]{1,200}", id, re.ASCII):
        raise ValueError("an id may have only letters, digits, '.', ':', '_' and '-'")
    if not 1971 <= time.year <= 2140:
        raise ValueError(f"the year {time.year} is out of range")


def _check_storable(value: object) -> None:
    """Raise `ValueError` if the journal could not encode a value. Checking this early lets the error name a line of the
    tape.
    """
    try:
        msgspec.msgpack.encode(value)
    except (UnicodeEncodeError, OverflowError):
        raise ValueError("outside a body, it holds a lone surrogate or a number that is too large") from None


def serialize_tape(recording: Recording, numbers: Mapping[str, int]) -> Iterator[bytes]:
    """Yield the lines of a recording's tape, each with its line break."""
    for line in _TapeWriter(numbers).lines(recording):
        text = jsontext.dumps(line)
        # JSON allows these unescaped, but editors take them for line breaks and offer to remove them.
        for character in _UNICODE_LINE_BREAKS:
            text = text.replace(character.encode(), b"\\u%04x" % ord(character))
        yield text + b"\n"


class _TapeWriter:
    """Turns one recording into lines. It writes each piece once, and prices and rules only when they change."""

    def __init__(self, numbers: Mapping[str, int]) -> None:
        self._numbers = numbers
        self._piece_ids: dict[bytes, str] = {}  # by the piece's hash
        self._used_ids: set[str] = set()
        self._prices: dict[str, Price] = {}
        self._rules: Rules | None = None

    def lines(self, recording: Recording) -> Iterator[TapeLine]:
        yield HeaderLine(FORMAT, recording.run, len(recording), len(recording.events))
        for exchange, split in recording.calls():
            body = _with_text_gaps(split)
            yield from self._changed_settings(exchange)
            yield from self._new_pieces(body)
            yield self._exchange_line(exchange, body)
        for event in sorted(recording.events, key=lambda event: (event.time, event.id)):
            yield EventLine(event)

    def _changed_settings(self, exchange: Exchange) -> Iterator[TapeLine]:
        if list(exchange.prices.items()) != list(self._prices.items()):  # The order of price patterns matters.
            self._prices = exchange.prices
            yield PricesLine(exchange.prices)
        if exchange.rules != self._rules:
            self._rules = exchange.rules
            yield RulesLine(exchange.rules)

    def _new_pieces(self, body: SplitBody) -> Iterator[PieceLine]:
        for piece_hash, piece in zip(body.hashes, body.pieces, strict=True):
            if piece_hash in self._piece_ids:
                continue
            # An id comes from the content, so that recording again changes only the lines whose content changed.
            piece_id = piece_hash.hex()[:_SHORT_ID_LENGTH]
            if piece_id in self._used_ids:
                piece_id = piece_hash.hex()
            self._piece_ids[piece_hash] = piece_id
            self._used_ids.add(piece_id)
            yield PieceLine.from_bytes(piece, id=piece_id)

    def _exchange_line(self, exchange: Exchange, body: SplitBody) -> ExchangeLine:
        response_body = None
        if exchange.response:
            response_body = EncodedBytes.from_bytes(exchange.response.body)
            exchange = replace(exchange, response=replace(exchange.response, body=b""))
        fields = msgspec.to_builtins(replace(exchange, prices={}, rules=None))
        fields["request"].pop("body", None)
        fields.get("response", {}).pop("body", None)
        return ExchangeLine(self._numbers[exchange.id], fields, self._request_parts(body), response_body)

    def _request_parts(self, body: SplitBody) -> list[PieceList | str]:
        """Describe a body as text and piece ids. Neighbouring elements of a list share one `PieceList`."""
        parts: list[PieceList | str] = []
        current: PieceList | None = None
        for raw_gap, piece_hash in zip(body.gaps, body.hashes, strict=False):
            gap = raw_gap.decode()
            piece_id = self._piece_ids[piece_hash]
            if current and gap.strip() == "," and current.between in ("", gap):
                current.between = gap
                current.pieces.append(piece_id)
            else:
                current = PieceList([piece_id])
                parts += [gap, current]
        parts.append(body.gaps[-1].decode())
        return [part for part in parts if part != ""]


def _with_text_gaps(body: SplitBody) -> SplitBody:
    """Turn a body into a single piece if any gap is not UTF-8, because a tape can hold such bytes only in a piece."""
    try:
        b" ".join(body.gaps).decode()
    except UnicodeDecodeError:
        whole = body.join()
        return SplitBody((b"", b""), (whole,), (content_hash(whole),))
    return body
