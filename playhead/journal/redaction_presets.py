"""The built-in redaction rules, and a fast test for whether they can match a body at all.

The patterns of rules run on RE2, which has no verbose mode, so the long ones are built from named parts.
"""

import functools
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from cachetools import LRUCache

from playhead.journal.environment import looks_random
from playhead.schemas.keys import SECRET_PATTERN
from playhead.schemas.patterns import compile_pattern
from playhead.schemas.settings import Preset


class Rule(NamedTuple):
    """One kind of text to redact."""

    name: str
    """What a match is, in words for the user."""
    pattern: str
    confirms: Callable[[bytes], bool] = bool
    """Checks a match for what the pattern cannot express. By default, any match that is not empty counts."""
    replaces_group: bool = False
    """Whether only the group that matched is secret. The rest of the pattern then only locates the secret."""
    matches_raw_json: bool = False
    """Whether the pattern, without its word boundaries, also finds each match in JSON that is not decoded."""


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


# Email addresses and card numbers.

_EMAIL = r"[A-Za-z0-9._%+-]+@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*\.[A-Za-z]{2,}"
_CARD_FORMS = _any_of(
    r"[2-6]\d{3}(?:[ -]?\d{4}){3}",  # 16 digits, as most networks have
    r"3[47]\d\d[ -]?\d{6}[ -]?\d{5}",  # American Express
    r"3[068]\d{12}",  # Diners Club
    r"[46]\d{18}",  # 19 digits
)
_CARD = rf"\b(?:{_CARD_FORMS})\b"


def _passes_luhn_check(number: bytes) -> bool:
    digits = [int(digit) for digit in re.findall(rb"\d", number)]
    total = 0
    for position, digit in enumerate(reversed(digits)):
        if position % 2 == 1:
            total += sum(divmod(2 * digit, 10))
        else:
            total += digit
    return total % 10 == 0


# Keys that are recognized by their form.

_PREFIXED_KEY = _any_of(
    r"[spr]k[-_](?:[a-z]{2,8}[-_])*[A-Za-z0-9_-]{20,}",  # OpenAI, Anthropic, OpenRouter, DeepSeek, Stripe
    r"AIza[A-Za-z0-9_-]{35}",  # Google
    r"ya29\.[A-Za-z0-9_.-]{20,}",  # Google's access tokens
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"(?:gh[pousr]|github_pat|gsk|hf|npm|whsec)_[A-Za-z0-9_]{30,}",  # GitHub, Groq, Hugging Face, npm, Stripe
    r"(?:xox[abeprs]|xapp|glpat|xai|tvly|pplx)-[A-Za-z0-9_-]{20,}",  # Slack, GitLab, xAI, Tavily, Perplexity
    r"pypi-AgE[A-Za-z0-9_-]{40,}",  # PyPI
    r"SG\.[A-Za-z0-9_-]{20,}\.[A-Za-z0-9_-]{20,}",  # SendGrid
    r"eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}",  # JSON Web Tokens
)
_WORD_START = r"(?:\b|\\[nrt]|\[[0-9;]*m)"  # also after an escaped line break, or a terminal's colour code
_PLAYHEAD_KEY = SECRET_PATTERN.pattern  # No ordinary text has this form, so it counts even inside a word.
_TELEGRAM_KEY = r"\d{8,12}:AA[A-Za-z0-9_-]{30,}"

_PEM_LABEL = r"[A-Z ]*PRIVATE KEY(?: BLOCK)?-----"
_PEM_UP_TO_END = rf"(?:-{{0,4}}[^-])*-{{5,6}}END {_PEM_LABEL}"
# A key that is cut off has no END line. Its lines of base64 may have escapes, line numbers and quotes between them.
_PEM_LINE_GAP = r"(?:\\+(?:[nrt]|u[0-9a-f]{4})|(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*|[^A-Za-z])*"
_PEM_LINES = rf"(?:{_PEM_LINE_GAP}(?:[A-Za-z0-9+=]|\\*/){{16,}})+"
_PEM_KEY = rf"-----BEGIN {_PEM_LABEL}(?:{_PEM_UP_TO_END}|{_PEM_LINES})"

