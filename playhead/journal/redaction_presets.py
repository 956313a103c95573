"""Tells, without parsing a body, that it has nothing to redact. That is so for most, and this runs on every call.

The ready-made patterns, in the syntax of RE2.
"""

import functools
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from cachetools import LRUCache

from playhead.journal.environment import looks_random
from playhead.schemas.patterns import compile_pattern as compiled
from playhead.schemas.settings import Preset

_KEY_FORMS = (
    r"[spr]k[-_](?:[a-z]{2,8}[-_])*[A-Za-z0-9_-]{20,}",  # OpenAI, Anthropic, OpenRouter, DeepSeek, Stripe
    r"AIza[A-Za-z0-9_-]{35}",  # Google
    r"ya29\.[A-Za-z0-9_.-]{20,}",  # Google's access tokens
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"(?:gh[pousr]|github_pat|gsk|hf|npm|whsec)_[A-Za-z0-9_]{30,}",  # GitHub, Groq, Hugging Face, npm, Stripe
    r"(?:xox[abeprs]|xapp|glpat|xai|tvly|pplx)-[A-Za-z0-9_-]{20,}",  # Slack, GitLab, xAI, Tavily, Perplexity
    r"pypi-AgE[A-Za-z0-9_-]{40,}",
    r"SG\.[A-Za-z0-9_-]{20,}\.[A-Za-z0-9_-]{20,}",  # SendGrid
    r"eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}",  # JSON Web Tokens
)
_WORD_START = r"(?:\b|\\[nrt]|\[[0-9;]*m)"  # also after an escaped line break, or a terminal's colour code
_TELEGRAM_KEY = r"\d{8,12}:AA[A-Za-z0-9_-]{30,}"
_PEM_LABEL = r"[A-Z ]*PRIVATE KEY(?: BLOCK)?-----"
_PEM_GAP = r"(?:\\+(?:[nrt]|u[0-9a-f]{4})|(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*|[^A-Za-z])*"
_PEM_KEY = (  # up to its end; or if it is cut off, its lines of base64, whatever numbers and quotes stand between them
    rf"-----BEGIN {_PEM_LABEL}"
    rf"(?:(?:-{{0,4}}[^-])*-{{5,6}}END {_PEM_LABEL}|(?:{_PEM_GAP}(?:[A-Za-z0-9+=]|\\*/){{16,}})+)"
)
# The patterns below also allow the backslashes with which JSON escapes a quote or a slash.
_QUOTE = r"""\\*["']"""
_SLASH = r"\\*/"
_IS = rf"(?:{_QUOTE})? *[:=] *"
_RANDOM_VALUE = rf"(?:{_QUOTE})?(?:base64:)?((?:[\w.~+=%-]|{_SLASH}){{12,}})"
_FIELD_NAMES = (
    r"(?i:(?:access|refresh|id|auth|session|bot|client|api|bearer)[_-]?token|\b(?:token|jwt|secret|password|passwd)"
    r"|(?:api|account|secret[_-]?(?:access)?)[_-]?key|client[_-]?secret)"
)
_HARMLESS_VARIABLES = r"(?:PAGE|NEXT|CONTINUATION|CACHE|PUBLIC|IDEMPOTENCY|S3|OBJECT|PRIMARY|SORT)_(?:KEY|TOKEN)"
_VARIABLE_NAMES = r"(?:KEY|KEY_BASE|TOKEN|SECRET|PASS|PASSWORD|PASSWD|PASSPHRASE)"
_PASSWORD_NAMES = r"(?:API_?KEY|ACCESS_KEY|SECRET_KEY|PRIVATE_KEY|SECRET|_TOKEN|_PASS|PASSWORD|PASSWD)"
_NAMED_KEYS = (
    rf"{_HARMLESS_VARIABLES}()",  # it uses up the name, so that the next pattern does not match its ending
    rf"(?:{_FIELD_NAMES}|{_VARIABLE_NAMES}){_IS}{_RANDOM_VALUE}",
    rf"(?:[Bb]earer|[Aa]uthorization{_IS}(?:{_QUOTE})?Basic) ((?:[\w.~+=-]|{_SLASH}){{16,}})",
    rf"{_SLASH}(?:services|workflows|triggers){_SLASH}T[A-Z0-9]+(?:{_SLASH}[A-Z0-9]+)+{_SLASH}([A-Za-z0-9]{{20,}})",
    # After Slack's webhooks, those of Discord, Zapier, Teams and IFTTT.
    rf"{_SLASH}(?:(?:webhooks|catch){_SLASH}\d+|IncomingWebhook|with{_SLASH}key){_SLASH}([\w-]{{20,}})",
)
_PASSWORDS = (
    rf"{_HARMLESS_VARIABLES}()",
    rf"""{_PASSWORD_NAMES}(?:=|{_IS}{_QUOTE})([^\s"'\\$<{{(\[](?:[^\s"'\\]|{_SLASH}){{7,}})""",  # as in a .env file
    rf""":{_SLASH}{_SLASH}[\w.%-]*:([^\s"'\\/@$<{{\[]{{8,}})@""",  # the password in a URL
)
_DATABASE_NAME = re.compile(rb"[spr]k(?=_)(?:_++[a-z]*+|[A-Z][a-z]{2,}+|\d{1,4}+(?![a-z\d]))++")
_UNSIGNED_JWT = re.compile(r"eyJ[\w-]+\.eyJ[\w-]+\.")
_CARD = r"\b(?:[2-6]\d{3}(?:[ -]?\d{4}){3}|3[47]\d\d[ -]?\d{6}[ -]?\d{5}|3[068]\d{12}|[46]\d{18})\b"


