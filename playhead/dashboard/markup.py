"""Turns recorded text into HTML. No other module builds markup from such text, and this module escapes all of it.

Recorded text is untrusted. Its Markdown may have no HTML and no images, and may link only to http and https URLs.
"""

import html
import json
import re
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from playhead.analysis.transcript import TranscriptLine
from playhead.schemas import jsontext

_PROSE_KINDS = ("system", "user", "assistant", "thinking")
_MAX_MARKDOWN_LENGTH = 20_000
# These Markdown rules drop or change characters, and someone debugging a prompt often needs to see exactly those
# characters.
_LOSSY_RULES = ("reference", "entity", "escape", "code", "lheading", "image")
_MARKDOWN = (
    MarkdownIt("commonmark", {"html": False, "breaks": True, "maxNesting": 12})
    .enable(["table", "strikethrough"])
    .disable(_LOSSY_RULES)
)

# A string (which may be cut off), an empty object or array, a punctuation mark, or any other value.
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{\[]\s*[}\]]|[{}\[\],:]|[^\s"{}\[\],:]+', re.DOTALL)
_JSON_START = re.compile(r'\s*(?:\[\s*)*[{\[]\s*"')
_OPENING_BRACKETS = ("{", "[")
_CLOSING_BRACKETS = ("}", "]")
_MAX_INLINE_LENGTH = 90
_MAX_INDENT_LEVEL = 12


def render_line(line: TranscriptLine, is_plain: bool = False) -> Markup:
    """Render a line of a transcript as JSON or Markdown if it is either, and otherwise as plain text."""
    rich = None if is_plain else _render_rich(line)
    # A text with many tiny items would be many times larger as HTML, so it stays plain.
    if rich is None or len(rich) > 3 * len(line.text) + 2000:
        return Markup(f'<div class="plain">{_escape(line.text)}</div>')
    return Markup(rich)


def render_value(value: object) -> Markup:
    """Render any value as JSON."""
    return render_line(TranscriptLine("other", jsontext.dumps(value).decode()))


def _render_rich(line: TranscriptLine) -> str | None:
    if _is_json(line.text, is_cut_off=bool(line.clipped)):
        return _render_json(line.text)
    if line.kind in _PROSE_KINDS and len(line.text) <= _MAX_MARKDOWN_LENGTH:
        return _render_markdown(line.text)
    return None


def _escape(text: str) -> str:
    return html.escape(text, quote=False)


def _render_markdown(text: str) -> str:
    tokens = _MARKDOWN.parse(text)
    _sanitize(tokens)
    return f'<div class="prose">{_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})}</div>'


def _sanitize(tokens: Sequence[Token]) -> None:
    """Remove inline styles, headings that would mix with the page's own, and links that do not lead to the web."""
    href = ""
    for token in tokens:
        if alignment := token.attrs.pop("style", None):  # of a table's cell
            token.attrs["class"] = str(alignment).removeprefix("text-align:")

        match token.type:
            case "heading_open":
                token.tag = "p"
                token.attrs = {"class": "heading"}
            case "heading_close":
                token.tag = "p"
            case "fence":
                token.info = ""  # the language would become a class
            case "link_open":
                href = str(token.attrs.get("href", ""))
                _sanitize_link(token, href)
            case "link_close" if not _is_web_url(href):
                token.tag = "u"
        _sanitize(token.children or ())


def _sanitize_link(token: Token, href: str) -> None:
    if _is_web_url(href):
        token.attrs = {"href": href, "title": href, "rel": "noopener noreferrer nofollow", "target": "_blank"}
    else:
        token.tag = "u"
        token.attrs = {"title": href}


def _is_web_url(url: str) -> bool:
    try:
        return urlsplit(url).scheme in ("http", "https")
    except ValueError:
        return False


def _is_json(text: str, is_cut_off: bool) -> bool:
    """Return whether a text is a JSON object or array. If the text was cut off, only its start is checked."""
    if not text.lstrip().startswith(_OPENING_BRACKETS):
        return False
    if is_cut_off:
        return _JSON_START.match(text) is not None
    return jsontext.loads_or_none(text.encode("utf-8", "replace")) is not None


def _render_json(text: str) -> str:
    """Indent JSON token by token, without parsing it, so that numbers and repeated keys stay as they were written."""
    return f'<div class="json">{"".join(_render_json_tokens(_JSON_TOKEN.findall(text)))}</div>'


def _render_json_tokens(tokens: list[str]) -> Iterator[str]:
    inline_starts = _find_inline_values(tokens)
    is_inline: list[bool] = []  # for each bracket that is open

    def line_break(level: int, if_inline: str = "") -> str:
        if is_inline and is_inline[-1]:
            return if_inline
        return "\n" + "  " * min(level, _MAX_INDENT_LEVEL)

    for index, token in enumerate(tokens):
        if token in _OPENING_BRACKETS:
            is_inline.append(index in inline_starts)
            yield token + line_break(len(is_inline))
        elif token in _CLOSING_BRACKETS:
            yield line_break(len(is_inline) - 1) + token
            if is_inline:
                is_inline.pop()
        elif token == ",":
            yield "," + line_break(len(is_inline), if_inline=" ")
        elif token == ":":
            yield ": "
        elif token.startswith('"'):
            is_key = tokens[index + 1 : index + 2] == [":"]
            tag = "b" if is_key else "i"
            yield f"<{tag}>{_render_json_string(token)}</{tag}>"
        else:
            yield _escape(token)


def _find_inline_values(tokens: list[str]) -> set[int]:
    """Return the indexes of the brackets that open a value which is short enough for one line."""
    inline_starts = set()
    open_brackets = []
    length = 0
    for index, token in enumerate(tokens):
        length += len(token) + 1
        if token in _OPENING_BRACKETS:
            open_brackets.append((index, length))
        elif token in _CLOSING_BRACKETS and open_brackets:
            start, length_at_start = open_brackets.pop()
            if length - length_at_start <= _MAX_INLINE_LENGTH:
                inline_starts.add(start)
    return inline_starts


def _render_json_string(token: str) -> str:
    """Show a JSON string with its \\u escapes decoded, and with a real line break after each \\n."""
    try:
        text = json.loads(token, strict=False)
    except ValueError:
        return _escape(token)
    lines = [json.dumps(line, ensure_ascii=False)[1:-1] for line in text.split("\n")]
    return _escape('"' + "\\n\n".join(lines) + '"')