_KEY_BY_FORM = _any_of(f"{_WORD_START}({_PREFIXED_KEY})", f"({_PLAYHEAD_KEY})", f"({_TELEGRAM_KEY})", f"({_PEM_KEY})")

_PREFIXES_OF_ORDINARY_NAMES = (b"sk", b"pk", b"rk", b"hf", b"npm", b"xai")
_DATABASE_NAME = re.compile(
    rb"""
    [spr]k (?=_)
    (?: _++ [a-z]*+                # snake_case
      | [A-Z] [a-z]{2,}+           # CamelCase
      | \d{1,4}+ (?! [a-z\d] )     # a year or another short number
    )++
    """,
    re.VERBOSE,
)


def has_key_form(value: bytes) -> bool:
    """Whether a value starts with a key of a known provider."""
    pattern = compile_pattern(_any_of(_PREFIXED_KEY, _PLAYHEAD_KEY, _TELEGRAM_KEY))
    return pattern.match(value) is not None and _is_key_not_name(value)


def _is_key_not_name(match: bytes) -> bool:
    """Whether a match that starts like a key really is a key. For example, `pk_customer_orders_2024_by_region` is a
    database index.
    """
    if match.startswith(b"-----BEGIN"):
        return bool(re.search(rb"[A-Za-z0-9+/]{16}", match))
    if not match.startswith(_PREFIXES_OF_ORDINARY_NAMES):
        return True
    is_stripe_key = match[3:].startswith((b"live_", b"test_"))
    if _DATABASE_NAME.fullmatch(match) and not is_stripe_key:
        return False
    has_long_word = bool(re.search(rb"[A-Za-z0-9]{12}", match))
    return has_long_word and bool(re.search(rb"[A-Z0-9]", match))


# Keys and passwords that are recognized by the name before them. These allow for JSON's escaped quotes and slashes.

_QUOTE = r"""\\*["']"""
_SLASH = r"\\*/"
_ASSIGNMENT = rf"(?:{_QUOTE})? *[:=] *"
_RANDOM_VALUE = rf"(?:{_QUOTE})?(?:base64:)?((?:[\w.~+=%-]|{_SLASH}){{12,}})"
_FIELD_NAME = (
    r"(?i:(?:access|refresh|id|auth|session|bot|client|api|bearer)[_-]?token"
    r"|\b(?:token|jwt|secret|password|passwd)"
    r"|(?:api|account|secret[_-]?(?:access)?)[_-]?key"
    r"|client[_-]?secret)"
)
_KEY_VARIABLE = r"(?:KEY|KEY_BASE|TOKEN|SECRET|PASS|PASSWORD|PASSWD|PASSPHRASE)"
_PASSWORD_VARIABLE = r"(?:API_?KEY|ACCESS_KEY|SECRET_KEY|PRIVATE_KEY|SECRET|_TOKEN|_PASS|PASSWORD|PASSWD)"
# This consumes a harmless name with an empty group, so that the patterns after it cannot match the name's ending.
_SKIP_HARMLESS_VARIABLE = (
    r"(?:PAGE|NEXT|CONTINUATION|CACHE|PUBLIC|IDEMPOTENCY|S3|OBJECT|PRIMARY|SORT)_(?:KEY|TOKEN)" + "()"
)

_KEY_BY_NAME = _any_of(
    _SKIP_HARMLESS_VARIABLE,
    rf"(?:{_FIELD_NAME}|{_KEY_VARIABLE}){_ASSIGNMENT}{_RANDOM_VALUE}",
    rf"(?:[Bb]earer|[Aa]uthorization{_ASSIGNMENT}(?:{_QUOTE})?Basic) ((?:[\w.~+=-]|{_SLASH}){{16,}})",
    # Slack's webhooks
    rf"{_SLASH}(?:services|workflows|triggers){_SLASH}T[A-Z0-9]+(?:{_SLASH}[A-Z0-9]+)+{_SLASH}([A-Za-z0-9]{{20,}})",
    # The webhooks of Discord, Zapier, Teams and IFTTT
    rf"{_SLASH}(?:(?:webhooks|catch){_SLASH}\d+|IncomingWebhook|with{_SLASH}key){_SLASH}([\w-]{{20,}})",
)

