"""What a call cost: by the user's [prices], else the provider's own bill, else the public price list."""

import fnmatch
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from playhead.analysis.reading.price_list import FEES, PriceKey, TokenCounts, listed_cost, listed_fee, unlisted_terms
from playhead.schemas.apis import Api
from playhead.schemas.config import Price
from playhead.schemas.exchange import Exchange
from playhead.schemas.runs import Usage
from playhead.wire.dialect import ModelResponse

_DISCOUNTS = ("flex", "batch", "offpeak")


class Cost(NamedTuple):
    known_usd: float = 0.0  # the real cost is at least this
    unknown: tuple[str, ...] = ()  # in words, what has no price

    @property
    def usd(self) -> float | None:
        return None if self.unknown else self.known_usd

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.known_usd + other.known_usd, (*self.unknown, *other.unknown))


def has_both_counts(api: Api | None, usage: Usage) -> bool:
    return usage.input_tokens is not None and (usage.output_tokens is not None or api == "openai-embeddings")


def cost_of(
    exchange: Exchange, api: Api | None, asked: str | None, reply: ModelResponse, more: Mapping[str, Price]
) -> Cost | None:
    """None if the reply has no usage, or its model has no price.

    `asked` is the model in the request. `more` are prices to try after those recorded with the exchange.
    """
    if not has_both_counts(api, reply.usage):
        return None
    billing, tables = reply.billing, (exchange.prices, more)
    sent = exchange.attempts[-1].model if exchange.attempts else None
    names = tuple(name for name in (reply.model, sent or asked) if name)
    if billing.charged_usd is not None and not any(_configured(table, names) for table in tables):
        return Cost(billing.charged_usd)
    terms = tuple(billing.terms.items())
    offer = PriceKey(exchange.sent_to or exchange.url, api, names, terms, _minute_of(exchange.started_at))
    cost = _cost_of_part(tables, offer, _own_usage(reply), billing.units)
    if cost is None:
        return None
    for extra in billing.extras:
        its_offer = offer._replace(names=(extra.model,), terms=()) if extra.model else offer
        its_cost = _cost_of_part(tables, its_offer, extra.usage, extra.units)
        cost = cost.plus(its_cost or Cost(unknown=(f"the tokens of {extra.model}",)))
    return cost.plus(Cost(unknown=billing.unpriced))


def whole_cost_of(
    exchange: Exchange, api: Api, asked: str | None, reply: ModelResponse, more: Mapping[str, Price]
) -> float | None:
    """None if any part of it is unknown."""
    cost = cost_of(exchange, api, asked, reply, more)
    return cost.usd if cost else None


def estimated_cost(
    table: Mapping[str, Price], url: str, time: datetime, api: Api, model: str, usage: Usage
) -> float | None:
    """Of a call that has not been made."""
    cost = _cost_of_part([table], PriceKey(url, api, (model,), (), _minute_of(time)), usage, {})
    return cost.usd if cost else None


def _minute_of(time: datetime) -> datetime:
    return time.replace(second=0, microsecond=0)


def _own_usage(reply: ModelResponse) -> Usage:
    """Without the tokens that are billed apart."""
    if not reply.billing.extras:
        return reply.usage
    counts = {}
    for name in Usage.__struct_fields__:
        apart = sum(getattr(extra.usage, name) or 0 for extra in reply.billing.extras)
        counts[name] = (getattr(reply.usage, name) or 0) - apart
    return Usage(**counts)


def _cost_of_part(
    tables: Sequence[Mapping[str, Price]], offer: PriceKey, usage: Usage, units: Mapping[str, int]
) -> Cost | None:
    """Of the tokens of one model, and of the fees beside them."""
    price = next(filter(None, (_configured(table, offer.names) for table in tables)), None)
    # A local server answers to any name, so the name that was asked for counts only if the reply's extends it.
    offer = offer._replace(names=tuple(name for name in offer.names if offer.names[0].startswith(name)))
    cost = Cost(_at(price, usage)) if price else _listed(offer, usage, units)
    if cost is None:
        return None
    for unit in FEES:
        if number := units.get(unit):
            fee = price.search if price and price.search is not None else listed_fee(offer, unit)
            cost = cost.plus(Cost(unknown=(unit.replace("_", " "),)) if fee is None else Cost(fee * number))
    return cost


def _configured(table: Mapping[str, Price], names: Sequence[str]) -> Price | None:
    exact = (table[name] for name in names if name in table)
    matching = (table[key] for name in names for key in table if fnmatch.fnmatchcase(name.lower(), key.lower()))
    return next(exact, None) or next(matching, None)


def _cache_counts(usage: Usage) -> tuple[int, int]:
    """Reads and writes, within the input: a provider's counts are kept as given, but no token is paid twice."""
    read = min(usage.cached_tokens or 0, usage.input_tokens or 0)
    return read, min(usage.cache_write_tokens or 0, (usage.input_tokens or 0) - read)


def _at(price: Price, usage: Usage) -> float:
    read, written = _cache_counts(usage)
    dollars = (
        ((usage.input_tokens or 0) - read - written) * price.input
        + read * (price.input if price.cached is None else price.cached)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + (usage.output_tokens or 0) * price.output
    )
    return dollars / 1e6


def _listed(offer: PriceKey, usage: Usage, units: Mapping[str, int]) -> Cost | None:
    counts = TokenCounts(usage.input_tokens or 0, usage.output_tokens or 0, *_cache_counts(usage))
    finer = {unit: number for unit, number in units.items() if unit not in FEES}
    if usage.reasoning_tokens:
        finer["output_reasoning_tokens"] = usage.reasoning_tokens
    dollars = listed_cost(offer, counts, finer)
    if dollars is None:
        return None
    unlisted = unlisted_terms(offer) if offer.terms else []
    is_cheaper = any(value in _DISCOUNTS for _, value in unlisted)  # then the usual rates are no lower bound
    return Cost(0.0 if is_cheaper else dollars, tuple(f"{name} '{value[:50]}'" for name, value in unlisted))
