"""What a call counts for under its run's limits. The proxy adds it up, and a step's findings say where it is unsure.

Puts a reply's tokens and cost on its step, with hints on what is not known.

What a call cost: by the user's [prices], else the provider's own bill, else the public price list.

The public price list, genai-prices.

It takes as long over one call as all other reading does. But within a tier, cost is linear in the counts of tokens. So
it is asked for the rates once, and they are multiplied out here.
"""

import fnmatch
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import listed
from playhead.analysis.reading.replies import reply_to
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Exchange
from playhead.schemas.readings import StepFinding
from playhead.schemas.runs import Step, Usage
from playhead.schemas.settings import Config, Price
from playhead.wire.billed_calls import billed_call, read_billed_reply
from playhead.wire.billing import Billing
from playhead.wire.finish_reasons import Finish
from playhead.wire.providers.base import ModelResponse
from playhead.wire.providers.registry import api_of
from playhead.wire.requests import PromptReader, asked_model, read_needs, tokens_in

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


_DISCOUNTS = ("flex", "batch", "offpeak")


class Cost(NamedTuple):
    known_usd: float = 0.0  # the real cost is at least this
    unknown: tuple[str, ...] = ()  # in words, what has no price

    @property
    def usd(self) -> float | None:
        return None if self.unknown else self.known_usd

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.known_usd + other.known_usd, (*self.unknown, *other.unknown))


def has_token_counts(api: Api | None, usage: Usage) -> bool:
    return usage.input_tokens is not None and (usage.output_tokens is not None or api == "openai-embeddings")


def cost_of(
    exchange: Exchange, api: Api | None, asked: str | None, reply: ModelResponse, more: Mapping[str, Price]
) -> Cost | None:
    """None if the reply has no usage, or its model has no price.

    `asked` is the model in the request. `more` are prices to try after those recorded with the exchange.
    """
    if not has_token_counts(api, reply.usage):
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


def total_call_cost(
    exchange: Exchange, api: Api, asked: str | None, reply: ModelResponse, more: Mapping[str, Price]
) -> float | None:
    """None if any part of it is unknown."""
    cost = cost_of(exchange, api, asked, reply, more)
    return cost.usd if cost else None


