"""Recorded text as HTML. It is the one place that makes markup from such text, and all of the text is escaped."""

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

_PROSE = ("system", "user", "assistant", "thinking")
_LONGEST_MARKDOWN, _LONGEST_INLINE, _DEEPEST = 20_000, 90, 12
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{\[]\s*[}\]]|[{}\[\],:]|[^\s"{}\[\],:]+', re.DOTALL)
_JSON_START = re.compile(r'\s*(?:\[\s*)*[{\[]\s*"')
# What these rules would drop or change is often just what someone who debugs a prompt is looking for.
_LOSSY = ("reference", "entity", "escape", "code", "lheading", "image")


def _parser() -> MarkdownIt:
    options = {"html": False, "breaks": True, "maxNesting": 12}
    return MarkdownIt("commonmark", options).enable(["table", "strikethrough"]).disable(_LOSSY)


_MARKDOWN = _parser()


def shown(line: TranscriptLine, is_plain: bool = False) -> Markup:
    rich = None if is_plain else _json(line.text, bool(line.clipped)) or (line.kind in _PROSE and _markdown(line.text))
    # A text made of tiny items would grow many times over.
    if not rich or len(rich) > 3 * len(line.text) + 2000:
        return Markup(f'<div class="plain">{_escaped(line.text)}</div>')
    return Markup(rich)


def value(data: object) -> Markup:
    return shown(TranscriptLine("other", jsontext.dumps(data).decode()))


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)


def _markdown(text: str) -> str | None:
    if len(text) > _LONGEST_MARKDOWN:
        return None
    tokens = _MARKDOWN.parse(text)
    _tame(tokens)
    return f'<div class="prose">{_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})}</div>'


def _tame(tokens: Sequence[Token]) -> None:
    """No inline style, no heading among the page's own, and no link but to the web."""
    address = ""
    for token in tokens:
        if align := token.attrs.pop("style", None):
            token.attrs["class"] = str(align).removeprefix("text-align:")
        if token.type.startswith("heading_"):
            token.tag, token.attrs = "p", {"class": "heading"} if token.nesting > 0 else {}
        elif token.type == "fence":
            token.info = ""
        elif token.type == "link_open":
            address = str(token.attrs.get("href", ""))
            token.attrs = {"href": address, "title": address, "rel": "noopener noreferrer nofollow", "target": "_blank"}
        if token.type.startswith("link_") and not _is_on_the_web(address):
            token.tag, token.attrs = "u", {"title": address} if token.nesting > 0 else {}
        _tame(token.children or ())


def _is_on_the_web(address: str) -> bool:
    try:
        return urlsplit(address).scheme in ("http", "https")
    except ValueError:
        return False


def _json(text: str, is_cut: bool) -> str | None:
    """It is laid out token by token, so that numbers and repeated keys stay as they were written."""
    if text.lstrip()[:1] not in ("{", "["):
        return None
    if not (_JSON_START.match(text) if is_cut else jsontext.loads_or_none(text.encode("utf-8", "replace")) is not None):
        return None
    return f'<div class="json">{"".join(_laid_out(_JSON_TOKEN.findall(text)))}</div>'


def _laid_out(tokens: list[str]) -> Iterator[str]:
    short, opened = _short_ones(tokens), list[bool]()

    def gap(inline: str, depth: int) -> str:
        return inline if opened and opened[-1] else "\n" + "  " * min(depth, _DEEPEST)

    for place, (token, following) in enumerate(zip(tokens, [*tokens[1:], ""], strict=True)):
        if token in ("{", "["):
            opened.append(place in short)
            yield token + gap("", len(opened))
        elif token in ("}", "]"):
            yield gap("", len(opened) - 1) + token
            del opened[-1:]
        elif token in (",", ":"):
            yield ": " if token == ":" else f",{gap(' ', len(opened))}"
        elif token.startswith('"'):
            yield f"<b>{_string(token)}</b>" if following == ":" else f"<i>{_string(token)}</i>"
        else:
            yield _escaped(token)


def _short_ones(tokens: list[str]) -> set[int]:
    """The places of the brackets that open a value which fits on a line."""
    short, opened, length = set(), [], 0
    for place, token in enumerate(tokens):
        length += len(token) + 1
        if token in ("{", "["):
            opened.append((place, length))
        elif token in ("}", "]") and opened and length - (start := opened.pop())[1] <= _LONGEST_INLINE:
            short.add(start[0])
    return short


def _string(token: str) -> str:
    """With its letters in place of their codes, and a line break after each \\n."""
    try:
        lines = json.loads(token, strict=False).split("\n")
    except ValueError:
        return _escaped(token)
    return _escaped('"' + "\\n\n".join(json.dumps(line, ensure_ascii=False)[1:-1] for line in lines) + '"')