class Rule(NamedTuple):
    name: str
    pattern: str
    holds: Callable[[bytes], bool] = bool  # for what a pattern cannot check
    replaces_a_group: bool = False  # only the group that matched is secret, and the rest says where it stands
    shows_in_json: bool = False  # the pattern, less its word boundaries, also finds the match in undecoded JSON


def _has_a_check_digit(number: bytes) -> bool:
    digits = [byte - ord("0") for byte in reversed(number) if chr(byte).isdigit()]
    return sum(sum(divmod(digit * (1 + place % 2), 10)) for place, digit in enumerate(digits)) % 10 == 0


def _is_no_name(key: bytes) -> bool:
    """Whether what starts like a key is one. `pk_customer_orders_2024_by_region` is an index."""
    if key.startswith(b"-----BEGIN"):
        return re.search(rb"[A-Za-z0-9+/]{16}", key) is not None
    if not key.startswith((b"sk", b"pk", b"rk", b"hf", b"npm", b"xai")):
        return True
    if _DATABASE_NAME.fullmatch(key) and not key.startswith((b"live_", b"test_"), 3):
        return False
    has_a_long_word = re.search(rb"[A-Za-z0-9]{12}", key) is not None
    return has_a_long_word and re.search(rb"[A-Z0-9]", key) is not None


def has_the_form_of_a_key(value: bytes) -> bool:
    return compiled("|".join([*_KEY_FORMS, _TELEGRAM_KEY])).match(value) is not None and _is_no_name(value)


def _is_no_code(value: bytes) -> bool:
    """Whether what follows a name such as `api_key =` is a key, and not `settings.api_key` or the like."""
    text = value.decode("latin-1")
    if _UNSIGNED_JWT.fullmatch(text) or text.startswith(("self.", "settings.", "config.")):
        return False
    is_base64 = len(text) >= 32 and re.fullmatch(r"[A-Za-z0-9+/=]+", text) and text not in (text.lower(), text.upper())
    return looks_random(text) or bool(is_base64)


def _is_no_example(password: bytes) -> bool:
    """Whether a password is a real one, and not `postgres` or `your-key-here`, or code that fetches one."""
    if re.fullmatch(rb"[\w.]+[(\[](?:.*[()\],;])?", password):
        return False
    has_both = re.search(rb"\d", password) and re.search(rb"[A-Za-z]", password)
    return bool(has_both) or _is_no_code(password)


