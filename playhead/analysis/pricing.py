"""Works out what a call cost, and says why when that is not known.

The price comes from the first of these sources that has a price:

1. the user's `[prices]`, which hold for every service tier;
2. the bill that the provider sends with the response;
3. the public price list, genai-prices: the host's price for the model, or else the price of the model's maker. It
   follows the service tier, the speed, and the share of audio, images and video.

Web and file searches are added at a fee for each. If any part of a call has no price, its cost is unknown, and the rest
is kept as a lower bound. A replayed call costs nothing.
"""

import fnmatch
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import asdict, replace

from playhead.analysis.formatting import format_list
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Api
from playhead.schemas.settings import OLLAMA_PORT, Price
from playhead.schemas.steps import Step, Usage
from playhead.wire.neutral import Billing, Finish, ModelResponse
from playhead.wire.providers.registry import find_price_list, get_provider, is_embedding

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

PriceTable = Mapping[str, Price]
"""Prices by a model's name or by a pattern of names, as under `[prices]`."""

_MAX_CACHED_PRICES = 256
_DISCOUNT_TIERS = ("flex", "batch", "offpeak", "deferred")
# The units that are paid for one by one, each with the price list's field for the price per thousand.
_FEES = {"web_searches": "web_searches_kcount", "storage_searches": "storage_searches_kcount"}


class Cost(NamedTuple):
    """A cost, of which some parts may have no price."""

    known_usd: float = 0.0  # the real cost is at least this
    unpriced: tuple[str, ...] = ()  # describes each part that has no price

    @property
    def usd(self) -> float | None:
        return None if self.unpriced else self.known_usd

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.known_usd + other.known_usd, self.unpriced + other.unpriced)


class PriceKey(NamedTuple):
    """Everything that selects a call's rates, except its size."""

    url: str
    api: Api | None
    models: tuple[str, ...]  # the names of the model, the most reliable first
    options: tuple[tuple[str, str], ...]  # such as the service tier
    minute: datetime  # prices change over time


class TokenCounts(NamedTuple):
    """The counts that every price depends on, under the names that the price list uses."""

    input_tokens: int
    output_tokens: int = 0
    cache_read_tokens: int = 0  # these two are part of the input
    cache_write_tokens: int = 0


def with_cost(step: Step, exchange: Exchange, response: ModelResponse, prices: PriceTable) -> Step:
    """Add a call's cost to its step, with a hint if it is not known."""
    cost = Cost() if exchange.replayed else call_cost(exchange, step.api, step.requested_model, response, prices)
    cost_usd = lower_bound = None
    if cost:
        cost_usd = cost.usd
        if cost.unpriced and cost.known_usd:
            lower_bound = cost.known_usd
    hints: tuple[str, ...] = ()
    if not step.error and cost_usd is None:
        hint = _explain_unknown_cost(step, response, cost)
        if hint:
            hints = (hint,)
    return replace(step, cost_usd=cost_usd, cost_at_least_usd=lower_bound, hints=hints)


def _explain_unknown_cost(step: Step, response: ModelResponse, cost: Cost | None) -> str | None:
    if cost:
        parts = format_list(list(dict.fromkeys(cost.unpriced)))
        return f"The cost of {step.model} is not known in full. There is no price for: {parts}."
    if has_token_counts(step.api, response.usage):
        if not step.model:
            return None
        return (
            f'No price is known for {step.model}. Add it under [prices."{step.model}"] in playhead.toml, '
            "and run `playhead reindex`."
        )
    if not step.api:
        path = (step.path or "").partition("?")[0][:100]
        return f"The provider bills {path}, and Playhead cannot read its usage. The run's totals are therefore unknown."
    if response.in_background and response.finish is Finish.PENDING:
        return "A background response has no tokens or cost until this run fetches its result through Playhead."
    if response.usage.input_tokens is None and response.streamed and get_provider(step.api).streams_usage_on_request:
        return (
            "This stream reported no usage. Ask for it with stream_options={'include_usage': True} (LangChain: "
            "stream_usage=True; Agents SDK: ModelSettings(include_usage=True)), or set stream_usage = true under "
            f"[upstreams.{step.upstream}] in playhead.toml."
        )
    return None


