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

_MAKERS: dict[Api, str] = {"anthropic": "anthropic", "gemini": "google"}
_MOST_OFFERS = 256


class Offer(NamedTuple):
    """All that chooses a call's rates, but for its size."""

    url: str
    api: Api
    names: tuple[str, ...]  # of the model, the surest first
    service: str | None  # its service tier
    minute: datetime


class Counts(NamedTuple):
    input_tokens: int
    output_tokens: int = 0
    cache_read_tokens: int = 0  # these two are within the input
    cache_write_tokens: int = 0


def listed_cost(offer: Offer, counts: Counts, extras: Mapping[str, int]) -> float | None:
    """`extras` are finer counts, under the list's names."""
    if (starts := _tier_starts(offer)) is None:
        return None
    if extras or not counts.input_tokens:
        listed = _calculated(offer, counts, extras)
        return float(listed.total_price) if listed else None
    least = 1 + max((start for start in starts if start < counts.input_tokens), default=0)
    base, rates = _rates(offer, least)
    return float(base + sum(map(operator.mul, rates, counts)))


@functools.lru_cache(_MOST_OFFERS)
def _tier_starts(offer: Offer) -> tuple[int, ...] | None:
    """The input tokens above which other rates hold. None if the model is not listed."""
    if not (listed := _calculated(offer, Counts(1), {})):
        return None
    return tuple(tier.start for price in vars(listed.model_price).values() for tier in getattr(price, "tiers", ()))


@functools.lru_cache(_MOST_OFFERS)
def _rates(offer: Offer, least: int) -> tuple[Decimal, list[Decimal]]:
    """A fee for each call, and the price of one more of each count, for the tier whose input begins at `least`."""
    start = Counts(least)
    tries = [start, *(start._replace(**{name: count + 1}) for name, count in start._asdict().items())]
    total, *totals = (listed.total_price for counts in tries if (listed := _calculated(offer, counts, {})))
    rates = [more - total for more in totals]
    return total - rates[0] * least, rates


def _calculated(offer: Offer, counts: Counts, extras: Mapping[str, int]) -> "PriceCalculation | None":
    import genai_prices  # a quarter of a second, which a replay never needs

    context, plain = {"service_tier": offer.service} if offer.service else None, counts._asdict()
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


def _listings(offer: Offer) -> Iterator[tuple[str, dict[str, Any]]]:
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
