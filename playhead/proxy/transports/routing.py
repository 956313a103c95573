"""The transport that chooses where a call goes: along a route, or straight to the upstream that the caller named.

The choice itself is made by `playhead.policy`, which does no I/O. This module gathers the inputs and acts on the
decision.
"""

import asyncio
import contextlib
import functools
import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import NamedTuple, TypeVar

from cachetools import LRUCache, TTLCache
from msgspec.structs import replace

from playhead.analysis.digests import hash_strings
from playhead.journal.credentials import find_api_key
from playhead.journal.entries import EventEntry
from playhead.policy.decision import decide, format_refusal, unrouted_decision
from playhead.policy.routes import (
    Policy,
    RouteQuery,
    build_query,
    find_route,
    find_violation,
    fingerprint,
    listed_fingerprints,
    sends_data_to_provider,
)
from playhead.policy.translation import TranslatableRequest, TranslatedHistories, read_translatable_request
from playhead.proxy.addressing import build_direct_request
from playhead.proxy.forwarder import is_large
from playhead.proxy.run_commands import private_opener
from playhead.proxy.run_usage import ResponseReader
from playhead.proxy.settings import Settings
from playhead.proxy.transports.attempts import AttemptCall, AttemptRunner, CandidateHealth
from playhead.proxy.transports.base import (
    DecliningResponder,
    PreparedCall,
    ResponseStream,
    Transport,
    WrappingTransport,
    remove_header,
)
from playhead.proxy.transports.concurrency import ConcurrencyLimiter
from playhead.proxy.transports.retries import HealthRecord, RetrySchedule
from playhead.proxy.transports.route_translation import RouteTranslator
from playhead.schemas.exchange import Exchange, Fault, Request, get_header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.messages import Api
from playhead.schemas.projects import DEFAULT_PROJECT
from playhead.schemas.routing import Candidate, Decision, Health, TargetHealth
from playhead.schemas.settings import Route
from playhead.wire.encoding import decode_request
from playhead.wire.requests import PromptReader, Requirements, find_state_ids, read_requirements

_Result = TypeVar("_Result")

_PARSE_IN_THREAD_BYTES = 2**17  # Parsing a megabyte of new messages takes about 50 ms.
_MIN_FINGERPRINTED_KEY_LENGTH = 20  # A shorter key could be guessed from its hash.
_MAX_TRACKED_KEYS = 10_000
_MAX_PAUSED_SCHEDULES = 10_000
_PAUSED_SCHEDULE_SECONDS = 90
_MAX_OWNERS_IN_MEMORY = 50_000
_MAX_OWNER_FILE_BYTES = 8 * 2**20  # That is about 200,000 ids. The file before it is kept too.


class RoutingTransport(WrappingTransport):
    """Sends a call to its responder if it has one, and otherwise on to `inner`.

    A call that matches a route gets a responder that tries the route's candidates. Those attempts go straight to
    `upstream`, since each takes its own concurrency slot.
    """

    def __init__(self, inner: Transport, upstream: Transport, router: "Router") -> None:
        super().__init__(inner)
        self._upstream = upstream
        self._router = router

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        if call.responder or call.is_reported:
            return call
        call = await self.inner.prepare(call)
        policy = call.settings.policy
        if policy and _can_be_routed(call):
            call = await self._router.route(call, policy, self._upstream)
        if call.responder:
            return call
        return address_directly(call)

    async def send(self, call: PreparedCall) -> ResponseStream:
        if call.responder:
            return await call.responder.send(call)
        return await self.inner.send(call)


def _can_be_routed(call: PreparedCall) -> bool:
    if call.is_listening:
        return False
    return call.api is not None or sends_data_to_provider(call.settings.config, call.exchange)


def address_directly(call: PreparedCall) -> PreparedCall:
    """Prepare a call for the upstream that its caller named."""
    outgoing = build_direct_request(call.settings, call.outgoing.upstream, call.api, call.request)
    if outgoing.usage_added:
        return replace(call, outgoing=outgoing, exchange=replace(call.exchange, usage_added=True))
    return replace(call, outgoing=outgoing)