def call_cost(
    exchange: Exchange, api: Api | None, requested_model: str | None, response: ModelResponse, prices: PriceTable
) -> Cost | None:
    """Price a call. Return None if it has no usage, or its model has no price.

    The prices that were recorded with the exchange are tried before `prices`.
    """
    if not has_token_counts(api, response.usage):
        return None
    billing = response.billing
    tables = (exchange.prices, prices)
    sent_model = exchange.attempts[-1].model if exchange.attempts else None
    models = get_provider(api).list_billed_models(response.model, sent_model or requested_model)
    if billing.charged_usd is not None and not _find_user_price(tables, models):
        return Cost(billing.charged_usd)

    url = exchange.sent_to or exchange.url
    if exchange.attempts:
        api = exchange.attempts[-1].api or api
    key = PriceKey(url, api, models, tuple(billing.terms.items()), _to_minute(exchange.started_at))
    cost = _price_usage(tables, key, _usage_without_extras(response), billing.units)
    if cost is None:
        return None
    for extra in billing.extras:  # such as a compaction, an advisor or a generated image
        extra_key = key._replace(models=(extra.model,), options=()) if extra.model else key
        extra_cost = _price_usage(tables, extra_key, extra.usage, extra.units)
        cost = cost.plus(extra_cost or Cost(unpriced=(f"the tokens of {extra.model}",)))
    return cost.plus(Cost(unpriced=billing.unpriced))


def total_call_cost(
    exchange: Exchange, api: Api, requested_model: str | None, response: ModelResponse, prices: PriceTable
) -> float | None:
    """Return the `call_cost` in US dollars, or None if any part of it is unknown."""
    cost = call_cost(exchange, api, requested_model, response, prices)
    return cost.usd if cost else None


def estimate_cost(
    prices: PriceTable, url: str, time: datetime, api: Api | None, model: str, usage: Usage
) -> float | None:
    """Price a call that has not been made, in US dollars."""
    cost = _price_usage([prices], PriceKey(url, api, (model,), (), _to_minute(time)), usage, {})
    return cost.usd if cost else None


def has_token_counts(api: Api | None, usage: Usage) -> bool:
    """Whether a usage has the counts that a cost needs. An embedding has no output."""
    return usage.input_tokens is not None and (usage.output_tokens is not None or is_embedding(api))


def has_special_rates(step: Step, exchange: Exchange, response: ModelResponse, prices: PriceTable) -> bool:
    """Whether a call's cost depends on more than its usage, such as on a tier or a number of searches."""
    if response.billing == Billing():
        return False
    cost = call_cost(exchange, step.api, step.requested_model, response, prices)
    plain_cost = call_cost(exchange, step.api, step.requested_model, replace(response, billing=Billing()), prices)
    return cost is not None and (cost != plain_cost or "web_searches" in response.billing.units)


def _to_minute(time: datetime) -> datetime:
    return time.replace(second=0, microsecond=0)


def _usage_without_extras(response: ModelResponse) -> Usage:
    """Subtract the tokens that are billed separately."""
    if not response.billing.extras:
        return response.usage
    counts = {}
    for name, total in asdict(response.usage).items():
        separate = sum(getattr(extra.usage, name) or 0 for extra in response.billing.extras)
        counts[name] = (total or 0) - separate
    return Usage(**counts)


