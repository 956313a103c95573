"""What a response says about its price, beyond the token counts in its usage."""

from collections.abc import Iterable

from msgspec import Struct, field

from playhead.schemas.runs import Usage
from playhead.wire.values import Json, sum_known

_DEFAULT_TERMS = ("standard", "default", "auto", "unspecified", "global", "not_available")
_MAX_MERGE_DEPTH = 3


class ExtraUsage(Struct, frozen=True):
    """Tokens that are billed separately from the response's own, such as those of a compaction or an advisor."""

    model: str | None
    """None means the model of the response."""
    usage: Usage
    units: dict[str, int] = field(default_factory=dict)


class Billing(Struct, frozen=True):
    """The details that decide a response's price. Units and terms have the names that the price list gives them."""

    units: dict[str, int] = field(default_factory=dict)
    """Counts with a price of their own, such as audio tokens and web searches."""
    terms: dict[str, str] = field(default_factory=dict)
    """Conditions that differ from the default, such as the service tier."""
    extras: tuple[ExtraUsage, ...] = ()
    """The response's usage already includes these."""
    unpriced: tuple[str, ...] = ()
    """Descriptions of whatever else was billed but has no count to price it by."""
    charged_usd: float | None = None
    """The amount that the provider itself reports."""


def build_units(**counts: int | None) -> dict[str, int]:
    """Keep the counts that are known and not zero."""
    return {unit: count for unit, count in counts.items() if count}


def build_terms(**terms: str | None) -> dict[str, str]:
    """Keep the terms that are set to something other than a default."""
    return {name: value for name, value in terms.items() if value and value not in _DEFAULT_TERMS}


def sum_usages(usages: Iterable[Usage]) -> Usage:
    """Add up each count. A count stays unknown if none of the usages has it."""
    usages = list(usages)
    totals = {}
    for name in Usage.__struct_fields__:
        totals[name] = sum_known(*(getattr(usage, name) for usage in usages))
    return Usage(**totals)


def merge_usage(earlier: Json, later: Json, depth: int = _MAX_MERGE_DEPTH) -> Json:
    """Update a stream's usage with that of one more event.

    Some servers fill the counts that an event lacks with 0 or null, so those never overwrite a real count.
    """
    merged = dict(earlier)
    for name, value in later.items():
        known = earlier.get(name)
        if depth > 0 and isinstance(known, dict) and isinstance(value, dict):
            merged[name] = merge_usage(known, value, depth - 1)
        elif value or (value is not None and not known):
            merged[name] = value
    return merged
