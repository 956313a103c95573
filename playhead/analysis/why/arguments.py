"""Reduces the arguments of calls to what can be compared between two runs.

Two runs that do the same thing still word their messages differently, get other ids from their tools, and list items in
another order. None of that is evidence, so it is masked here.
"""

import enum
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from playhead.analysis.digests import short_hash
from playhead.analysis.linking.tool_traffic import normalize_name
from playhead.analysis.why.calls import MadeCall, ObservedRun
from playhead.analysis.why.effects import Effect
from playhead.schemas import jsontext

_MAX_DEPTH = 8
_SENTENCE_WORDS = 7  # a name has fewer
_CODE_LETTERS = 6  # as in a booking reference
_FREE_TEXT = "<text>"
_RANDOM = "<random>"

_TOKEN = re.compile(r"[A-Za-z0-9_]+(?:[-.][A-Za-z0-9_]+)*")
_NUMBER = re.compile(r"(?<![\w.,-])\d+(?:[.,]\d+)*(?![\w-])")
_UUID = r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
_LONG_HEX = r"(?i:[0-9a-f]{20,})"
_SHORT_HEX = r"(?=[0-9a-f]*[0-9][a-f])[0-9a-f]{8,}"  # a number or a code such as ab123456 has no letter after a digit
_RANDOM_TOKEN = re.compile(rf"(?:[A-Za-z]{{1,12}}[-_])?(?:{_UUID}|{_LONG_HEX}|{_SHORT_HEX})")
_FRESH_NAME = re.compile(
    r"_(?:idempotency(?:_key|_token)?|nonce|timestamp|(?:created|updated|sent|requested)_at|client_token)$"
)
# These mostly label the call itself. But a `request_id` may also say which request to approve.
_LABEL_NAME = re.compile(r"_(?:request|trace|correlation|span|call)_id$")
_TEXT_NAME = re.compile(
    r"_(?:text|message|body|subject|title|note|comment|summary|description|explanation|reason|reasoning|rationale"
    r"|thought|memo|content|prompt|question|instruction)s?$"
)
_SENTENCE_END = re.compile(r"\S+ \S+ \S*[.!?]$|[。！？]")
_UNSPACED_SENTENCE = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{12}")


class Strictness(enum.Enum):
    """How much of a free text counts in a comparison."""

    LENIENT = enum.auto()
    """None of it."""

    NUMBERS = enum.auto()
    """Only its numbers."""

    EXACT = enum.auto()
    """All of it. So does an id that looks random."""


class Argument(NamedTuple):
    """One argument of a call, or one field of an argument."""

    key: str  # equal for values that mean the same
    values: tuple[Any, ...]  # as they were sent; a field of a list's items has one for each item


class ComparableCall(NamedTuple):
    """A call with its arguments by path, such as `payments[].amount`. A null or empty argument is left out."""

    call: MadeCall
    arguments: dict[str, Argument]


class RunTokens:
    """The words and ids that occur in a run's request and in its calls."""

    def __init__(self, observed: ObservedRun) -> None:
        self.requested = _find_tokens(observed.run.title)
        self.sent = [_find_argument_tokens(call.arguments) for call in observed.calls]
        self.returned = [_find_tokens(call.result) for call in observed.calls]
        self.all_sent = self.requested.union(*self.sent)
        self.all = self.all_sent.union(*self.returned)
        self.returned_by_tool = defaultdict[str, set[str]](set)
        for call, returned in zip(observed.calls, self.returned, strict=True):
            self.returned_by_tool[call.name] |= returned
        self.references = self._find_references(observed)
        """The names of the arguments that look like a call's own label, but refer to something else."""

    def _find_references(self, observed: ObservedRun) -> set[str]:
        references = set()
        given = set(self.requested)
        for call, sent, returned in zip(observed.calls, self.sent, self.returned, strict=True):
            arguments = call.arguments if isinstance(call.arguments, dict) else {}
            for name, value in arguments.items():
                is_label = _LABEL_NAME.search(normalize_name(name))
                if is_label and (len(arguments) == 1 or str(value) in given):
                    references.add(name)
            given |= returned - sent  # a tool may echo the label
        return references