_PASSWORD_VALUE = rf"""([^\s"'\\$<{{(\[](?:[^\s"'\\]|{_SLASH}){{7,}})"""  # not a reference such as $X or <password>
_PASSWORD = _any_of(
    _SKIP_HARMLESS_VARIABLE,
    rf"{_PASSWORD_VARIABLE}(?:=|{_ASSIGNMENT}{_QUOTE}){_PASSWORD_VALUE}",  # as in a .env file
    rf""":{_SLASH}{_SLASH}[\w.%-]*:([^\s"'\\/@$<{{\[]{{8,}})@""",  # in a URL
)

_UNSIGNED_JWT = re.compile(r"eyJ[\w-]+\.eyJ[\w-]+\.")
_CALL_OR_LOOKUP = re.compile(rb"[\w.]+[(\[](?:.*[()\],;])?")


def _is_key_not_code(match: bytes) -> bool:
    """Whether what follows a name such as `api_key =` is a key, and not code such as `settings.api_key`."""
    text = match.decode("latin-1")
    if _UNSIGNED_JWT.fullmatch(text) or text.startswith(("self.", "settings.", "config.")):
        return False
    if looks_random(text):
        return True
    has_mixed_case = text not in (text.lower(), text.upper())
    return has_mixed_case and bool(re.fullmatch(r"[A-Za-z0-9+/=]{32,}", text))


def _is_real_password(match: bytes) -> bool:
    """Whether a password is a real one, and not `postgres`, `your-key-here` or code that fetches a password."""
    if _CALL_OR_LOOKUP.fullmatch(match):
        return False
    if re.search(rb"\d", match) and re.search(rb"[A-Za-z]", match):
        return True
    return _is_key_not_code(match)


PRESETS: dict[Preset, tuple[Rule, ...]] = {
    "email": (Rule("an e-mail address", _EMAIL),),
    "card": (Rule("a card number", _CARD, _passes_luhn_check),),
    "keys": (
        Rule("a key", _KEY_BY_FORM, _is_key_not_name, replaces_group=True, matches_raw_json=True),
        Rule("a key", _KEY_BY_NAME, _is_key_not_code, replaces_group=True, matches_raw_json=True),
        Rule("a password", _PASSWORD, _is_real_password, replaces_group=True, matches_raw_json=True),
    ),
}


# The prefilter.

# The fields in which streams send a text a fragment at a time.
FRAGMENT_FIELDS = (
    *(b"content", b"text", b"delta", b"arguments", b"partial_json", b"thinking", b"reasoning", b"reasoning_content"),
    *(b"refusal", b"token", b"transcript", b"summary", b"stringValue", b"response", b"input"),
)
_FRAGMENT = re.compile(rb'"(%b)"\s*:\s*"((?:[^"\\]++|\\.)++)"' % b"|".join(FRAGMENT_FIELDS))
# These match both "index" and "contentBlockIndex".
_INDEX = re.compile(rb'ndex"\s*:\s*(\d+)')
_NONZERO_INDEX = re.compile(rb'ndex"\s*:\s*[1-9]')

# A letter, digit, "-" or "_" written as a JSON escape. No pattern could find a key with such an escape in the raw
# bytes.
_ESCAPED_KEY_CHARACTER = r"\\u00(?:3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|2[dD]|5[fF])"

_MIN_MATCH_BYTES = 12
_BLOCK_BYTES = 8192
_OVERLAP_BYTES = 512  # This is more than any pattern needs in order to match.
_SAMPLE_BYTES = 48
_MAX_CACHED_BLOCKS = 1024
_MAX_CACHED_BYTES_PER_TEXT = _BLOCK_BYTES * _MAX_CACHED_BLOCKS // 4


