"""What a reply says of its price, beyond the token counts in its usage."""

from collections.abc import Iterable

from msgspec import Struct, field

from playhead.schemas.runs import Usage
from playhead.wire.values import Json, total

_USUAL_TERMS = ("standard", "default", "auto", "unspecified", "global", "not_available")
_DEEPEST_DETAILS = 3


class ExtraUsage(Struct, frozen=True):
    """Tokens that are billed apart from the reply's own, such as those of a compaction or of an advisor."""

    model: str | None  # None for the reply's model
    usage: Usage
    units: dict[str, int] = field(default_factory=dict)


class Billing(Struct, frozen=True):
    """Units and terms have the names that the price list gives them."""

    units: dict[str, int] = field(default_factory=dict)  # finer counts, such as audio tokens and web searches
    terms: dict[str, str] = field(default_factory=dict)  # such as the service tier, if it is not the usual one
    extras: tuple[ExtraUsage, ...] = ()  # the reply's usage includes them
    unpriced: tuple[str, ...] = ()  # in words, what was billed too and has no count to price it by
    charged_usd: float | None = None  # the provider's own bill


def units_of(**counts: int | None) -> dict[str, int]:
    return {unit: number for unit, number in counts.items() if number}


def terms_of(**terms: str | None) -> dict[str, str]:
    return {name: value for name, value in terms.items() if value and value not in _USUAL_TERMS}


def sum_of(usages: Iterable[Usage]) -> Usage:
    usages = list(usages)
    return Usage(*(total(*(getattr(usage, name) for usage in usages)) for name in Usage.__struct_fields__))


def updated_usage(earlier: Json, later: Json, depth: int = _DEEPEST_DETAILS) -> Json:
    """A stream's usage after one more event. Some servers fill the counts that an event lacks with 0 or null."""
    updated = dict(earlier)
    for name, value in later.items():
        known = earlier.get(name)
        if depth and isinstance(known, dict) and isinstance(value, dict):
            updated[name] = updated_usage(known, value, depth - 1)
        elif value or (value is not None and not known):
            updated[name] = value
    return updated