def make_comparable(
    observed: ObservedRun, own: RunTokens, other: RunTokens, effects: Mapping[str, Effect], strictness: Strictness
) -> list[ComparableCall]:
    """Prepare a run's calls for a comparison with another run.

    An id that a tool handed to this run alone is replaced by a digest of the call that returned it. Two runs that each
    create a cart and then pay for it are therefore equal. A random id that the model made up is masked too.
    """
    masker = _Masker(strictness, own.references | other.references)
    known = set(own.requested)
    calls = []
    for call, sent, returned in zip(observed.calls, own.sent, own.returned, strict=True):
        if strictness is not Strictness.EXACT:
            masker.fresh_ids |= dict.fromkeys(filter(_RANDOM_TOKEN.fullmatch, sent - known - other.all), _RANDOM)
        arguments = masker.read_arguments(call.arguments)
        calls.append(ComparableCall(call, arguments))
        known |= sent
        # What a tool shows to both runs is a choice. What a change returns is new, even if its number is common.
        new = returned - known - other.all_sent - other.returned_by_tool[call.name]
        if effects[call.name] is Effect.READS:
            new -= other.all
        origin = short_hash(call.name, *(argument.key for _, argument in sorted(arguments.items())))
        masker.fresh_ids |= {token: f"<id_{origin}>" for token in new if _may_be_id(token)}
        known |= returned
    return calls


class _Masker:
    """Splits arguments into their paths, and masks what is no evidence."""

    def __init__(self, strictness: Strictness, references: set[str]) -> None:
        self.fresh_ids: dict[str, str] = {}
        self._strictness = strictness
        self._references = references

    def read_arguments(self, arguments: Any) -> dict[str, Argument]:
        if not isinstance(arguments, dict):
            arguments = {"input": arguments}
        fields = defaultdict[str, list[tuple[str, Any]]](list)
        for path, key, value in self._walk("", arguments, depth=0):
            fields[path].append((key, value))
        return {
            path: Argument(short_hash(*sorted(key for key, _ in found)), tuple(value for _, value in found))
            for path, found in fields.items()
        }

    def _walk(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, str, Any]]:
        """Yield the path, the masked text and the value of each field."""
        if value is None or value == "":
            return
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            for name, field in value.items():
                if not self._is_always_fresh(name):
                    yield from self._walk(f"{path}.{name}" if path else name, field, depth + 1)
        elif isinstance(value, list) and depth < _MAX_DEPTH:
            items = [list(self._walk(f"{path}[]", item, depth + 1)) for item in value]
            for fields in items:
                yield from fields
            # Equal fields may still be combined differently, so each item also counts as a whole.
            for item, fields in zip(value, items, strict=True):
                if len(fields) > 1:
                    yield f"{path}[]", short_hash(*sorted(f"{name}={key}" for name, key, _ in fields)), item
        else:
            yield path, self._mask(path, value), value

    def _is_always_fresh(self, name: str) -> bool:
        normalized = normalize_name(name)
        if _LABEL_NAME.search(normalized):
            return name not in self._references
        return bool(_FRESH_NAME.search(normalized))

    def _mask(self, path: str, value: Any) -> str:
        text = value.strip() if isinstance(value, str) else jsontext.canonical(value)
        is_free_text = isinstance(value, str) and _is_free_text(path, text)
        if is_free_text and self._strictness is Strictness.LENIENT:
            return _FREE_TEXT
        masked = _TOKEN.sub(self._mask_token, text)
        if is_free_text and self._strictness is Strictness.NUMBERS:
            return " ".join([_FREE_TEXT, *sorted(find_numbers(masked))])
        return masked

    def _mask_token(self, match: re.Match[str]) -> str:
        return self.fresh_ids.get(match[0], match[0])


def find_numbers(text: str) -> set[str]:
    """Return the numbers that stand on their own in a text."""
    return set(_NUMBER.findall(text))


def _is_free_text(path: str, text: str) -> bool:
    word_count = len(text.split(maxsplit=_SENTENCE_WORDS))
    if word_count >= _SENTENCE_WORDS or _SENTENCE_END.search(text[-100:]) or _UNSPACED_SENTENCE.search(text):
        return True
    return word_count > 1 and bool(_TEXT_NAME.search(normalize_name(path)))


def _may_be_id(token: str) -> bool:
    return not token.isalpha() or (token.isupper() and len(token) >= _CODE_LETTERS)


def _find_tokens(text: str) -> set[str]:
    return set(_TOKEN.findall(text))


def _find_argument_tokens(arguments: Any) -> set[str]:
    return _find_tokens(jsontext.canonical(arguments).replace("\\n", " "))