def _price_usage(tables: Sequence[PriceTable], key: PriceKey, usage: Usage, units: Mapping[str, int]) -> Cost | None:
    """Price the tokens of one model, and the fees that come with them."""
    user_price = _find_user_price(tables, key.models)
    # A local server accepts any model name, so look up the requested name only if the response's name starts with it.
    key = key._replace(models=tuple(model for model in key.models if key.models[0].startswith(model)))
    cost = _apply_user_price(user_price, usage) if user_price else _apply_list_price(key, usage, units)
    if cost is None:
        return None
    for unit in _FEES:
        if count := units.get(unit):
            cost = cost.plus(_price_fee(user_price, key, unit, count))
    return cost


def _price_fee(user_price: Price | None, key: PriceKey, unit: str, count: int) -> Cost:
    if user_price and user_price.search is not None:
        return Cost(user_price.search * count)
    per_thousand = (_listed_prices(key) or {}).get(_FEES[unit])
    if isinstance(per_thousand, Decimal):
        return Cost(float(per_thousand / 1000) * count)
    return Cost(unpriced=(unit.replace("_", " "),))


def _to_counts(usage: Usage) -> TokenCounts:
    """Convert a usage to `TokenCounts`. Cached tokens are capped at the input tokens, so that inconsistent counts from
    a provider never charge a token twice.
    """
    input_tokens = usage.input_tokens or 0
    read = min(usage.cached_tokens or 0, input_tokens)
    written = min(usage.cache_write_tokens or 0, input_tokens - read)
    return TokenCounts(input_tokens, usage.output_tokens or 0, read, written)


# The user's prices


def _find_user_price(tables: Sequence[PriceTable], models: Sequence[str]) -> Price | None:
    """Look in each table in turn, first for an exact name and then for a pattern."""
    for table in tables:
        for model in models:
            if model in table:
                return table[model]
        for model in models:
            for pattern, price in table.items():
                if fnmatch.fnmatchcase(model.lower(), pattern.lower()):
                    return price
    return None


def _apply_user_price(price: Price, usage: Usage) -> Cost:
    counts = _to_counts(usage)
    read_price = price.input if price.cached is None else price.cached
    write_price = price.input if price.cache_write is None else price.cache_write
    per_million = (
        (counts.input_tokens - counts.cache_read_tokens - counts.cache_write_tokens) * price.input
        + counts.cache_read_tokens * read_price
        + counts.cache_write_tokens * write_price
        + counts.output_tokens * price.output
    )
    return Cost(per_million / 1e6)


# The public price list


class _Rates(NamedTuple):
    """The prices within one tier of input size."""

    per_call: Decimal
    per_token: list[Decimal]  # for each field of `TokenCounts`


def _apply_list_price(key: PriceKey, usage: Usage, units: Mapping[str, int]) -> Cost | None:
    details = {unit: count for unit, count in units.items() if unit not in _FEES}
    if usage.reasoning_tokens:
        details["output_reasoning_tokens"] = usage.reasoning_tokens
    usd = listed_cost(key, _to_counts(usage), details)
    if usd is None:
        return None
    unlisted = [option for option in key.options if not _has_own_rates(key, option)]
    if any(value in _DISCOUNT_TIERS for _, value in unlisted):  # a discount may go below the usual rates
        usd = 0.0
    return Cost(usd, tuple(f"{name} '{value[:50]}'" for name, value in unlisted))


def _has_own_rates(key: PriceKey, option: tuple[str, str]) -> bool:
    """Whether the price list has rates for an option.

    For an unknown option, the list silently gives the usual rates.
    """
    return _listed_prices(key._replace(options=(option,))) != _listed_prices(key._replace(options=()))


def listed_cost(key: PriceKey, counts: TokenCounts, details: Mapping[str, int]) -> float | None:
    """Price tokens by the list, or return None for a model that it lacks. `details` are finer counts, such as audio.

    Pricing one call with the price list takes as long as all the other work of reading that call. Within a tier,
    though, the cost is linear in the counts. So this function usually gets a tier's rates from the list once, and
    multiplies them by the counts itself.
    """
    prices = _listed_prices(key)
    if prices is None:
        return None
    if "output_reasoning_mtok" not in prices:
        details = {unit: count for unit, count in details.items() if unit != "output_reasoning_tokens"}
    if details or not counts.input_tokens:
        calculation = _ask_price_list(key, counts, _with_cached_media(counts, details))
        return float(calculation.total_price) if calculation else None
    rates = _tier_rates(key, _tier_start(prices, counts.input_tokens))
    return float(rates.per_call + sum(map(operator.mul, rates.per_token, counts)))