class _ParsedRequest(NamedTuple):
    """What routing reads from a request."""

    query: RouteQuery
    route: Route | None
    requirements: Requirements
    plain_body: bytes
    """The body without its content-encoding."""
    translatable: TranslatableRequest | None = None
    """Set if the route may translate the call."""


@dataclass(frozen=True)
class RoutePlan:
    """The responder of a routed call."""

    router: "Router"
    upstream: Transport
    api: Api
    route: Route
    decision: Decision
    parsed: _ParsedRequest

    async def send(self, call: PreparedCall) -> ResponseStream:
        return await self.router.run_attempts(self, call)


class _ThreadReader(threading.local):
    """A `PromptReader` for each thread, since its cache has no lock."""

    def __init__(self) -> None:
        self.reader = PromptReader()


class Router:
    """Routes calls, and keeps the health of their targets. `tags` are tags that every call has, as under `run`."""

    def __init__(
        self, owners: "OwnerIndex", responses: ResponseReader, slots: ConcurrencyLimiter, tags: Mapping[str, str]
    ) -> None:
        self._owners = owners
        self._responses = responses
        self._slots = slots
        self._tags = tags
        # One for each project, since a translator keeps the histories and the thinking of its callers.
        self._translators: defaultdict[str, RouteTranslator] = defaultdict(RouteTranslator)
        self._per_thread = _ThreadReader()
        self._health: defaultdict[tuple[str, str], HealthRecord] = defaultdict(HealthRecord)
        self._health_by_key: LRUCache[tuple[str, str, str], HealthRecord] = LRUCache(_MAX_TRACKED_KEYS)
        # The schedules of calls whose client timed out. If its SDK retries, the retry gets the attempts that are left.
        self._paused: TTLCache[bytes, RetrySchedule] = TTLCache(_MAX_PAUSED_SCHEDULES, _PAUSED_SCHEDULE_SECONDS)
        self._recorded_policy: tuple[str, date] | None = None

    async def route(self, call: PreparedCall, policy: Policy, upstream: Transport) -> PreparedCall:
        """Put the decision on the call's record. If the call is routed or refused, also give it a responder."""
        histories = self._translators[call.exchange.labels.project].histories
        parsed = await _run(functools.partial(self._parse, call, policy, histories), _is_slow_to_parse(call.request))
        self._record_policy(call, policy)
        if not call.api or not parsed.route:
            return _without_route(call, policy, parsed.query)

        health = await self._snapshot_health(call, parsed.route, parsed)
        trials = parsed.translatable.trials if parsed.translatable else None
        decision = decide(policy, parsed.route, parsed.query, parsed.requirements, health, trials)
        call = replace(call, exchange=replace(call.exchange, decision=decision))
        if not decision.ranked_candidates:
            return replace(call, responder=DecliningResponder(Fault("no_candidate", format_refusal(decision))))
        if parsed.requirements.leaves_state:
            call = replace(call, sink=self._responses.watch(call.sink, on_response=self._owners.add))
        assert call.api
        return replace(call, responder=RoutePlan(self, upstream, call.api, parsed.route, decision, parsed))

    async def run_attempts(self, plan: RoutePlan, call: PreparedCall) -> ResponseStream:
        """Try the candidates of a routed call, and return the response for the client."""
        named_upstream = call.outgoing.upstream
        translator = self._translators[call.exchange.labels.project]

        async def build_call(candidate: Candidate) -> AttemptCall:
            parsed = plan.parsed
            if parsed.translatable:
                build = translator.plan_attempt(call, parsed.translatable, parsed.plain_body, candidate)
                return await _run(build, _is_slow_to_parse(call.request))
            build = functools.partial(AttemptCall.in_callers_api, call, plan.api, parsed.plain_body, candidate)
            return await _run(build, is_large(call.request))

        def health_of(candidate: Candidate) -> CandidateHealth:
            return self._health_of(candidate.upstream, candidate.model, call.settings, call.request, plan.parsed.query)

        schedule = self._resume_schedule(plan, call) or RetrySchedule(plan.route, plan.decision.ranked_candidates)
        runner = AttemptRunner(
            is_stream=plan.parsed.requirements.streams,
            schedule=schedule,
            upstream=plan.upstream,
            slots=self._slots,
            build_call=build_call,
            health_of=health_of,
        )
        try:
            response = await runner.run()
        except asyncio.CancelledError:
            self._paused[_call_digest(plan, call)] = schedule
            raise
        if schedule.candidate and schedule.candidate.upstream != named_upstream:
            remove_header(response, b"location")  # The client would follow a redirect, and take its own key along.
        return response

    def _parse(self, call: PreparedCall, policy: Policy, histories: TranslatedHistories) -> _ParsedRequest:
        request = decode_request(call.request, call.settings.config.proxy.max_body_bytes)
        key_fingerprint = _key_fingerprint(policy, call.request)
        query = build_query(replace(call.exchange, request=request), call.api, self._tags, key_fingerprint)
        route = find_route(policy.routes, query)
        if not call.api or not route or not query.is_readable:
            return _ParsedRequest(query, route, Requirements(), request.body)
        reader = self._per_thread.reader
        translatable = read_translatable_request(policy, route, query, request, reader, histories)
        if translatable:
            return _ParsedRequest(query, route, translatable.requirements, request.body, translatable)
        return _ParsedRequest(query, route, read_requirements(reader, call.api, request), request.body)

    def _record_policy(self, call: PreparedCall, policy: Policy) -> None:
        """Journal the policy's text once a day, since the store expires its data by the day."""
        started_at = call.exchange.started_at
        version_and_day = (policy.version, started_at.date())
        if version_and_day != self._recorded_policy:
            self._recorded_policy = version_and_day
            call.sink.append(EventEntry(policy.document.as_daily_event(started_at)))

    def _resume_schedule(self, plan: RoutePlan, call: PreparedCall) -> RetrySchedule | None:
        """Return what is left of an earlier schedule, if an SDK is retrying a call that timed out."""
        retry_count = get_header(call.request.headers, "x-stainless-retry-count") or "0"
        if not self._paused or retry_count == "0":
            return None
        return self._paused.pop(_call_digest(plan, call), None)

    def _health_of(
        self, upstream: str, model: str, settings: Settings, request: Request, query: RouteQuery
    ) -> CandidateHealth:
        key_fingerprint = ""
        uses_callers_key = upstream == query.upstream and upstream not in settings.keys
        if uses_callers_key:
            key_fingerprint = fingerprint(find_api_key(request) or "")
        for_key = self._health_by_key.setdefault((upstream, model, key_fingerprint), HealthRecord())
        return CandidateHealth(self._health[upstream, model], for_key)

    async def _snapshot_health(self, call: PreparedCall, route: Route, parsed: _ParsedRequest) -> Health:
        """Gather the state that the decision depends on. It is recorded, so that the decision can be repeated."""
        owner = None
        if parsed.requirements.state:
            await self._responses.catch_up()
            owner = await self._owners.find(parsed.requirements.state[1], call.exchange.labels.project)

        targets = {}
        is_stream = parsed.requirements.streams
        for name in route.candidates:
            model = call.settings.config.models[name]
            records = self._health_of(model.upstream, model.name, call.settings, call.request, parsed.query)
            snapshot = records.shared.snapshot(is_stream)
            resting = snapshot.resting or records.for_key.snapshot(is_stream).resting
            if route.pick != "fastest":  # No other pick looks at latencies.
                snapshot = TargetHealth()
            snapshot = replace(snapshot, resting=resting)
            if snapshot != TargetHealth():
                targets[name] = snapshot

        if owner:
            return Health(targets, call.settings.keyless, owner.upstream, owner.target)
        return Health(targets, call.settings.keyless)


