"""Puts a reply's tokens and cost on its step, with hints on what is not known."""

from collections.abc import Mapping

from msgspec.structs import replace

from playhead.analysis.reading.prices import Cost, cost_of, has_both_counts
from playhead.analysis.wording import listed
from playhead.schemas.config import Price
from playhead.schemas.exchange import Exchange
from playhead.schemas.runs import Step
from playhead.wire.billing import Billing
from playhead.wire.dialect import ModelResponse
from playhead.wire.finish_reasons import Finish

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
    if has_both_counts(step.api, reply.usage):
        return _NO_PRICE % (step.model, step.model) if step.model else None
    if not step.api:
        return _UNREAD_USAGE % (step.path or "").partition("?")[0][:100]
    if reply.in_background and reply.finish is Finish.PENDING:
        return _NOT_FETCHED
    if reply.usage.input_tokens is None and reply.streamed and step.api == "openai-chat":
        return _NO_USAGE % step.upstream
    return None
