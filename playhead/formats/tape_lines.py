"""The kinds of line that a tape has. `docs/formats.md` describes the format, and `tape.py` reads and writes it."""

import base64
import json
from typing import Any, Self

from msgspec import UNSET, Struct, UnsetType

from playhead.schemas import jsontext
from playhead.schemas.exchange import Event
from playhead.schemas.settings import Price, Rules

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
    """How to write `json`: a spacing, then `ascii` if other characters are escaped, then `newline` if one ends it."""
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