def _without_route(call: PreparedCall, policy: Policy, query: RouteQuery) -> PreparedCall:
    """Pass on a call that matches no route unchanged, unless that would cross a route's data boundary."""
    decision = unrouted_decision(policy, query)
    refusal = find_violation(policy, query)
    if refusal:
        decision = replace(decision, reason=refusal)
        call = replace(call, responder=DecliningResponder(Fault("no_candidate", refusal)))
    return replace(call, exchange=replace(call.exchange, decision=decision))


def _is_slow_to_parse(request: Request) -> bool:
    return is_large(request) or len(request.body) > _PARSE_IN_THREAD_BYTES


async def _run(work: Callable[[], _Result], in_thread: bool) -> _Result:
    if in_thread:
        return await asyncio.to_thread(work)
    return work()


def _key_fingerprint(policy: Policy, request: Request) -> str | None:
    """Return the fingerprint of the caller's key, if it is safe to record or a route names it anyway."""
    key = find_api_key(request)
    if not key:
        return None
    key_fingerprint = fingerprint(key)
    if len(key) >= _MIN_FINGERPRINTED_KEY_LENGTH:
        return key_fingerprint
    if any(key_fingerprint in listed_fingerprints(route.when) for route in policy.routes):
        return key_fingerprint
    return None


