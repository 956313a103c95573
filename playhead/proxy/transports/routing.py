"""Gathers what a decision needs, and has it carried out.

Remembers which target made which reply, for a request that names one by its id.

It is kept in a file too, so that a conversation outlasts a restart and may pass between the proxies of one home.
"""

import asyncio
import contextlib
import functools
import hashlib
import json
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import NamedTuple, TypeVar

from cachetools import LRUCache, TTLCache
from msgspec.structs import replace

from playhead.analysis.digests import named
from playhead.journal.capture import Capture
from playhead.journal.credentials import key_in
from playhead.journal.entries import EventEntry, Sink
from playhead.policy.decision import decide, refusal_text, unmatched
from playhead.policy.routes import Policy, RouteQuery, asked_in, crossed_bound, fingerprint, fingerprints_in, route_for
from playhead.proxy.addressing import for_candidate
from playhead.proxy.forwarder import is_worth_a_thread
from playhead.proxy.run_usage import ResponseReader
from playhead.proxy.settings import Settings
from playhead.proxy.transports.attempts import Attempts, HealthRecord, RetrySchedule
from playhead.proxy.transports.base import DeclinedError, ResponseStream, Transport, UpstreamRequest
from playhead.proxy.transports.concurrency import ConcurrencyLimiter
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Exchange, Fault, Request, header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.routing import Candidate, Decision, Health, TargetHealth
from playhead.schemas.settings import Route
from playhead.wire.encoding import decoded_request
from playhead.wire.requests import PromptReader, Requirements, read_needs, state_ids_in

_MOST_IN_MEMORY = 50_000
_LARGEST_FILE = 8 * 2**20  # some 200,000 ids, and as many again in the one before it


class ResponseOwner(NamedTuple):
    upstream: str
    target: str


