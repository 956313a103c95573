"""The lines of a tape, and how bytes are spelled in them. docs/formats.md describes the format."""

import base64
import json
from typing import Any, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType

from playhead.schemas import jsontext
from playhead.schemas.config import Price, Rules
from playhead.schemas.exchange import Event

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
