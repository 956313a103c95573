"""Shows where recorded calls would go under another policy, without sending anything.

Each call is decided again with the health that was recorded with it. A model that was down for a call is assumed to
be down for it again.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.pricing import estimate_cost, has_token_counts, total_call_cost
from playhead.analysis.reading.responses import read_response
from playhead.analysis.runs import step_numbers
from playhead.formats.recording import Recording
from playhead.policy.decision import decide, unrouted_decision
from playhead.policy.routes import Policy, RouteQuery, build_query, find_route, find_violation
from playhead.policy.translation import TranslatableRequest, TranslatedHistories, read_translatable_request
from playhead.schemas.events import Started
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Api
from playhead.schemas.routing import Candidate, Decision, Health, RequestChange
from playhead.schemas.settings import Config, Route
from playhead.wire.errors import is_retryable
from playhead.wire.neutral import ModelResponse
from playhead.wire.providers.registry import detect_api
from playhead.wire.requests import PromptReader, Requirements, find_state_ids, read_requirements

_UNKNOWN_KEY_NOTE = (
    "A route matches on the caller's key, but some calls were recorded without the key's fingerprint. "
    "The route takes none of those calls here."
)
_UNKNOWN_LATENCY_NOTE = (
    "A route picks the fastest candidate, but some calls were recorded without the candidates' latency. "
    "The choices for those calls are guesses."
)

_ModelAddress = tuple[str, str | None]  # an upstream and a model's name there


class Destination(Struct, frozen=True):
    """Where a call goes."""

    rule: str | None = None
    """The name of the route that takes the call. It is null if no route takes the call."""
    target: str | None = None
    """The chosen candidate, by its name under `[models]`. It is null if no route chose one."""
    upstream: str | None = None
    """The upstream that gets the call. It is null if the call is refused."""
    model: str | None = None
    """The model's name at that upstream."""
    output_limit: int | None = None
    """The tokens to which the request's output limit is lowered. It is null if the limit stays."""
    cost_usd: float | None = None
    """The call's cost in US dollars. For the new destination it is an estimate for the same tokens, none of them
    cached. It is null if the call does not move, or if the price or the usage is unknown."""
    api: str | None = None
    """The API into which the call is translated. It is null if the call keeps its own."""
    changes: tuple[RequestChange, ...] = ()
    """What the translation adapts or drops."""

    def differs_from(self, other: "Destination") -> bool:
        """Whether the call would be sent differently. The names of routes and targets do not count."""
        if self.upstream != other.upstream or self.model != other.model:
            return True
        return self.output_limit != other.output_limit or self.api != other.api


class PreviewedCall(Struct, frozen=True, kw_only=True):
    """One recorded model call, with where it went and where it would go."""

    run: str
    """The id of its run."""
    step: str
    """The id of its step."""
    n: int
    """The step's number within the run."""
    changed: bool
    """Whether the call would get another upstream, model, API or output limit."""
    before: Destination
    """Where it went."""
    after: Destination
    """Where it would go."""
    reason: str
    """Why it would go there."""
    candidates: tuple[Candidate, ...]
    """The route's candidates, each with its rank or the reason why it is ruled out."""


class RoutePreview(Struct, frozen=True, kw_only=True):
    """Where recorded calls would go under a policy, as printed by `playhead route --json`."""

    policy: str | None
    """The policy's version. It is null if the settings have no routes."""
    total: int
    """How many model calls were looked at."""
    changed: int
    """How many of those calls would be sent differently."""
    calls: list[PreviewedCall]
    """Every call that was looked at."""
    notes: list[str]
    """Warnings about what the recordings do not show."""


def preview_routes(config: Config, recordings: Iterable[Recording]) -> RoutePreview:
    """Decide the model calls of some runs again, under the routes in `config`."""
    previewer = _Previewer(config)
    calls: list[PreviewedCall] = []
    for recording in recordings:
        calls += previewer.preview_run(recording)
    return RoutePreview(
        policy=previewer.policy.version if config.routes else None,
        total=len(calls),
        changed=sum(1 for call in calls if call.changed),
        calls=calls,
        notes=list(previewer.notes),
    )


