"""Recognizes a tool's own traffic (MCP, a hook or plain HTTP) as a call that a model asked for.

The traffic seldom matches the model's call exactly. A framework prefixes the name, fills in defaults and converts
types, and a plain HTTP request has neither the tool's name nor the names of its arguments. The arguments' values
survive all of that, so calls are compared by digests of their values and by the words in their names.

This module uses the comparison to choose a run for traffic that has no label. Within a run, `pairing` uses it to find
the call itself.
"""

import enum
import itertools
import re
from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from playhead.analysis.digests import hash_strings
from playhead.analysis.linking.index import (
    STREAM_CLOSE_DELAY,
    TOOL_CALL_WINDOW,
    CallerClues,
    LinkIndex,
    OpenCall,
    argument_value_key,
)
from playhead.schemas.exchange import STDIO, Exchange, Request, get_header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.projects import run_id_in
from playhead.schemas.readings import WireFacts, tool_step_id
from playhead.wire.mcp import SESSION_HEADER

NO_VALUES = "-"  # stands in for the longest value of a call that has no arguments

_STALE_AFTER = timedelta(seconds=5)  # an agent that has not started its tool by then may have died
_MAX_REQUESTED_VALUES = 4
_MAX_SENT_VALUES = 64
_MAX_VISITED_NODES = 1000
_MAX_BODY_BYTES = 2**20
_MAX_FORM_BYTES = 10_000
_TRUNCATED_NAME_CHARS = 60  # providers allow 64 characters, and frameworks end a longer name with a hash
_GENERIC_WORDS = frozenset({"get", "set", "api", "url", "via", "base", "tool", "the", "by", "to", "of", "v1", "v2"})


class _Candidate(NamedTuple):
    """An open tool call that some traffic may belong to. The best candidate sorts first."""

    missing_values: int
    has_traffic: bool  # several users may wait for the same call, and each should get one
    is_stale: bool
    age_rank: timedelta  # the oldest of the fresh calls, or else the newest of the stale ones
    tool_step: str


def find_requested_call(
    index: LinkIndex, wire: WireFacts, caller: CallerClues, project: str, now: datetime
) -> str | None:
    """Return the id of the tool step, in any run of a project, that this traffic most likely belongs to.

    The traffic must contain the call's longest argument. The response that asked for the call must have ended within
    the last ten minutes, and no request may have continued it yet.
    """
    sent = {*wire.values, NO_VALUES}
    candidates = []
    for value in sent:
        for record in index.find_in_project(argument_value_key(value), project):
            age = now - record.ended_at
            if caller.is_someone_else(record.caller):
                continue
            if index.is_followed(record, now) or not -STREAM_CLOSE_DELAY <= age <= TOOL_CALL_WINDOW:
                continue
            is_stale = age > _STALE_AFTER
            age_rank = age if is_stale else -age
            for position, call in enumerate(record.calls):
                if _could_be(call, value, wire):
                    step = tool_step_id(record.step, position)
                    missing = len(set(call.values) - sent)
                    candidates.append(_Candidate(missing, index.has_traffic(record, step), is_stale, age_rank, step))
    return min(candidates).tool_step if candidates else None


def _could_be(call: OpenCall, value: str, wire: WireFacts) -> bool:
    if call.values[:1] != (value,):
        return False
    if wire.seen == "http":  # there is no name to compare, so an argument value must match
        return value != NO_VALUES
    return match_name(normalize_name(call.name), wire.words) is not NameMatch.NONE


def mcp_server_run_id(exchange: Exchange) -> str:
    """Return the run that collects the MCP traffic that no model asked for.

    Each `playhead mcp` process gets its own run. Over HTTP, a server gets one run per hour, because a connection may
    have no session id, and its first request never has one.
    """
    group = str(exchange.started_at.timestamp() // 3600)
    if exchange.request.method == STDIO:
        group = get_header(exchange.request.headers, SESSION_HEADER) or group
    return run_id_in(exchange.labels.project, hash_strings("mcp", exchange.upstream, group).hex()[:16])


# Comparing values


def requested_values(arguments: Any) -> tuple[str, ...]:
    """Return digests of the few longest values in a model's tool call, longest first. The result is never empty."""
    return _digest_longest_values(arguments, _MAX_REQUESTED_VALUES) or (NO_VALUES,)


def sent_values(arguments: Any) -> tuple[str, ...]:
    """Return digests of the values that were really sent to a tool, longest first."""
    return _digest_longest_values(arguments, _MAX_SENT_VALUES)


def http_values(request: Request) -> tuple[str, ...]:
    """Return the `sent_values` of a plain HTTP request's query, path and body."""
    path, _, query = request.path.partition("?")
    segments = [unquote(segment) for segment in path.split("/")]
    values = _walk_values([_form_values(query), segments, _parse_body(request.body)])
    return sent_values([value for value in values if len(value) > 1])  # one character, as in page=1, is no evidence


def _parse_body(body: bytes) -> Any:
    """Parse a body as JSON, or else as a form."""
    if len(body) > _MAX_BODY_BYTES:
        return []
    document = loads_or_none(body)
    if document is None:
        return _form_values(body[:_MAX_FORM_BYTES].decode("utf-8", "replace"))
    return document


def _form_values(form: str) -> list[str]:
    return [value for _, value in parse_qsl(form)]


def _digest_longest_values(arguments: Any, limit: int) -> tuple[str, ...]:
    values = sorted(dict.fromkeys(_walk_values(arguments)), key=len, reverse=True)
    return tuple(hash_strings(value).hex()[:10] for value in values[:limit])


def _walk_values(document: Any) -> Iterator[str]:
    """Yield the strings and numbers in a JSON value, breadth first, as text that ignores case and type."""
    queue = deque([document])
    for _ in range(_MAX_VISITED_NODES):
        if not queue:
            return
        node = queue.popleft()
        if isinstance(node, dict):
            queue.extend(itertools.islice(node.values(), _MAX_VISITED_NODES))
        elif isinstance(node, list):
            queue.extend(node[:_MAX_VISITED_NODES])
        elif isinstance(node, str) and node.strip():
            yield node.strip().casefold()
        elif isinstance(node, int | float) and not isinstance(node, bool):
            yield str(node).removesuffix(".0")


# Comparing names


class NameMatch(enum.IntEnum):
    """How well the name that a model used fits the name that a tool was called by. Higher is better."""

    NONE = 0
    TRUNCATED = 1  # the name that the model used may have been prefixed, then cut to the provider's limit
    PREFIXED = 2  # as `mcp__trip__book` is for `book`
    EXACT = 3


def normalize_name(name: str) -> str:
    """Split a name into lower-case words, each after an underscore: `trip.getWeather` gives `_trip_get_weather`."""
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    return "_" + "_".join(re.findall(r"[^\W_]+", snake_case))


def match_name(requested: str, sent: str) -> NameMatch:
    """Compare the model's name for a tool with the name on the wire. Both must come from `normalize_name`."""
    if requested == sent:
        return NameMatch.EXACT
    if requested.endswith(sent):
        return NameMatch.PREFIXED
    first_word_end = sent.find("_", 1)
    start = sent[:8] if first_word_end == -1 else sent[:first_word_end]
    if len(requested) >= _TRUNCATED_NAME_CHARS and start in requested:
        return NameMatch.TRUNCATED
    return NameMatch.NONE


def count_shared_words(tool_name: str, location: str) -> int:
    """Count the distinctive words of a tool's name that occur in an upstream's name or path. Both must come from
    `normalize_name`.
    """
    words = set(tool_name[1:].split("_")) - _GENERIC_WORDS
    return len(words.intersection(location[1:].split("_")))
