"""Chooses the argument that says most about a tool call, such as a shell's command or a search's query."""

import re

# Arguments are ranked by the last word of their name, so `file_path` and `targetFile` count too.
_SUBJECT_WORDS = ("command", "cmd", "query", "sql", "pattern", "url", "path", "file", "filename")
_COMMENTARY_WORDS = ("description", "explanation", "justification", "reason", "reasoning", "thought")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_LONG_PATH = re.compile(r"(?=.{30})[/~][^\s]*(?P<end>/[^\s/]+/[^\s/]+)")
_MAX_CHARS = 400
_MAX_ITEMS = 50


def find_telling_argument(arguments: object) -> str:
    """Return the text of a call's most telling argument, or "" if it has none.

    That is the argument which is named like the subject of a call. Failing that, it is the first text or number that
    is not the model's comment on its call.
    """
    if not isinstance(arguments, dict):
        return _as_text(arguments)
    texts = {name: text for name, value in arguments.items() if (text := _as_text(value))}
    if not texts:
        return ""
    return texts[min(texts, key=_rank)]


def _rank(name: str) -> int:
    """Rank an argument by its name. The lowest wins."""
    words = _WORD.findall(name[-_MAX_CHARS:]) or [""]
    word = words[-1].lower()
    if word in _SUBJECT_WORDS:
        return _SUBJECT_WORDS.index(word)
    if word in _COMMENTARY_WORDS:
        return len(_SUBJECT_WORDS) + 1
    return len(_SUBJECT_WORDS)


def _as_text(value: object) -> str:
    """Return a text, a number or a list of them as text. Anything else gives ""."""
    if isinstance(value, list):
        return " ".join(filter(None, map(_scalar_text, value[:_MAX_ITEMS])))
    text = _scalar_text(value)
    # The files of one project differ only at the end of their paths.
    if path := _LONG_PATH.fullmatch(text):
        return f"…{path['end']}"
    return text


def _scalar_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    return str(value)[:_MAX_CHARS].strip()
