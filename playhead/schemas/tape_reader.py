"""Reads a tape, whole or not at all. An error names the line and what to do."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.config import LARGEST_BODY_MB, Price, Rules
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, Exchange, run_id_problem
from playhead.schemas.files import read_lines
from playhead.schemas.patterns import pattern_problem
from playhead.schemas.recording import Recording, with_request_body
from playhead.schemas.tape_lines import (
    FORMAT,
    EventLine,
    ExchangeLine,
    HeaderLine,
    PieceLine,
    Pieces,
    PricesLine,
    RulesLine,
    parse_line,
)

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
