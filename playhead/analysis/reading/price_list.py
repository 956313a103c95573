"""The public price list, genai-prices.

It takes as long over one call as all other reading does. But within a tier, cost is linear in the counts of tokens. So
it is asked for the rates once, and they are multiplied out here.
"""

import functools
import operator
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from playhead.schemas.apis import Api

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

_MAKERS: dict[Api | None, str] = {"anthropic": "anthropic", "gemini": "google"}
_MOST_OFFERS = 256

# The units that are paid for one by one, beside the tokens, with the name of their price for a thousand.
FEES = {"web_searches": "web_searches_kcount", "storage_searches": "storage_searches_kcount"}


class PriceKey(NamedTuple):
    """All that chooses a call's rates, but for its size."""

    url: str
    api: Api | None
    names: tuple[str, ...]  # of the model, the surest first
    terms: tuple[tuple[str, str], ...]  # such as its service tier
    minute: datetime


class TokenCounts(NamedTuple):
    input_tokens: int
    output_tokens: int = 0
    cache_read_tokens: int = 0  # these two are within the input
    cache_write_tokens: int = 0


def listed_cost(offer: PriceKey, counts: TokenCounts, extras: Mapping[str, int]) -> float | None:
    """The cost of the tokens, or None for a model that is not listed. `extras` are finer counts of them."""
    if (prices := _prices(offer)) is None:
        return None
    if "output_reasoning_mtok" not in prices:
        extras = {unit: number for unit, number in extras.items() if unit != "output_reasoning_tokens"}
    if extras or not counts.input_tokens:
        listed = _calculated(offer, counts, _with_cached_shares(counts, extras))
        return float(listed.total_price) if listed else None
    starts = (tier.start for price in prices.values() for tier in getattr(price, "tiers", ()))
    least = 1 + max((start for start in starts if start < counts.input_tokens), default=0)
    base, rates = _rates(offer, least)
    return float(base + sum(map(operator.mul, rates, counts)))


def listed_fee(offer: PriceKey, unit: str) -> float | None:
    """The price of one of the FEES."""
    price = (_prices(offer) or {}).get(FEES[unit])
    return float(price / 1000) if isinstance(price, Decimal) else None


def unlisted_terms(offer: PriceKey) -> list[tuple[str, str]]:
    """The terms for which the list has no special rates, so that it would give the usual ones."""
    usual = _prices(offer._replace(terms=()))
    return [term for term in offer.terms if _prices(offer._replace(terms=(term,))) == usual]


def _with_cached_shares(counts: TokenCounts, extras: Mapping[str, int]) -> dict[str, int]:
    """The list needs to know how much of each medium was cached. With no count, that is the least possible."""
    shares = {}
    for modality in ("audio", "image", "video"):
        if tokens := extras.get(f"input_{modality}_tokens"):
            shares[f"cache_{modality}_read_tokens"] = max(0, counts.cache_read_tokens - (counts.input_tokens - tokens))
            shares[f"cache_{modality}_write_tokens"] = 0
    return shares | dict(extras)


@functools.lru_cache(_MOST_OFFERS)
def _prices(offer: PriceKey) -> dict[str, Any] | None:
    """Under the list's names. None if the model is not listed."""
    if not (listed := _calculated(offer, TokenCounts(1), {})):
        return None
    return {name: price for name, price in vars(listed.model_price).items() if price is not None}


@functools.lru_cache(_MOST_OFFERS)
def _rates(offer: PriceKey, least: int) -> tuple[Decimal, list[Decimal]]:
    """A fee for each call, and the price of one more of each count, for the tier whose input begins at `least`."""
    start = TokenCounts(least)
    tries = [start, *(start._replace(**{name: count + 1}) for name, count in start._asdict().items())]
    total, *totals = (listed.total_price for counts in tries if (listed := _calculated(offer, counts, {})))
    rates = [more - total for more in totals]
    return total - rates[0] * least, rates


def _calculated(offer: PriceKey, counts: TokenCounts, extras: Mapping[str, int]) -> "PriceCalculation | None":
    import genai_prices  # a quarter of a second, which a replay never needs

    context, plain = dict(offer.terms) or None, counts._asdict()
    for name, seller in _listings(offer):
        for units in ({**plain, **extras}, plain) if extras else (plain,):
            try:
                usage = genai_prices.Usage(**units)
                return genai_prices.calc_price(
                    usage, name, genai_request_timestamp=offer.minute, price_context=context, **seller
                )
            except LookupError:
                break
            except ValueError:  # the finer counts contradict the totals
                continue
    return None


def _listings(offer: PriceKey) -> Iterator[tuple[str, dict[str, Any]]]:
    """The host's own price for the model first, then the price of the model's maker."""
    sellers: list[dict[str, Any]] = [
        {"provider_api_url": offer.url},
        {},
        {"provider_id": _MAKERS.get(offer.api, "openai")},
    ]
    for seller in sellers:
        for name in offer.names:
            yield name.removeprefix("models/"), seller
            if "/" in name and not seller:  # a gateway's "maker/model"
                yield name.rpartition("/")[2], seller
