"""Finds the proxied calls that spans may report."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta

from cachetools import LRUCache

from playhead.analysis.linking import clues, duplicates
from playhead.analysis.linking.duplicates import MAX_CLOCK_DIFFERENCE, ProxiedCall
from playhead.analysis.reading.responses import read_response
from playhead.schemas.exchange import Exchange
from playhead.schemas.readings import Reading
from playhead.schemas.spans import CallDigest, Span
from playhead.store import spans as span_table
from playhead.store.database import Database
from playhead.store.spans import Period

_MAX_CACHED_CALLS = 20_000


class DuplicateCandidates:
    """Some proxied calls, indexed by time and by the ids of their responses."""

    def __init__(self, calls: Iterable[ProxiedCall]) -> None:
        self._by_time = sorted(calls, key=lambda call: call.started_at)
        self._by_id: defaultdict[str, list[ProxiedCall]] = defaultdict(list)
        for call in self._by_time:
            if call.digest.id:
                self._by_id[call.digest.id].append(call)

    def rank(self, span: Span, runs: Collection[str] | None) -> list[ProxiedCall]:
        """List the calls that a span may report, best first. `runs` are those of its trace, or None for any run."""
        if span.call and span.call.id in self._by_id:
            return duplicates.rank_proxied_duplicates(span, self._by_id[span.call.id], runs)
        [(start, end)] = periods_with_margin([span], MAX_CLOCK_DIFFERENCE)
        first = bisect.bisect_left(self._by_time, start, key=lambda call: call.started_at)
        last = bisect.bisect_right(self._by_time, end, key=lambda call: call.started_at)
        return duplicates.rank_proxied_duplicates(span, self._by_time[first:last], runs)


class ProxiedCalls:
    """Describes proxied calls, and remembers the recent ones, since the batches of a whole minute may ask for each."""

    def __init__(self) -> None:
        self._cache: LRUCache[str, ProxiedCall | None] = LRUCache(_MAX_CACHED_CALLS)

    def describe(self, calls: Iterable[tuple[Reading, Exchange]]) -> list[ProxiedCall]:
        """Describe the calls that an agent's spans may report. A replay's calls only repeat those, and are left out."""
        described = []
        for reading, exchange in calls:
            step = reading.step
            call = None
            if not exchange.replayed and not exchange.swapped:
                trace = clues.find_trace_id(exchange.request.headers)
                digest = digest_exchange(reading, exchange)
                call = ProxiedCall(step.id, step.run, step.kind, step.started_at, step.ended_at, trace, digest)
                described.append(call)
            self._cache[step.id] = call
        return described

    def find_near(self, database: Database, spans: Sequence[Span]) -> list[ProxiedCall]:
        """Return the stored calls whose time and output tokens fit any of these spans."""
        tokens = {span.call.output_tokens for span in spans if span.call}
        if any(span.call and span.call.id for span in spans):  # An id finds its call however the tokens were counted.
            tokens.add(None)
        known = []
        unknown = []
        for run, step in span_table.find_proxied_steps(
            database, periods_with_margin(spans, MAX_CLOCK_DIFFERENCE), tokens
        ):
            if step not in self._cache:
                unknown.append((run, step))
            elif call := self._cache[step]:
                known.append(call._replace(run=run))  # Its run may have been merged into another.
        return known + self.describe(span_table.get_answered_calls(database, unknown))


def digest_exchange(reading: Reading, exchange: Exchange) -> CallDigest:
    return duplicates.digest_call(reading, read_response(reading.step.api, exchange).id)


def periods_with_margin(items: Iterable[Span | ProxiedCall], margin: timedelta) -> list[Period]:
    """Return the period of each span or call, with a margin at both ends."""
    return [(item.started_at - margin, item.ended_at + margin) for item in items]
