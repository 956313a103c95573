"""Tells a user's own words from the boilerplate that a coding agent adds to the user's messages.

Clients put their blocks before or after the user's text, on lines of their own. So only a known block at either end of
a text is boilerplate. The same tag inside a sentence or a code fence is the user's, and so is any other tag.
"""

import re
from typing import NamedTuple

from playhead.analysis.coding_agents import BOILERPLATE, BoilerplateBlock
from playhead.schemas.messages import Message, TextPart
from playhead.wire.neutral import Prompt

_MAX_BLOCKS = 100  # at each end of a text
_MAX_QUOTING_CHARS = 500_000  # a longer block ends at its first closing tag
_NOT_SPACE = re.compile(r"\S")
_OPENINGS = tuple(block.opening for block in BOILERPLATE)
_CLOSINGS = tuple(block.closing for block in BOILERPLATE)


class TextSection(NamedTuple):
    """A block of boilerplate, or the user's own words."""

    text: str
    block: BoilerplateBlock | None = None


def split_boilerplate(text: str) -> list[TextSection]:
    """Split a text into its blocks of boilerplate and the words between them. A text with none stays as it is."""
    leading, rest = _take_leading_blocks(text)
    rest, trailing = _take_trailing_blocks(rest)
    if not leading and not trailing:
        return [TextSection(text)]
    rest = rest.strip() if leading else rest.rstrip()
    own = [TextSection(rest)] if rest else []
    return [*leading, *own, *trailing]


def without_boilerplate(text: str) -> str:
    return "".join(section.text for section in split_boilerplate(text) if not section.block)


def own_words(message: Message) -> str:
    """Return what the user wrote in a message. It is empty for a message of any other role."""
    if message.role != "user":
        return ""
    return "".join(without_boilerplate(part.text) for part in message.parts if isinstance(part, TextPart))


def find_user_task(prompt: Prompt) -> str:
    """Return the first thing that the user wrote in a request, or "" if there is nothing."""
    return next(filter(str.strip, map(own_words, prompt.messages)), "")


def _take_leading_blocks(text: str) -> tuple[list[TextSection], str]:
    sections: list[TextSection] = []
    position = 0
    while len(sections) < _MAX_BLOCKS:
        start = _skip_space(text, position)
        block = next((block for block in BOILERPLATE if text.startswith(block.opening, start)), None)
        end = _find_end(text, block, start) if block else None
        if not block or end is None:
            break
        following = _skip_space(text, end)
        if block.stands_alone and following < len(text) and not text.startswith(_OPENINGS, following):
            break
        sections.append(TextSection(text[start:end], block))
        position = end
    return sections, text[position:]


def _skip_space(text: str, position: int) -> int:
    found = _NOT_SPACE.search(text, position)
    return found.start() if found else len(text)


def _find_end(text: str, block: BoilerplateBlock, start: int) -> int | None:
    """Return where a block ends. A block of several lines may quote its own closing tag in the middle of a line."""
    body = start + len(block.opening)
    closing = re.escape(block.closing)
    match = None
    if text.startswith("\n", body):
        match = re.compile(rf"(?m)^{closing}|{closing}$").search(text, body, body + _MAX_QUOTING_CHARS)
    match = match or re.compile(closing).search(text, body)
    return match.end() if match else None


def _take_trailing_blocks(text: str) -> tuple[str, list[TextSection]]:
    sections: list[TextSection] = []
    while len(sections) < _MAX_BLOCKS and (stripped := text.rstrip()).endswith(_CLOSINGS):
        block = next(block for block in BOILERPLATE if stripped.endswith(block.closing))
        start = stripped.rfind(f"\n{block.opening}")
        if start < 0 or block.stands_alone:
            break
        sections.insert(0, TextSection(stripped[start + 1 :], block))
        text = stripped[:start]
    return text, sections
