"""Where recorded calls would go under another policy. Nothing is sent."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.pricing import estimate_cost, has_token_counts, total_call_cost
from playhead.analysis.reading.replies import read_response
from playhead.analysis.runs import step_numbers
from playhead.formats.recording import Recording
from playhead.policy.decision import decide, unmatched
from playhead.policy.routes import Policy, RouteQuery, asked_in, crossed_bound, route_for
from playhead.schemas.apis import Api
from playhead.schemas.events import Started
from playhead.schemas.exchange import Exchange
from playhead.schemas.routing import Candidate, Decision, Health
from playhead.schemas.settings import Config
from playhead.wire.errors import is_retryable
from playhead.wire.providers.registry import detect_api
from playhead.wire.requests import PromptReader, Requirements, find_state_ids, read_requirements

_NO_KEY = (
    "A route matches on the caller's key, whose fingerprint was not recorded for some calls. It took none of them."
)
_NO_LATENCY = "A route picks the fastest, and some calls have no record of its candidates' latency. Those are guesses."


class Destination(Struct, frozen=True):
    """With no upstream, the call is refused."""

    rule: str | None = None
    target: str | None = None
    upstream: str | None = None
    model: str | None = None
    output_limit: int | None = None
    cost_usd: float | None = None

    @property
    def address(self) -> tuple[str | None, str | None, int | None]:
        return self.upstream, self.model, self.output_limit


class PreviewedCall(Struct, frozen=True, kw_only=True):
    run: str
    step: str
    n: int
    changed: bool
    before: Destination
    after: Destination
    reason: str
    candidates: tuple[Candidate, ...]


class RoutePreview(Struct, frozen=True, kw_only=True):
    policy: str | None
    total: int
    changed: int
    calls: list[PreviewedCall]
    notes: list[str]


def rehearse(config: Config, recordings: Iterable[Recording]) -> RoutePreview:
    stage = _Stage(config)
    calls = [call for recording in recordings for call in stage.calls_of(recording)]
    return RoutePreview(
        policy=stage.policy.version if config.routes else None,
        total=len(calls),
        changed=sum(call.changed for call in calls),
        calls=calls,
        notes=list(stage.notes),
    )


class _Stage:
    def __init__(self, config: Config) -> None:
        self.policy = Policy.of(config)
        self.notes: dict[str, None] = {}
        self._config = config
        self._reader = PromptReader()
        self._holders: dict[str, Destination] = {}  # by the ids in the run's replies

    def calls_of(self, recording: Recording) -> Iterator[PreviewedCall]:
        """Those that a route could have taken: not one that was refused for its run's sake, or played from a tape."""
        started, numbers = Started.among(recording.events), step_numbers(recording)
        self._holders.clear()
        for exchange in recording.exchanges():
            if not (api := detect_api(exchange.request)) or exchange.refused or exchange.replayed or exchange.swapped:
                continue
            asked = asked_in(
                exchange, api, started.tags if started else {}, exchange.decision.key if exchange.decision else None
            )
            needs = read_requirements(self._reader, api, exchange.request) if asked.is_readable else Requirements()
            decision = self._decide(asked, needs, exchange.decision)
            before, (after, reason) = _recorded(exchange, asked), _rehearsed(decision, asked, _failed(exchange, asked))
            if needs.leaves_state and exchange.response:
                self._holders |= dict.fromkeys(find_state_ids(exchange.response.body), after)
            if is_changed := before.address != after.address:
                before, after = self._priced(before, after, api, exchange, asked)
            yield PreviewedCall(
                run=recording.run,
                step=exchange.id,
                n=numbers[exchange.id],
                changed=is_changed,
                before=before,
                after=after,
                reason=reason,
                candidates=decision.candidates,
            )

    def _decide(self, asked: RouteQuery, needs: Requirements, recorded: Decision | None) -> Decision:
        routes = self.policy.routes
        route = route_for(routes, asked)
        for_any_key = route_for([replace(one, when=replace(one.when, key=None)) for one in routes], asked)
        if not recorded and for_any_key and not (route and route.name == for_any_key.name):
            self.notes[_NO_KEY] = None
        if not route:
            decision, bound = unmatched(self.policy, asked), crossed_bound(self.policy, asked)
            return replace(decision, rule="", reason=bound) if bound else decision
        health = self._health(needs, recorded)
        if route.pick == "fastest" and not all(name in health.targets for name in route.candidates):
            self.notes[_NO_LATENCY] = None
        return decide(self.policy, route, asked, needs, health)

    def _health(self, needs: Requirements, recorded: Decision | None) -> Health:
        """As it was then. A target is the same one under a new name."""
        health, known = (recorded.health, recorded.candidates) if recorded else (Health(), ())
        then = {(one.upstream, one.model): health.targets[one.target] for one in known if one.target in health.targets}
        models = self.policy.models.items()
        health = replace(
            health, targets={name: then[at] for name, one in models if (at := (one.upstream, one.name)) in then}
        )
        holder = self._holders.get(needs.state[1]) if needs.state else None
        return replace(health, holder=holder.upstream, maker=holder.target) if holder else health

    def _priced(
        self, before: Destination, after: Destination, api: Api, exchange: Exchange, asked: RouteQuery
    ) -> tuple[Destination, Destination]:
        """The new cost is that of the same tokens, none of them cached."""
        reply, upstream = read_response(api, exchange), self._config.upstreams.get(after.upstream or "")
        before = replace(before, cost_usd=total_call_cost(exchange, api, asked.model, reply, self._config.prices))
        if not (after.model and has_token_counts(api, reply.usage)):
            return before, after
        url, usage = upstream.url if upstream else exchange.url, replace(reply.usage, cached_tokens=None)
        return before, replace(
            after, cost_usd=estimate_cost(self._config.prices, url, asked.time, api, after.model, usage)
        )


def _place(rule: str | None, candidate: Candidate) -> Destination:
    return Destination(rule, candidate.target, candidate.upstream, candidate.model, candidate.output_limit)


def _recorded(exchange: Exchange, asked: RouteQuery) -> Destination:
    if not (decision := exchange.decision) or not decision.rule:
        return Destination(upstream=asked.upstream, model=asked.model)
    last = exchange.attempts[-1].target if exchange.attempts else None
    found = next((one for one in decision.order if last in (None, one.target)), None)
    return _place(decision.rule, found) if found else Destination(decision.rule)


def _failed(exchange: Exchange, asked: RouteQuery) -> set[tuple[str, str | None]]:
    """The models that were down for this call, and so would have been again."""
    places = [(one.upstream, one.model or asked.model) for one in exchange.attempts] or [(asked.upstream, asked.model)]
    is_down = exchange.response and is_retryable(exchange.response.status)
    return set(places) if is_down else set(places) - {places[-1]}


def _rehearsed(decision: Decision, asked: RouteQuery, failed: set[tuple[str, str | None]]) -> tuple[Destination, str]:
    if decision.rule is None:
        return Destination(upstream=asked.upstream, model=asked.model), "no route matches, so the call goes as it is"
    if not (order := decision.order):
        return Destination(decision.rule or None), decision.reason
    last = next((one for one in order if (one.upstream, one.model) not in failed), order[-1])
    fallback = f"; '{order[0].target}' failed in the recording, so it falls back to '{last.target}'"
    return _place(decision.rule, last), decision.reason + fallback * (last is not order[0])
