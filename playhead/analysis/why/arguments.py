"""Reduces the arguments of calls to what can be compared between two runs.

Two runs that do the same thing still word their messages differently, get other ids from their tools, and list items in
another order. None of that is evidence, so it is masked here.
"""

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
_SENTENCE_WORDS = 7  # a name or a street address has fewer
_FREE_TEXT = "<text>"
_RANDOM = "<random>"

_TOKEN = re.compile(r"[A-Za-z0-9_]+(?:[-.][A-Za-z0-9_]+)*")
_RANDOM_TOKEN = re.compile(r"(?i)(?:[a-z]{1,12}[-_])?(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{20,})")
_FRESH_NAME = re.compile(
    r"_(?:idempotency(?:_key|_token)?|nonce|timestamp|(?:created|updated|sent|requested)_at"
    r"|(?:request|trace|correlation|span|call)_id|client_token)$"
)
_TEXT_NAME = re.compile(
    r"_(?:text|message|body|subject|title|note|comment|summary|description|explanation|reason|reasoning|rationale"
    r"|thought|memo|content|prompt|question|instruction)s?$"
)
_SENTENCE_END = re.compile(r"\S+ \S+ \S*[.!?]$|[。！？]")
_UNSPACED_SENTENCE = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{12}")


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


def make_comparable(
    observed: ObservedRun, own: RunTokens, other: RunTokens, effects: Mapping[str, Effect], masks_text: bool
) -> list[ComparableCall]:
    """Prepare a run's calls for a comparison with another run.

    An id that a tool handed to this run alone is replaced by a digest of the call that returned it. Two runs that each
    create a cart and then pay for it are therefore equal. A random id that the model made up is masked too.
    """
    masker = _Masker(masks_text)
    known = set(own.requested)
    calls = []
    for call, sent, returned in zip(observed.calls, own.sent, own.returned, strict=True):
        masker.fresh_ids |= {token: _RANDOM for token in sent - known - other.all if _RANDOM_TOKEN.fullmatch(token)}
        arguments = masker.read_arguments(call.arguments)
        calls.append(ComparableCall(call, arguments))
        known |= sent
        # What a lookup shows to both runs is a choice. What a change returns is new, even if its number is common.
        shared = other.all if effects[call.name] is Effect.READS else other.all_sent
        origin = short_hash(call.name, *(argument.key for _, argument in sorted(arguments.items())))
        masker.fresh_ids |= {token: f"<{origin}>" for token in returned - known - shared if _may_be_id(token)}
        known |= returned
    return calls


class _Masker:
    """Splits arguments into their paths, and masks what is no evidence."""

    def __init__(self, masks_text: bool) -> None:
        self.fresh_ids: dict[str, str] = {}
        self._masks_text = masks_text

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
                if not _FRESH_NAME.search(normalize_name(name)):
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

    def _mask(self, path: str, value: Any) -> str:
        text = value.strip() if isinstance(value, str) else jsontext.canonical(value)
        if self._masks_text and isinstance(value, str) and _is_free_text(path, text):
            return _FREE_TEXT
        return _TOKEN.sub(self._mask_token, text)

    def _mask_token(self, match: re.Match[str]) -> str:
        return self.fresh_ids.get(match[0], match[0])


def _is_free_text(path: str, text: str) -> bool:
    word_count = len(text.split(maxsplit=_SENTENCE_WORDS))
    if word_count >= _SENTENCE_WORDS or _SENTENCE_END.search(text[-100:]) or _UNSPACED_SENTENCE.search(text):
        return True
    return word_count > 1 and bool(_TEXT_NAME.search(normalize_name(path)))


def _may_be_id(token: str) -> bool:
    return not token.isalpha()


def _find_tokens(text: str) -> set[str]:
    return set(_TOKEN.findall(text))


def _find_argument_tokens(arguments: Any) -> set[str]:
    return _find_tokens(jsontext.canonical(arguments).replace("\\n", " "))