class Prefilter:
    """A fast check, without parsing, for whether a body may have anything to redact. Most bodies do not. This runs on
    every call.

    It makes one pass of RE2 over the raw bytes, and skips the blocks at the start that an earlier body had too, because
    an agent resends its history. It may give false positives, but never false negatives.
    """

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        # Word boundaries are dropped because, in raw JSON, a key at the start of a line follows the "n" of "\n".
        patterns = [rule.pattern.replace(r"\b", "") for rule in rules]
        self._rules = [(rule, compile_pattern(pattern)) for rule, pattern in zip(rules, patterns, strict=True)]
        self._any_pattern = compile_pattern(_any_of(*patterns, _ESCAPED_KEY_CHARACTER))
        self._escaped_character = compile_pattern(_ESCAPED_KEY_CHARACTER)
        self._clean_blocks: LRUCache[bytes, bytes] = LRUCache(_MAX_CACHED_BLOCKS)
        self._mutex = threading.Lock()

    def may_match(self, text: bytes) -> bool:
        if len(text) < _MIN_MATCH_BYTES:
            return False
        rest = text[self._clean_prefix_length(text) :]
        if self._search(rest):
            return True
        self._cache_clean_blocks(rest)
        return False

    def may_match_stream(self, stream: bytes) -> bool:
        """Search a stream's raw bytes, and also each of its texts with the fragments joined."""
        texts: defaultdict[tuple[bytes, ...], list[bytes]] = defaultdict(list)
        if _NONZERO_INDEX.search(stream):  # The fragments of two tool calls or two choices may alternate.
            for line in stream.splitlines():
                indexes = _INDEX.findall(line)
                for field, fragment in _FRAGMENT.findall(line):
                    texts[field, *indexes].append(fragment)
        else:
            for field, fragment in _FRAGMENT.findall(stream):
                texts[(field,)].append(fragment)
        joined_texts = [b"".join(fragments) for fragments in texts.values()]
        return self._search(b"\n".join([stream, *joined_texts]))

    def _search(self, text: bytes) -> bool:
        first = self._any_pattern.search(text)
        if not first:
            return False
        if self._escaped_character.search(text):
            return True
        for rule, pattern in self._rules:
            for match in pattern.finditer(text, first.start()):
                unescaped = match[match.lastindex or 0].replace(b"\\", b"")
                if rule.confirms(unescaped):
                    return True
        return False

    def _clean_prefix_length(self, text: bytes) -> int:
        position = 0
        with self._mutex:
            while position + _BLOCK_BYTES + _OVERLAP_BYTES <= len(text):
                block = self._clean_blocks.get(_block_key(text, position))
                if not block or not text.startswith(block, position):
                    break
                position += _BLOCK_BYTES
        return position

    def _cache_clean_blocks(self, text: bytes) -> None:
        """Keep each block with the start of the next, so that a match which crosses the boundary is not skipped."""
        last_start = min(len(text) - _BLOCK_BYTES - _OVERLAP_BYTES, _MAX_CACHED_BYTES_PER_TEXT)
        with self._mutex:
            for start in range(0, last_start + 1, _BLOCK_BYTES):
                self._clean_blocks[_block_key(text, start)] = text[start : start + _BLOCK_BYTES + _OVERLAP_BYTES]


@functools.lru_cache(8)
def get_prefilter(rules: tuple[Rule, ...]) -> Prefilter | None:
    """Return the shared prefilter for these rules, or None if one of them works only on decoded text."""
    if all(rule.matches_raw_json for rule in rules):
        return Prefilter(rules)
    return None


def _block_key(text: bytes, start: int) -> bytes:
    """Return a block's cache key, made of the first bytes of this block and of the next. That is cheaper than hashing
    the whole block.
    """
    next_start = start + _BLOCK_BYTES
    return text[start : start + _SAMPLE_BYTES] + text[next_start : next_start + _SAMPLE_BYTES]