def _with_cached_media(counts: TokenCounts, details: Mapping[str, int]) -> dict[str, int]:
    """Add how much of each medium was cached, which the list requires. Without a count, assume the least possible."""
    cached = {}
    for medium in ("audio", "image", "video"):
        if tokens := details.get(f"input_{medium}_tokens"):
            other_input = counts.input_tokens - tokens
            cached[f"cache_{medium}_read_tokens"] = max(0, counts.cache_read_tokens - other_input)
            cached[f"cache_{medium}_write_tokens"] = 0
    return {**cached, **details}


def _tier_start(prices: Mapping[str, Any], input_tokens: int) -> int:
    """Return the smallest input that is in the same tier as this one."""
    threshold = 0
    for price in prices.values():
        for tier in getattr(price, "tiers", ()):
            if threshold < tier.start < input_tokens:
                threshold = tier.start
    return threshold + 1


@functools.lru_cache(_MAX_CACHED_PRICES)
def _listed_prices(key: PriceKey) -> dict[str, Any] | None:
    """Return a model's prices under the list's own names, or None if it is not listed."""
    calculation = _ask_price_list(key, TokenCounts(1), {})
    if not calculation:
        return None
    return {name: price for name, price in vars(calculation.model_price).items() if price is not None}


@functools.lru_cache(_MAX_CACHED_PRICES)
def _tier_rates(key: PriceKey, tier_start: int) -> _Rates:
    """Measure a tier's rates, by pricing its smallest call and then that call with one more token of each kind."""

    def total(counts: TokenCounts) -> Decimal:
        calculation = _ask_price_list(key, counts, {})
        assert calculation
        return calculation.total_price

    smallest = TokenCounts(tier_start)
    base = total(smallest)
    per_token = [total(smallest._replace(**{name: count + 1})) - base for name, count in smallest._asdict().items()]
    return _Rates(per_call=base - per_token[0] * tier_start, per_token=per_token)


def _ask_price_list(key: PriceKey, counts: TokenCounts, details: Mapping[str, int]) -> "PriceCalculation | None":
    import genai_prices  # takes a quarter of a second, and a replay never needs it

    usages = [counts._asdict()]
    if details:
        usages.insert(0, {**counts._asdict(), **details})
    context = dict(key.options) or None
    for model, seller in _listings(key):
        for usage in usages:
            try:
                return genai_prices.calc_price(
                    genai_prices.Usage(**usage),
                    model,
                    genai_request_timestamp=key.minute,
                    price_context=context,
                    **seller,
                )
            except LookupError:  # this seller does not list the model
                break
            except ValueError:  # the details contradict the totals, so try without them
                continue
    return None


def _listings(key: PriceKey) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each model name and seller to look up: the host, then whoever the name suggests, then the API's maker.

    A model that the user runs has no list price, even if a cloud sells a model of the same name.
    """
    host = {"provider_api_url": key.url}
    maker_id = get_provider(key.api).price_list_id
    sellers: list[dict[str, Any]] = [host]
    is_on_ollama = f":{OLLAMA_PORT}/" in f"{key.url}/"  # Ollama offers other providers' APIs too.
    if maker_id and not is_on_ollama:
        named_id = next(filter(None, map(find_price_list, key.models)), None)
        sellers += [{}, {"provider_id": named_id or maker_id}]
    for seller in sellers:
        for model in key.models:
            yield model.removeprefix("models/"), seller
            if not seller and "/" in model:  # a gateway's "maker/model"
                yield model.rpartition("/")[2], seller