class OwnerIndex:
    def __init__(self, path: Path) -> None:
        self._files = path, path.with_suffix(".old")
        self._known: LRUCache[bytes, ResponseOwner] = LRUCache(_MOST_IN_MEMORY)
        self._mutex = threading.Lock()

    async def find(self, id: str) -> ResponseOwner | None:
        with self._mutex:
            known = self._known.get(key := _key(id))
        return known or await asyncio.to_thread(self._search, key)

    def learn(self, exchange: Exchange) -> None:
        if not (exchange.attempts and exchange.response and exchange.response.status == 200):
            return
        holder = ResponseOwner(exchange.attempts[-1].upstream, exchange.attempts[-1].target)
        keys = [_key(id) for id in state_ids_in(exchange.response.body)]
        with self._mutex:
            self._known.update(dict.fromkeys(keys, holder))
        with contextlib.suppress(OSError):  # this process still knows
            self._append(b"".join(b"%b%b\n" % (key, json.dumps(holder).encode()) for key in keys))

    def _append(self, lines: bytes) -> None:
        current, older = self._files
        with open(current, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(lines)
            is_full = file.tell() > _LARGEST_FILE
        if is_full:
            current.replace(older)

    def _search(self, key: bytes) -> ResponseOwner | None:
        for path in self._files:
            with contextlib.suppress(OSError):
                _, found, rest = path.read_bytes().rpartition(key)
                match loads_or_none(rest.partition(b"\n")[0]) if found else None:
                    case [str(upstream), str(target)]:
                        return ResponseOwner(upstream, target)
        return None


def _key(id: str) -> bytes:
    return named(id).hex().encode()


_SHORTEST_FINGERPRINTED = 20  # a shorter key could be guessed from its hash
_MOST_KEYS = 10_000
_WORTH_A_THREAD = 2**17  # reading a megabyte of new messages takes some 50 ms
_MOST_LEFT, _LEFT_SECONDS = 10_000, 90

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class RoutePlan:
    api: Api
    route: Route
    decision: Decision
    asked: RouteQuery
    needs: Requirements
    plain: bytes  # the body without its content-encoding


class _Read(NamedTuple):
    asked: RouteQuery
    route: Route | None
    needs: Requirements
    plain: bytes


class _PerThread(threading.local):
    """A reader's cache has no lock."""

    def __init__(self) -> None:
        self.reader = PromptReader()


class Router:
    """`tags` are those of every call, as `run` has them."""

    def __init__(
        self, holders: OwnerIndex, read_back: ResponseReader, slots: ConcurrencyLimiter, tags: Mapping[str, str]
    ) -> None:
        self.holders = holders
        self._read_back = read_back
        self._slots = slots
        self._tags = tags
        self._per_thread = _PerThread()
        self._records: defaultdict[tuple[str, str], HealthRecord] = defaultdict(HealthRecord)
        self._by_key: LRUCache[tuple[str, str, str], HealthRecord] = LRUCache(_MOST_KEYS)
        # What is left of the budget of a call whose client timed out. Its SDK's retry goes on with that.
        self._left: TTLCache[bytes, RetrySchedule] = TTLCache(_MOST_LEFT, _LEFT_SECONDS)
        self._noted: tuple[str, date] | None = None

    async def plan(
        self, settings: Settings, api: Api | None, exchange: Exchange
    ) -> tuple[Decision, RoutePlan | Fault | None]:
        """With a fault, the call is refused. With neither that nor a plan, it goes as it is."""
        policy, sent = settings.policy, exchange.request
        assert policy

        def read() -> _Read:
            request = decoded_request(sent, settings.config.proxy.max_body_bytes)
            asked = asked_in(replace(exchange, request=request), api, self._tags, _fingerprint(policy, sent))
            route = route_for(policy.routes, asked)
            needs = (
                read_needs(self._per_thread.reader, api, request)
                if api and route and asked.is_readable
                else Requirements()
            )
            return _Read(asked, route, needs, request.body)

        is_large = is_worth_a_thread(sent) or len(sent.body) > _WORTH_A_THREAD
        asked, route, needs, plain = await _aside(read, is_large)
        if not (api and route):
            decision, bound = unmatched(policy, asked), crossed_bound(policy, asked)
            return (replace(decision, reason=bound), Fault("no_candidate", bound)) if bound else (decision, None)
        decision = decide(policy, route, asked, needs, await self._health(settings, route, needs, asked, sent))
        return decision, RoutePlan(api, route, decision, asked, needs, plain)

    def note_policy(self, policy: Policy, exchange: Exchange, sink: Sink) -> None:
        if self._noted != (used := (policy.version, exchange.started_at.date())):
            self._noted = used
            sink.append(EventEntry(policy.written.for_day_of(exchange.started_at)))

    async def answer(
        self, settings: Settings, plan: RoutePlan, source: Transport, capture: Capture, call: UpstreamRequest
    ) -> ResponseStream:
        """`call` is as the caller sent it."""
        if not plan.decision.order:
            raise DeclinedError(400, Fault("no_candidate", refusal_text(plan.decision)))
        sent, api = call.request, plan.api

        async def address(candidate: Candidate) -> UpstreamRequest:
            work = functools.partial(for_candidate, settings, call.upstream, api, sent, plan.plain, candidate)
            return await _aside(work, is_worth_a_thread(sent))

        is_retry = self._left and (header(sent.headers, "x-stainless-retry-count") or "0") != "0"
        budget = self._left.pop(_digest(plan, call), None) if is_retry else None
        attempts = Attempts(
            api=api,
            streams=plan.needs.streams,
            budget=budget or RetrySchedule(plan.route, plan.decision.order),
            settings=settings,
            source=source,
            slots=self._slots,
            capture=capture,
            address=address,
            record_of=lambda candidate: self._records[candidate.upstream, candidate.model],
            own_record_of=lambda one: self._own_record(settings, one.upstream, one.model, plan.asked, sent),
        )
        try:
            answer = await attempts.answer()
        except asyncio.CancelledError:
            self._left[_digest(plan, call)] = attempts.budget
            raise
        if (last := attempts.budget.candidate) and last.upstream != call.upstream:
            # A client would follow a redirect with its own key.
            answer.headers = [pair for pair in answer.headers if pair[0].lower() != b"location"]
        return answer

    def _own_record(
        self, settings: Settings, upstream: str, model: str, asked: RouteQuery, sent: Request
    ) -> HealthRecord:
        is_the_callers = upstream == asked.upstream and upstream not in settings.keys
        return self._by_key.setdefault(
            (upstream, model, fingerprint(key_in(sent) or "") * is_the_callers), HealthRecord()
        )

    async def _health(
        self, settings: Settings, route: Route, needs: Requirements, asked: RouteQuery, sent: Request
    ) -> Health:
        holder = None
        if needs.state:
            await self._read_back.caught_up()
            holder = await self.holders.find(needs.state[1])
        targets, models = {}, {name: settings.config.models[name] for name in route.candidates}
        for name, model in models.items():
            standing = self._records[model.upstream, model.name].standing(needs.streams)
            own = self._own_record(settings, model.upstream, model.name, asked, sent).standing(needs.streams)
            standing = replace(standing, resting=standing.resting or own.resting)
            if (standing := standing if route.pick == "fastest" else TargetHealth(standing.resting)) != TargetHealth():
                targets[name] = standing
        return Health(targets, settings.keyless, *(holder or ()))


async def _aside(work: Callable[[], _Result], is_large: bool) -> _Result:
    return await asyncio.to_thread(work) if is_large else work()


def _fingerprint(policy: Policy, request: Request) -> str | None:
    if not (key := key_in(request)):
        return None
    found = fingerprint(key)
    is_named = any(found in fingerprints_in(route.when) for route in policy.routes)
    return found if len(key) >= _SHORTEST_FINGERPRINTED or is_named else None


def _digest(plan: RoutePlan, call: UpstreamRequest) -> bytes:
    whose = repr((plan.decision.policy, plan.route.name, call.upstream, call.request.path, key_in(call.request)))
    digest = hashlib.sha256(repr((whose, plan.asked.labels)).encode())
    digest.update(call.request.body)
    return digest.digest()
