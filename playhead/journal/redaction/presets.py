"""The ready-made patterns, in the syntax of RE2."""

import re
from collections.abc import Callable
from typing import NamedTuple

from playhead.journal.environment import looks_random
from playhead.schemas.config import Preset
from playhead.schemas.patterns import compiled

_KEY_FORMS = (
    r"\b[spr]k[-_](?:[a-z]{2,8}[-_])*[A-Za-z0-9_-]{20,}",  # OpenAI, Anthropic, OpenRouter, DeepSeek, Stripe
    r"\bAIza[A-Za-z0-9_-]{35}",  # Google
    r"\bya29\.[A-Za-z0-9_.-]{20,}",  # Google's access tokens
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"\b(?:gh[pousr]|github_pat|gsk|hf|npm)_[A-Za-z0-9_]{30,}",  # GitHub, Groq, Hugging Face, npm
    r"\b(?:xox[abeprs]|glpat|xai)-[A-Za-z0-9_-]{20,}",  # Slack, GitLab, xAI
    r"\d{8,12}:AA[A-Za-z0-9_-]{30,}",  # Telegram
    r"\beyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}",  # JSON Web Tokens
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[A-Za-z0-9+/=:,\s]*(?:-----END [A-Z ]*PRIVATE KEY-----)?",
)
# The patterns below also allow the backslashes with which JSON escapes a quote or a slash.
_QUOTE = r"""(?:\\*["'])?"""
_SLASH = r"\\*/"
_FIELD_NAMES = (
    r"(?i:(?:access|refresh|id|auth|session|bot)[_-]?token"
    r"|api[_-]?key|client[_-]?secret|secret[_-]?(?:access[_-]?)?key)"
)
_VARIABLE_NAMES = r"(?:API_?KEY|ACCESS_KEY|SECRET_KEY|PRIVATE_KEY|SECRET|_TOKEN|PASSWORD|PASSWD)"
_NAMED_KEYS = (
    rf"{_FIELD_NAMES}{_QUOTE} *[:=] *{_QUOTE}((?:[\w.~+=%-]|{_SLASH}){{12,}})",  # as in the reply that issues a token
    rf"Bearer ((?:[\w.~+=-]|{_SLASH}){{16,}})",
    rf"{_SLASH}(?:services|workflows|triggers){_SLASH}T[A-Z0-9]+(?:{_SLASH}[A-Z0-9]+)+{_SLASH}([A-Za-z0-9]{{20,}})",
    rf"{_SLASH}webhooks{_SLASH}\d{{10,}}{_SLASH}([\w-]{{40,}})",  # Discord, after Slack
)
_PASSWORDS = (
    rf"""{_VARIABLE_NAMES}={_QUOTE}([^\s"'\\$<{{(\[](?:[^\s"'\\(\[&]|{_SLASH}){{7,}})""",  # a line of a .env file
    rf""":{_SLASH}{_SLASH}[\w.%-]*:([^\s"'\\/@$<{{\[]{{8,}})@""",  # the password in a URL
)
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
    if not key.startswith((b"sk", b"pk", b"rk", b"hf", b"npm", b"xai")):
        return True
    has_a_long_word = re.search(rb"[A-Za-z0-9]{12}", key) is not None
    return has_a_long_word and re.search(rb"[A-Z0-9]", key) is not None


def has_the_form_of_a_key(value: bytes) -> bool:
    return compiled("|".join(_KEY_FORMS)).match(value) is not None and _is_no_name(value)


def _is_no_code(value: bytes) -> bool:
    """Whether what follows a name such as `api_key =` is a key, and not `settings.api_key` or the like."""
    text = value.decode("latin-1")
    is_base64 = len(text) >= 32 and re.fullmatch(r"[A-Za-z0-9+/=]+", text) and text not in (text.lower(), text.upper())
    return looks_random(text) or bool(is_base64)


def _is_no_example(password: bytes) -> bool:
    """Whether a password is a real one, and not `postgres` or `your-key-here`."""
    has_both = re.search(rb"\d", password) and re.search(rb"[A-Za-z]", password)
    return bool(has_both) or _is_no_code(password)


PRESETS: dict[Preset, tuple[Rule, ...]] = {
    "email": (Rule("an e-mail address", r"[A-Za-z0-9._%+-]+@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*\.[A-Za-z]{2,}"),),
    "card": (Rule("a card number", _CARD, _has_a_check_digit),),
    "keys": (
        Rule("a key", "|".join(_KEY_FORMS), _is_no_name, shows_in_json=True),
        Rule("a key", "|".join(_NAMED_KEYS), _is_no_code, replaces_a_group=True, shows_in_json=True),
        Rule("a password", "|".join(_PASSWORDS), _is_no_example, replaces_a_group=True, shows_in_json=True),
    ),
}