PRESETS: dict[Preset, tuple[Rule, ...]] = {
    "email": (Rule("an e-mail address", r"[A-Za-z0-9._%+-]+@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*\.[A-Za-z]{2,}"),),
    "card": (Rule("a card number", _CARD, _has_a_check_digit),),
    "keys": (
        Rule(
            "a key",
            rf"{_WORD_START}({'|'.join(_KEY_FORMS)})|({_TELEGRAM_KEY})|({_PEM_KEY})",
            _is_no_name,
            replaces_a_group=True,
            shows_in_json=True,
        ),
        Rule("a key", "|".join(_NAMED_KEYS), _is_no_code, replaces_a_group=True, shows_in_json=True),
        Rule("a password", "|".join(_PASSWORDS), _is_no_example, replaces_a_group=True, shows_in_json=True),
    ),
}


_SHORTEST_MATCH = 12
_ESCAPED_LETTER = r"\\u00(?:3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|2[dD]|5[fF])"  # no pattern could find a key with one
_BLOCK, _OVERLAP, _SAMPLE = 8192, 512, 48  # the overlap is longer than any pattern needs to match
_REMEMBERED_BLOCKS = 1024
_DELTA = re.compile(
    rb'"(content|text|delta|arguments|partial_json|thinking|reasoning(?:_content)?|refusal|token|transcript|summary'
    rb'|stringValue)"'
    rb'\s*:\s*"((?:[^"\\]++|\\.)++)"'
)
_INDEX = re.compile(rb'index"\s*:\s*(\d+)')
_LATER_INDEX = re.compile(rb'index"\s*:\s*[1-9]')


class Prefilter:
    """It may say yes to a text that has no match, and never says no to one that has."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self._rules = [(rule, compiled(_without_boundaries(rule))) for rule in rules]
        self._any = compiled("|".join([*map(_without_boundaries, rules), _ESCAPED_LETTER]))
        self._escaped_letter = compiled(_ESCAPED_LETTER)
        self._clean_blocks: LRUCache[bytes, bytes] = LRUCache(_REMEMBERED_BLOCKS)
        self._mutex = threading.Lock()

    def may_match(self, text: bytes) -> bool:
        if len(text) < _SHORTEST_MATCH:
            return False
        rest = text[self._clean_start(text) :]
        if self._search(rest):
            return True
        self._remember(rest)
        return False

    def may_match_in_stream(self, stream: bytes) -> bool:
        """A stream's text comes in fragments, and those of two tool calls or two choices may alternate."""
        texts: defaultdict[tuple[bytes, ...], list[bytes]] = defaultdict(list)
        has_several_texts = _LATER_INDEX.search(stream) is not None
        for part in stream.splitlines() if has_several_texts else [stream]:
            indexes = _INDEX.findall(part) if has_several_texts else []
            for field, fragment in _DELTA.findall(part):
                texts[field, *indexes].append(fragment)
        return self._search(b"\n".join([stream, *map(b"".join, texts.values())]))

    def _search(self, text: bytes) -> bool:
        if not (first := self._any.search(text)):
            return False
        if self._escaped_letter.search(text):
            return True
        for rule, pattern in self._rules:
            for match in pattern.finditer(text, first.start()):
                if rule.holds(match[match.lastindex or 0].replace(b"\\", b"")):
                    return True
        return False

    def _clean_start(self, text: bytes) -> int:
        """How much of the text's start is known to be clean. An agent sends its history again with every call."""
        at = 0
        with self._mutex:
            while at + _BLOCK + _OVERLAP <= len(text):
                block = self._clean_blocks.get(_sample(text, at))
                if not block or not text.startswith(block, at):
                    break
                at += _BLOCK
        return at

    def _remember(self, text: bytes) -> None:
        end = min(len(text) - _BLOCK - _OVERLAP, _BLOCK * _REMEMBERED_BLOCKS // 4)
        with self._mutex:
            for at in range(0, end + 1, _BLOCK):
                self._clean_blocks[_sample(text, at)] = text[at : at + _BLOCK + _OVERLAP]


@functools.lru_cache(8)
def prefilter_for(rules: tuple[Rule, ...]) -> Prefilter | None:
    """None if one of the rules can be tried only on decoded text."""
    return Prefilter(rules) if all(rule.shows_in_json for rule in rules) else None


def _without_boundaries(rule: Rule) -> str:
    """In JSON, a key at the start of a line follows the `n` of an escape."""
    return rule.pattern.replace(r"\b", "")


def _sample(text: bytes, at: int) -> bytes:
    return text[at : at + _SAMPLE] + text[at + _BLOCK : at + _BLOCK + _SAMPLE]
