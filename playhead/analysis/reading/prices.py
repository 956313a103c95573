"""What a call cost: by the user's [prices], else the provider's own bill, else the public price list."""

import fnmatch
from collections.abc import Mapping
from datetime import datetime

from playhead.analysis.reading.price_list import Counts, Offer, listed_cost
from playhead.schemas.apis import Api
from playhead.schemas.config import Price
from playhead.schemas.exchange import Exchange
from playhead.schemas.runs import Usage
from playhead.wire.dialect import Reply


def has_both_counts(api: Api, usage: Usage) -> bool:
    return usage.input_tokens is not None and (usage.output_tokens is not None or api == "openai-embeddings")


def cost_of(exchange: Exchange, api: Api, asked: str | None, reply: Reply, more: Mapping[str, Price]) -> float | None:
    """`asked` is the model in the request. `more` are prices to try after those recorded with the exchange."""
    usage = reply.usage
    if not has_both_counts(api, usage):
        return None
    sent = exchange.attempts[-1].model if exchange.attempts else None
    names = [name for name in (reply.model, sent or asked) if name]
    for table in (exchange.prices, more):
        if price := _configured(table, names):
            return _at(price, usage)
    if reply.billing.charged_usd is not None:
        return reply.billing.charged_usd
    # A local server answers to any name, so the name that was asked for counts only if the reply's extends it.
    names = [name for name in names if names[0].startswith(name)]
    return _listed(exchange.sent_to or exchange.url, exchange.started_at, api, names, reply)


def estimated_cost(
    table: Mapping[str, Price], url: str, time: datetime, api: Api, model: str, usage: Usage
) -> float | None:
    """Of a call that has not been made."""
    price = _configured(table, [model])
    return _at(price, usage) if price else _listed(url, time, api, [model], Reply(usage=usage))


def _configured(table: Mapping[str, Price], names: list[str]) -> Price | None:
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


def _listed(url: str, time: datetime, api: Api, names: list[str], reply: Reply) -> float | None:
    offer = Offer(url, api, tuple(names), reply.billing.tier, time.replace(second=0, microsecond=0))
    counts = Counts(reply.usage.input_tokens or 0, reply.usage.output_tokens or 0, *_cache_counts(reply.usage))
    return listed_cost(offer, counts, {unit: number for unit, number in reply.billing.units.items() if number})