def estimate_cost(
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


_NO_USAGE = (
    "This stream reported no usage. Ask for it with stream_options={'include_usage': True} (LangChain: "
    "stream_usage=True; Agents SDK: ModelSettings(include_usage=True)), or set stream_usage = true under "
    "[upstreams.%s] in playhead.toml."
)
_NO_PRICE = 'No price is known for %s. Add it under [prices."%s"] in playhead.toml, and run `playhead reindex`.'
_PART_UNKNOWN = "The cost of %s is not known in full. There is no price for: %s."
_UNREAD_USAGE = "The provider bills %s, and Playhead cannot read its usage. The run's totals are therefore unknown."
_NOT_FETCHED = "A background response has no tokens or cost until this run fetches its result through Playhead."


def with_spending(step: Step, exchange: Exchange, reply: ModelResponse, prices: Mapping[str, Price]) -> Step:
    """`prices` are tried after those that were recorded with the exchange."""
    cost = Cost() if exchange.replayed else cost_of(exchange, step.api, step.requested_model, reply, prices)
    hint = None if step.error else _hint(step, reply, cost)
    return replace(
        step,
        cost_usd=cost.usd if cost else None,
        cost_at_least_usd=(cost.known_usd or None) if cost and cost.unknown else None,
        hints=(hint,) if hint else (),
    )


def has_special_rates(step: Step, exchange: Exchange, reply: ModelResponse, prices: Mapping[str, Price]) -> bool:
    """Whether its cost depends on more than its usage, such as a tier or the number of searches."""
    if reply.billing == Billing():
        return False
    cost = cost_of(exchange, step.api, step.requested_model, reply, prices)
    plain = cost_of(exchange, step.api, step.requested_model, replace(reply, billing=Billing()), prices)
    return cost is not None and (cost != plain or "web_searches" in reply.billing.units)


def _hint(step: Step, reply: ModelResponse, cost: Cost | None) -> str | None:
    if cost and cost.unknown:
        return _PART_UNKNOWN % (step.model, listed(list(dict.fromkeys(cost.unknown))))
    if cost:
        return None
    if has_token_counts(step.api, reply.usage):
        return _NO_PRICE % (step.model, step.model) if step.model else None
    if not step.api:
        return _UNREAD_USAGE % (step.path or "").partition("?")[0][:100]
    if reply.in_background and reply.finish is Finish.PENDING:
        return _NOT_FETCHED
    if reply.usage.input_tokens is None and reply.streamed and step.api == "openai-chat":
        return _NO_USAGE % step.upstream
    return None


_USUAL_OUTPUT_LIMIT = 4096  # tokens, for a request that sets none


class Spend(NamedTuple):
    tokens: int
    cost: float | None  # None if no price is known

    def at_least(self, other: "Spend | None") -> "Spend":
        if other is None:
            return self
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Spend(max(self.tokens, other.tokens), max(costs, default=None))


def estimate_spend(exchange: Exchange, reader: PromptReader, config: Config) -> Spend:
    """What a call that is about to be sent uses if its answer is as long as it may be."""
    if not (api := api_of(exchange.request)):
        return Spend(0, 0.0)
    needs = read_needs(reader, api, exchange.request)
    output_tokens = 0 if api == "openai-embeddings" else needs.most_output or _USUAL_OUTPUT_LIMIT
    spend = Spend(needs.input_tokens + output_tokens, None)
    if not config.limits.run_cost_usd:
        return spend
    targets = [(exchange.url, asked_model(exchange.request) or "")]
    if exchange.decision and exchange.decision.order:
        targets = [(config.upstreams[one.upstream].url, one.model) for one in exchange.decision.order]
    for url, model in targets:
        usage = Usage(needs.input_tokens, output_tokens)
        spend = spend.at_least(Spend(0, estimate_cost(config.prices, url, exchange.started_at, api, model, usage)))
    return spend


def actual_spend(exchange: Exchange, reader: PromptReader, is_priced: bool) -> Spend:
    """What a call has used. Counts that the provider left out are estimated, or a limit would never be reached."""
    api, request = api_of(exchange.request), exchange.request
    if not (exchange.response and exchange.response.status < 300):
        return Spend(0, 0.0)
    if api:
        model, reply = asked_model(request), _with_estimates(api, exchange, reader)
    elif billed := billed_call(exchange.upstream, request):
        model, reply = billed.model, read_billed_reply(request, exchange.response.body)
    else:
        return Spend(0, 0.0)
    cost = cost_of(exchange, api, model, reply, {}) if is_priced else None
    return Spend((reply.usage.input_tokens or 0) + (reply.usage.output_tokens or 0), cost.known_usd if cost else None)


def _with_estimates(api: Api, exchange: Exchange, reader: PromptReader) -> ModelResponse:
    reply = reply_to(api, exchange)
    usage = reply.usage
    if usage.input_tokens is None:
        usage = replace(usage, input_tokens=read_needs(reader, api, exchange.request).input_tokens)
    if reply.in_background and reply.finish is Finish.PENDING:
        most_output = read_needs(reader, api, exchange.request).most_output
        usage = replace(usage, output_tokens=most_output or _USUAL_OUTPUT_LIMIT)
    elif api != "openai-embeddings" and (usage.output_tokens is None or not reply.complete):
        usage = replace(usage, output_tokens=max(usage.output_tokens or 0, tokens_in(reply.message)))
    if usage == reply.usage:
        return reply
    return replace(reply, usage=usage, billing=replace(reply.billing, extras=()))


def limit_notes(exchange: Exchange, step: Step, reply: ModelResponse) -> Iterator[StepFinding]:
    """Advice for an answered call that its run's limits cannot count exactly."""
    limits, api = exchange.limits, step.api
    if not (limits and limits.counts_usage and api):
        return
    if not has_token_counts(api, step.usage):
        message = f"{step.model} reported no usage, so this run's limit counts an estimate"
        advice = f"For a Chat stream, set stream_usage = true under [upstreams.{step.upstream}]."
        yield StepFinding("limit", "advice", message, advice, f"no usage {step.model}")
    counted = ModelResponse(model=reply.model, usage=Usage(1, 1)) if limits.run_cost_usd else None
    if counted and cost_of(exchange, api, step.requested_model, counted, {}) is None:
        message = f"run_cost_usd cannot count the calls to {step.model}, since no price is known for it"
        advice = f'Add its price under [prices."{step.model}"], or set run_tokens as well.'
        yield StepFinding("limit", "advice", message, advice, f"no price {step.model}")


estimated_cost = estimate_cost  # TEMP-ALIAS
has_both_counts = has_token_counts  # TEMP-ALIAS
whole_cost_of = total_call_cost  # TEMP-ALIAS
spent_by = actual_spend  # TEMP-ALIAS
likely_spend = estimate_spend  # TEMP-ALIAS