def _call_digest(plan: RoutePlan, call: PreparedCall) -> bytes:
    """Return a hash that is the same for a call and its retry. It is kept only in memory."""
    request = call.request
    route = (plan.decision.policy, plan.route.name)
    caller = (call.outgoing.upstream, request.path, find_api_key(request), plan.parsed.query.labels)
    digest = hashlib.sha256(repr((route, caller)).encode())
    digest.update(request.body)
    return digest.digest()


class ResponseOwner(NamedTuple):
    """The target that made a response, and whose provider has stored it."""

    upstream: str
    target: str


class OwnerIndex:
    """Remembers which target made each stored response, so that follow-up requests go to the same target.

    The index is also kept in a file, so that a conversation survives a restart and can pass between the proxies of one
    home.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._previous_path = path.with_suffix(".old")
        self._cache: LRUCache[bytes, ResponseOwner] = LRUCache(_MAX_OWNERS_IN_MEMORY)
        self._lock = threading.Lock()

    async def find(self, response_id: str, project: str) -> ResponseOwner | None:
        """Return the owner of a response that this project has received."""
        key = _owner_key(response_id, project)
        with self._lock:
            owner = self._cache.get(key)
        return owner or await asyncio.to_thread(self._search_files, key)

    def add(self, exchange: Exchange) -> None:
        """Note the owner of each id in a routed call's response."""
        if not exchange.attempts or not exchange.response or exchange.response.status != 200:
            return
        attempt = exchange.attempts[-1]
        owner = ResponseOwner(attempt.upstream, attempt.target)
        keys = [
            _owner_key(response_id, exchange.labels.project) for response_id in find_state_ids(exchange.response.body)
        ]
        with self._lock:
            self._cache.update(dict.fromkeys(keys, owner))
        with contextlib.suppress(OSError):  # This process still knows the owner.
            self._append(b"".join(b"%b%b\n" % (key, json.dumps(owner).encode()) for key in keys))

    def _append(self, lines: bytes) -> None:
        with open(self._path, "ab", buffering=0, opener=private_opener) as file:
            file.write(lines)
            is_full = file.tell() > _MAX_OWNER_FILE_BYTES
        if is_full:
            self._path.replace(self._previous_path)

    def _search_files(self, key: bytes) -> ResponseOwner | None:
        for path in (self._path, self._previous_path):
            try:
                _, found_key, rest = path.read_bytes().rpartition(key)
            except OSError:
                continue
            if not found_key:
                continue
            match loads_or_none(rest.partition(b"\n")[0]):
                case [str(upstream), str(target)]:
                    return ResponseOwner(upstream, target)
        return None


def _owner_key(response_id: str, project: str) -> bytes:
    if project == DEFAULT_PROJECT:
        return hash_strings(response_id).hex().encode()
    return hashlib.blake2b(hash_strings(response_id), digest_size=10, key=project.encode()).hexdigest().encode()
