"""What the engine's calls are likely to cost, worked out before any is sent."""

from typing import NamedTuple

from msgspec import Struct

from playhead.analysis.reading.prices import estimated_cost
from playhead.replay.engine.loops import RecordedTurn
from playhead.replay.live.models import SwapTarget
from playhead.schemas.config import Config
from playhead.schemas.exchange import Request, now
from playhead.schemas.runs import Usage
from playhead.wire.needs import read_needs
from playhead.wire.prompts import PromptReader

ROOM_FOR_ERROR = 1.5  # another model counts the same text in other tokens

_USUAL_OUTPUT = 500  # tokens, where the recording does not say


class LikelyCall(NamedTuple):
    model: str
    usage: Usage
    cost_usd: float | None


class LikelyCost(Struct, frozen=True):
    """If the model takes as many turns and tokens as were recorded."""

    calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None  # None if any model is unpriced
    unpriced: list[str]


def likely_call(config: Config, turn: RecordedTurn, target: SwapTarget) -> LikelyCall:
    used = turn.step.usage
    made = _USUAL_OUTPUT if used.output_tokens is None else used.output_tokens
    usage = Usage(used.input_tokens or input_tokens(turn, turn.cut.join()), made)
    return LikelyCall(target.model, usage, price_of(config, turn, target, usage))


def cost_of_all(calls: list[LikelyCall]) -> LikelyCost:
    unpriced = list(dict.fromkeys(call.model for call in calls if call.cost_usd is None))
    return LikelyCost(
        calls=len(calls),
        input_tokens=sum(call.usage.input_tokens or 0 for call in calls),
        output_tokens=sum(call.usage.output_tokens or 0 for call in calls),
        cost_usd=None if unpriced else sum(call.cost_usd or 0.0 for call in calls),
        unpriced=unpriced,
    )


def price_of(config: Config, turn: RecordedTurn, target: SwapTarget, usage: Usage) -> float | None:
    url = config.upstreams[target.upstream].url
    return estimated_cost(config.prices, url, now(), turn.api, target.model, usage)


def input_tokens(turn: RecordedTurn, body: bytes) -> int:
    return read_needs(PromptReader(), turn.api, Request("POST", turn.exchange.request.path, (), body)).input_tokens
