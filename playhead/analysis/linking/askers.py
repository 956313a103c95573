"""Chooses the run of a tool's traffic that has no label: that of the model which has just asked for such a call."""

from datetime import datetime, timedelta

from playhead.analysis.digests import named
from playhead.analysis.linking import likeness
from playhead.analysis.linking.endings import CLOSING, TOOL_PATIENCE, LinkIndex, value_key
from playhead.schemas.exchange import STDIO, Exchange, header
from playhead.schemas.readings import WireFacts, tool_step_id
from playhead.wire.mcp import SESSION_HEADER

_PROMPT = timedelta(seconds=5)  # an asker that has waited longer may have died, so it goes behind those that have not


def run_that_asked(endings: LinkIndex, wire: WireFacts, now: datetime) -> str | None:
    """Several users may wait for the same call, and each gets one."""
    return endings.serve(step) if (step := asker_of(endings, wire, now)) else None


def asker_of(endings: LinkIndex, wire: WireFacts, now: datetime) -> str | None:
    """The tool step that this is likeliest to be."""
    sent, found = {*wire.values, likeness.NO_VALUES}, []
    for value in sent:
        for ending in endings.under(value_key(value), None):
            if endings.is_followed(ending, now) or not -CLOSING <= (age := now - ending.at) <= TOOL_PATIENCE:
                continue
            for index, call in enumerate(ending.calls):
                if call.values[:1] == (value,) and _may_be(call.name, value, wire):
                    step = tool_step_id(ending.step, index)
                    lacking, is_served = len(set(call.values) - sent), endings.is_served(ending, step)
                    found.append((lacking, is_served, age > _PROMPT, age if age > _PROMPT else -age, step))
    return min(found)[-1] if found else None


def _may_be(name: str, value: str, wire: WireFacts) -> bool:
    if wire.seen == "http":
        return value != likeness.NO_VALUES
    return bool(likeness.name_fit(likeness.words_of(name), wire.words))


def run_of_server(exchange: Exchange) -> str:
    """For what no model asked of an MCP server. Over HTTP a connection may have no id, and its first call never has."""
    session = header(exchange.request.headers, SESSION_HEADER) if exchange.request.method == STDIO else None
    return named("mcp", exchange.upstream, session or str(exchange.started_at.timestamp() // 3600)).hex()[:16]