class _Previewer:
    """Decides recorded calls again, and notes where it has to guess."""

    def __init__(self, config: Config) -> None:
        self.policy = Policy.from_config(config)
        self.notes: dict[str, None] = {}  # an ordered set
        self._config = config
        self._reader = PromptReader()
        self._histories = TranslatedHistories()
        # By id in this run's responses, the destination that would store it.
        self._state_holders: dict[str, Destination] = {}

    def preview_run(self, recording: Recording) -> Iterator[PreviewedCall]:
        """Preview a run's model calls.

        Skip the calls that came from a replay, and those refused at a limit or a stop.
        """
        started = Started.find_latest(recording.events)
        run_tags = started.tags if started else {}
        numbers = step_numbers(recording)
        self._state_holders.clear()
        for exchange in recording.exchanges():
            api = detect_api(exchange.request)
            if api and not (exchange.refused or exchange.replayed or exchange.swapped):
                yield self._preview_call(exchange, api, recording.run, run_tags, numbers[exchange.id])

    def _preview_call(
        self, exchange: Exchange, api: Api, run_id: str, run_tags: Mapping[str, str], number: int
    ) -> PreviewedCall:
        key = exchange.decision.key if exchange.decision else None
        query = build_query(exchange, api, run_tags, key)
        route = find_route(self.policy.routes, query)
        translatable = None
        if route:
            arguments = (self.policy, route, query, exchange.request, self._reader, self._histories)
            translatable = read_translatable_request(*arguments)
        requirements = Requirements()
        if translatable:
            requirements = translatable.requirements
        elif query.is_readable:
            requirements = read_requirements(self._reader, api, exchange.request)
        decision = self._decide(route, query, requirements, exchange.decision, translatable)

        before = _recorded_destination(exchange, query)
        after, reason = _previewed_destination(decision, query, _failed_models(exchange, query))
        if translatable and after.target in translatable.trials:
            after = replace(after, changes=translatable.trials[after.target].changes)
            if exchange.response:
                self._histories.learn(api, translatable.body, exchange.response.body)
        if requirements.leaves_state and exchange.response:
            self._state_holders |= dict.fromkeys(find_state_ids(exchange.response.body), after)
        is_changed = after.differs_from(before)
        if is_changed:
            response = read_response(api, exchange)
            cost = total_call_cost(exchange, api, query.model, response, self._config.prices)
            before = replace(before, cost_usd=cost)
            after = replace(after, cost_usd=self._estimate_cost(after, exchange, api, response))
        return PreviewedCall(
            run=run_id,
            step=exchange.id,
            n=number,
            changed=is_changed,
            before=before,
            after=after,
            reason=reason,
            candidates=decision.candidates,
        )

    def _decide(
        self,
        route: Route | None,
        query: RouteQuery,
        requirements: Requirements,
        recorded: Decision | None,
        translatable: TranslatableRequest | None,
    ) -> Decision:
        if not recorded and self._depends_on_key(route, query):
            self.notes[_UNKNOWN_KEY_NOTE] = None
        if not route:
            decision = unrouted_decision(self.policy, query)
            if violation := find_violation(self.policy, query):
                return replace(decision, rule="", reason=violation)  # An empty rule: refused, and taken by no route.
            return decision
        health = self._restore_health(requirements, recorded)
        if route.pick == "fastest" and not health.targets.keys() >= set(route.candidates):
            self.notes[_UNKNOWN_LATENCY_NOTE] = None
        trials = translatable.trials if translatable else None
        return decide(self.policy, route, query, requirements, health, trials)

    def _depends_on_key(self, route: Route | None, query: RouteQuery) -> bool:
        """Whether a route other than `route` would take the call, if the call had the right key."""
        keyless_routes = [replace(other, when=replace(other.when, key=None)) for other in self.policy.routes]
        first_match = find_route(keyless_routes, query)
        if first_match is None:
            return False
        return route is None or route.name != first_match.name

    def _restore_health(self, requirements: Requirements, recorded: Decision | None) -> Health:
        health = Health()
        if recorded:
            health = self._rename_targets(recorded)
        if requirements.state and requirements.state.id in self._state_holders:
            holder = self._state_holders[requirements.state.id]
            return replace(health, holder=holder.upstream, maker=holder.target)
        return health

    def _rename_targets(self, recorded: Decision) -> Health:
        """Carry the recorded health over to this policy, which may have other names for the same models."""
        by_address = {
            (candidate.upstream, candidate.model): recorded.health.targets[candidate.target]
            for candidate in recorded.candidates
            if candidate.target in recorded.health.targets
        }
        targets = {
            name: by_address[model.upstream, model.name]
            for name, model in self.policy.models.items()
            if (model.upstream, model.name) in by_address
        }
        return replace(recorded.health, targets=targets)

    def _estimate_cost(
        self, destination: Destination, exchange: Exchange, api: Api, response: ModelResponse
    ) -> float | None:
        """Price the same tokens at another destination, assuming that none of the tokens are cached there."""
        if not destination.model or not has_token_counts(api, response.usage):
            return None
        upstream = self._config.upstreams.get(destination.upstream or "")
        url = upstream.url if upstream else exchange.url
        usage = replace(response.usage, cached_tokens=None)
        return estimate_cost(
            self._config.prices, url, exchange.started_at, destination.api or api, destination.model, usage
        )


def _to_destination(rule: str, candidate: Candidate) -> Destination:
    return Destination(
        rule, candidate.target, candidate.upstream, candidate.model, candidate.output_limit, api=candidate.api
    )


def _recorded_destination(exchange: Exchange, query: RouteQuery) -> Destination:
    """Return where a call went in its last attempt."""
    decision = exchange.decision
    if not decision or not decision.rule:
        return Destination(upstream=query.upstream, model=query.model)
    last_target = exchange.attempts[-1].target if exchange.attempts else None
    for candidate in decision.ranked_candidates:
        if last_target in (None, candidate.target):
            changes = exchange.attempts[-1].changes if exchange.attempts else ()
            return replace(_to_destination(decision.rule, candidate), changes=changes)
    return Destination(decision.rule)


def _failed_models(exchange: Exchange, query: RouteQuery) -> set[_ModelAddress]:
    """List the models that were down for this call."""
    tried = [(attempt.upstream, attempt.model or query.model) for attempt in exchange.attempts]
    if not tried:
        tried = [(query.upstream, query.model)]
    if exchange.response and is_retryable(exchange.response.status):
        return set(tried)
    return set(tried) - {tried[-1]}


def _previewed_destination(
    decision: Decision, query: RouteQuery, failed: set[_ModelAddress]
) -> tuple[Destination, str]:
    """Return where a call would end up after its fallbacks, and why."""
    if decision.rule is None:
        return Destination(upstream=query.upstream, model=query.model), "no route matches, so the call goes as it is"
    ranked = decision.ranked_candidates
    if not ranked:
        return Destination(decision.rule or None), decision.reason
    final = next((candidate for candidate in ranked if (candidate.upstream, candidate.model) not in failed), ranked[-1])
    reason = decision.reason
    if final is not ranked[0]:
        reason += f"; '{ranked[0].target}' failed in the recording, so it falls back to '{final.target}'"
    return _to_destination(decision.rule, final), reason
