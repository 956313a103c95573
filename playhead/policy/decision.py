"""Decides which of a route's candidates gets a call, and explains why.

First the constraints rule candidates out. The constraints apply to fallbacks too. The reason for excluding a candidate
starts with one of:

- a tag, such as `region`: the model's `tags` have none of the values that the route requires.
- `body`: the request is not a JSON object.
- `api`: the upstream does not offer the caller's API, and the route does not translate the call.
- `translate`: a translation would lose something on which the answer depends.
- `tools`, `images` or `json`: the request needs this ability, and the model has a `can` setting that does not list it.
- `context`: the request leaves less than 256 tokens for the answer, or an eighth of the context if that is less. The
  request's size is estimated at four bytes of UTF-8 per token and 500 tokens for an attachment.
- `max_output`: the request's budget for thinking does not fit.
- `api_key_env`: the caller named a different upstream, and Playhead has no key to use for this caller at the
  candidate's upstream.
- a field such as `previous_response_id` or `file`: another upstream keeps what the field names.
- `resting`: the candidate failed recently and is in its cooldown, and another candidate is available.

Then the route's `pick` ranks the remaining candidates. The first gets the call, and the rest are its fallbacks.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from playhead.analysis.boilerplate import find_user_task
from playhead.analysis.digests import hash_strings
from playhead.analysis.formatting import format_cost, format_duration, format_list
from playhead.analysis.pricing import estimate_cost
from playhead.policy.routes import Policy, RouteQuery
from playhead.policy.translation import TranslationTrial, can_translate
from playhead.schemas.routing import Candidate, Decision, Health, TargetHealth
from playhead.schemas.settings import Model, Route, Upstream, as_tuple, unmet_tags
from playhead.schemas.steps import Usage
from playhead.wire.paths import is_vertex_raw_predict
from playhead.wire.providers.registry import DEFAULT_API, is_embedding
from playhead.wire.requests import Requirements

_MIN_ANSWER_TOKENS = 256
_TYPICAL_ANSWER_TOKENS = 500
_MAX_LISTED_LOSSES = 5
_ESTIMATE_MARGIN = 1.25  # The estimate can be low, and some servers refuse a limit that overruns their context.


def decide(
    policy: Policy,
    route: Route,
    query: RouteQuery,
    requirements: Requirements,
    health: Health,
    trials: Mapping[str, TranslationTrial] | None = None,
) -> Decision:
    """Rule out and rank the candidates of the route that takes a call. `trials` has those that need a translation."""
    return _RouteEvaluation(policy, route, query, requirements, health, trials or {}).decide()


def unrouted_decision(policy: Policy, query: RouteQuery) -> Decision:
    """Record that no route took a call."""
    reason = f"no route matched, so the call went to '{query.upstream}' as it was"
    return Decision(policy=policy.version, reason=reason, key=query.key)


def format_refusal(decision: Decision) -> str:
    """Explain to the caller that every candidate was ruled out."""
    reasons = " ".join(f"'{candidate.target}' is out by {candidate.reason}." for candidate in decision.candidates)
    return (
        f"the route '{decision.rule}' has no candidate for this call. {reasons} Change the request, or add a candidate."
    )


class Exclusion(NamedTuple):
    """One reason why a candidate cannot take a call."""

    key: str
    """The setting or the request field that causes the exclusion."""
    detail: str

    def __str__(self) -> str:
        return f"{self.key}: {self.detail}"


class Ranking(NamedTuple):
    """The order in which the eligible candidates are tried. Ties keep the configured order."""

    names: list[str]
    basis: str
    """Why the top candidate ranks first, worded to go before "of 3 candidates"."""
    figures: dict[str, str]
    """The price, latency or weight by which each candidate was ranked."""


_Exclusions = dict[str, list[Exclusion]]  # for every candidate, by name


@dataclass(frozen=True)
class _RouteEvaluation:
    """The inputs of one decision, and the rules that use them."""

    policy: Policy
    route: Route
    query: RouteQuery
    requirements: Requirements
    health: Health
    trials: Mapping[str, TranslationTrial]

    def decide(self) -> Decision:
        exclusions = {name: list(self._check_constraints(name)) for name in self.route.candidates}
        self._exclude_without_state(exclusions)
        self._exclude_resting(exclusions)
        ranking = self._rank(_eligible(exclusions))
        candidates = tuple(self._build_candidate(name, reasons, ranking) for name, reasons in exclusions.items())

        reason = _explain_choice(self.route, exclusions, ranking)
        lowered_limit = next((candidate.output_limit for candidate in candidates if candidate.rank == 1), None)
        if lowered_limit:
            reason += f"; the limit on output was lowered to {lowered_limit:,} tokens"
        return Decision(
            policy=self.policy.version,
            rule=self.route.name,
            reason=reason,
            candidates=candidates,
            key=self.query.key,
            health=self.health,
            require={tag: as_tuple(values) for tag, values in self.route.require.items()},
        )

    # Constraints

    def _check_constraints(self, name: str) -> Iterator[Exclusion]:
        model = self.policy.models[name]
        for tag in unmet_tags(model, self.route):
            yield _missing_tag(self.route, model, tag)
        if not self.query.is_readable:
            yield Exclusion("body", "the request is not a JSON object, so its model cannot be changed")
        if name in self.trials:
            yield from self._check_translation(self.trials[name])
        else:
            yield from self._check_api(model)
        for ability in self.requirements.abilities:
            if model.can is not None and ability not in model.can:
                yield Exclusion(ability, f"the request needs {ability}, which its `can` does not list")
        yield from self._check_context(model)
        if name not in self.trials:  # A translation drops the budget.
            yield from self._check_thinking_budget(model)
        if model.upstream != self.query.upstream and model.upstream in self.health.keyless:
            yield _missing_key(self.policy.upstreams[model.upstream])

    def _check_api(self, model: Model) -> Iterator[Exclusion]:
        query = self.query
        apis = self.policy.upstreams[model.upstream].apis
        if apis and query.api not in apis:
            detail = f"the call is {query.api}, and '{model.upstream}' speaks {', '.join(apis)}"
            if not self.route.translate and can_translate(query.api) and any(map(can_translate, apis)):
                detail += " (to use it anyway, set translate = true on the route)"
            yield Exclusion("api", detail)
        elif model.upstream != query.upstream and is_vertex_raw_predict(query.path):
            detail = f"the call has the form of Vertex AI, which only '{query.upstream}' is known to take"
            yield Exclusion("api", detail)

    def _check_translation(self, trial: TranslationTrial) -> Iterator[Exclusion]:
        if state := self.requirements.state:
            yield Exclusion("translate", f"its {state.field} names something that only a provider can look up")
        elif trial.losses:
            yield Exclusion("translate", f"{trial.api} would lose {'; '.join(trial.losses[:_MAX_LISTED_LOSSES])}")

    def _check_context(self, model: Model) -> Iterator[Exclusion]:
        input_tokens = self.requirements.input_tokens
        if model.context and input_tokens + self._min_answer_tokens(model.context) > model.context:
            size = f"the request has about {input_tokens:,} tokens"
            yield Exclusion("context", f"{size}, which leaves too little of its {model.context:,} for an answer")

    def _check_thinking_budget(self, model: Model) -> Iterator[Exclusion]:
        min_output_tokens = self.requirements.min_output_tokens
        if model.max_output and min_output_tokens > model.max_output:
            budget = f"the budget for thinking is {min_output_tokens - 1:,} tokens"
            yield Exclusion("max_output", f"{budget}, and it writes at most {model.max_output:,}")

    def _min_answer_tokens(self, context: int) -> int:
        """Tell how much of a context must stay free for the answer."""
        if is_embedding(self.query.api):
            return 0
        requested = self.requirements.max_output_tokens or _MIN_ANSWER_TOKENS
        return max(1, self.requirements.min_output_tokens, min(requested, _MIN_ANSWER_TOKENS, context // 8))

    def _exclude_without_state(self, exclusions: _Exclusions) -> None:
        """If a request refers to state that one upstream stores, exclude the candidates on all other upstreams.

        An id that Playhead has not seen is assumed to belong to the upstream that the caller named, or else to the
        upstream of the first eligible candidate.
        """
        state = self.requirements.state
        eligible = _eligible(exclusions)
        if not state or not eligible:
            return
        upstreams = {name: self.policy.models[name].upstream for name in exclusions}
        if self.health.holder:
            holder = self.health.holder
        elif self.query.upstream in upstreams.values():
            holder = self.query.upstream
        else:
            holder = upstreams[eligible[0]]
        certainty = "kept" if self.health.holder else "taken to be kept"
        exclusion = Exclusion(state.field, f"what it names is {certainty} by the upstream '{holder}'")
        for name in eligible:
            if upstreams[name] != holder:
                exclusions[name].append(exclusion)

    def _exclude_resting(self, exclusions: _Exclusions) -> None:
        """Exclude the candidates that failed recently. If all of them did, exclude no candidate, so that the call is
        still tried.
        """
        rests = {name: self._target_health(name).resting for name in _eligible(exclusions)}
        if all(rests.values()):
            return
        for name, reason in rests.items():
            if reason:
                exclusions[name].append(Exclusion("resting", reason))

    def _target_health(self, name: str) -> TargetHealth:
        return self.health.targets.get(name, TargetHealth())

    # Preferences

    def _rank(self, names: list[str]) -> Ranking:
        match self.route.pick:
            case "first":
                return Ranking(names, "the first", {})
            case "cheapest":
                return self._rank_by_cost(names)
            case "fastest":
                return self._rank_by_latency(names)
            case "weighted":
                return self._rank_by_weight(names)

    def _rank_by_cost(self, names: list[str]) -> Ranking:
        """Rank by the estimated cost of the request with an answer of up to 500 tokens. A candidate that has no price
        goes last.
        """
        output_tokens = min(self.requirements.max_output_tokens or _TYPICAL_ANSWER_TOKENS, _TYPICAL_ANSWER_TOKENS)
        if is_embedding(self.query.api):
            output_tokens = 0
        usage = Usage(max(self.requirements.input_tokens, 1), output_tokens)

        costs = {}
        figures = dict.fromkeys(names, "no price")
        for name in names:
            model = self.policy.models[name]
            url = self.policy.upstreams[model.upstream].url
            api = self._find_translated_api(name) or self.query.api or DEFAULT_API
            cost = estimate_cost(self.policy.prices, url, self.query.time, api, model.name, usage)
            if cost is not None:
                costs[name] = cost
                figures[name] = f"about {format_cost(cost)} for this call"
        basis = "the cheapest" if costs else "as no price is known, the first"
        return Ranking(sorted(names, key=lambda name: costs.get(name, math.inf)), basis, figures)

    def _rank_by_latency(self, names: list[str]) -> Ranking:
        """Rank by the median of the last nine responses within five minutes, which `Health` supplies.

        A candidate that was not tried in that time goes first, or it would never be measured. A candidate that only
        failed goes last.
        """
        latencies = {}
        figures = dict.fromkeys(names, "no recent latency")
        for name in names:
            health = self._target_health(name)
            if health.latency_ms is not None:
                latencies[name] = health.latency_ms
                figures[name] = f"lately {format_duration(health.latency_ms)}"
            elif health.unanswered:
                latencies[name] = math.inf
                figures[name] = "tried lately, with no answer"
        basis = "the fastest" if len(latencies) == len(names) else "to measure it, the first with no recent latency"
        return Ranking(sorted(names, key=lambda name: latencies.get(name, -1)), basis, figures)

    def _rank_by_weight(self, names: list[str]) -> Ranking:
        """Rank by a weighted random draw. The draw is seeded by the sticky tag, or else the run label, or else the
        first message, so calls that share the seed get the same order.

        This is rendezvous hashing: when a candidate leaves or gains weight, only the calls that must move do so.
        """
        weights = {name: self.route.weights.get(name, 1) for name in names}
        figures = {name: f"weight {weight:g}" for name, weight in weights.items()}

        def draw(seed: str | None) -> list[str]:
            return sorted(names, key=lambda name: _draw_score(self.route, name, weights[name], seed), reverse=True)

        labels = self.query.labels
        sticky_tag = self.route.sticky
        if sticky_tag and sticky_tag in labels.tags:
            return Ranking(draw(labels.tags[sticky_tag]), f"the weighted draw for its tag {sticky_tag} out", figures)
        if labels.run:
            return Ranking(draw(labels.run), "the weighted draw for its run out", figures)
        order = draw(self._find_task())
        if self.health.maker in names:  # The provider keeps the first message, so this request does not have it.
            order.sort(key=lambda name: name != self.health.maker)
            return Ranking(order, "the one that began this conversation, out", figures)
        return Ranking(order, "the weighted draw for its first message out", figures)

    def _find_task(self) -> str | None:
        """Return the user's first words. A coding agent opens all of its runs with the same boilerplate."""
        prompt = self.requirements.prompt
        if not prompt:
            return None
        return find_user_task(prompt) or prompt.task

    # The record of each candidate

    def _build_candidate(self, name: str, exclusions: list[Exclusion], ranking: Ranking) -> Candidate:
        model = self.policy.models[name]
        if exclusions:
            reason = "; ".join(map(str, exclusions))
            return Candidate(target=name, upstream=model.upstream, model=model.name, eligible=False, reason=reason)
        output_limit = self._lower_output_limit(model)
        return Candidate(
            target=name,
            upstream=model.upstream,
            model=model.name,
            eligible=True,
            reason="; ".join(self._describe_eligible(name, ranking, output_limit)),
            rank=ranking.names.index(name) + 1,
            output_limit=output_limit,
            api=self._find_translated_api(name),
        )

    def _find_translated_api(self, name: str) -> str | None:
        trial = self.trials.get(name)
        return trial.api if trial else None

    def _describe_eligible(self, name: str, ranking: Ranking, output_limit: int | None) -> Iterator[str]:
        model = self.policy.models[name]
        yield "meets every constraint"
        if api := self._find_translated_api(name):
            yield f"translated to {api}"
        if name in ranking.figures:
            yield ranking.figures[name]
        if output_limit:
            setting = "max_output" if output_limit == model.max_output else "context"
            requested = self.requirements.max_output_tokens
            yield f"{setting}: the limit on output is lowered from {requested:,} to {output_limit:,} tokens"
        if reason := self._target_health(name).resting:
            yield f"resting ({reason}), but so are all the others"
        has_own_key = self.policy.upstreams[model.upstream].api_key_env
        if self.query.key and model.upstream != self.query.upstream and not has_own_key:
            yield f"gets no key, since '{model.upstream}' has no api_key_env"

    def _lower_output_limit(self, model: Model) -> int | None:
        """Return the output limit that a model can meet, if that is lower than the request's."""
        limits = []
        if model.max_output:
            limits.append(model.max_output)
        if model.context:
            free_tokens = model.context - int(self.requirements.input_tokens * _ESTIMATE_MARGIN)
            limits.append(max(free_tokens, self._min_answer_tokens(model.context)))
        requested = self.requirements.max_output_tokens or 0
        return min((limit for limit in limits if limit < requested), default=None)


def _eligible(exclusions: _Exclusions) -> list[str]:
    return [name for name, reasons in exclusions.items() if not reasons]


def _missing_tag(route: Route, model: Model, tag: str) -> Exclusion:
    required = " or ".join(as_tuple(route.require[tag]))
    actual = ", ".join(as_tuple(model.tags.get(tag))) or "no such tag"
    return Exclusion(tag, f"the route requires {required}, and it has {actual}")


def _missing_key(upstream: Upstream) -> Exclusion:
    if upstream.api_key_env:
        problem = f"{upstream.api_key_env} is not set for this caller"
    else:
        problem = "the key in its URL is only for the proxy's owner"
    return Exclusion("api_key_env", f"{problem}, and the caller's key is not for it")


def _draw_score(route: Route, name: str, weight: float, seed: str | None) -> float:
    """Score a candidate so that its chance of having the highest score is proportional to its weight."""
    uniform = (int.from_bytes(hash_strings(route.name, name, seed)[:6]) + 0.5) / 2**48
    return -weight / math.log(uniform)


def _explain_choice(route: Route, exclusions: _Exclusions, ranking: Ranking) -> str:
    ruled_out = []
    for name, reasons in exclusions.items():
        if reasons:
            ruled_out.append(f"'{name}' ({', '.join(reason.key for reason in reasons)})")
    if not ranking.names:
        return f"the route '{route.name}' ruled out every candidate: {format_list(ruled_out)}"

    count = len(ranking.names)
    chosen = ranking.names[0]
    if ruled_out:
        why = "the only one left" if count == 1 else f"{ranking.basis} of {count} left"
        return f"the route '{route.name}' ruled out {format_list(ruled_out)}, and chose '{chosen}', {why}"
    why = "its only candidate" if count == 1 else f"{ranking.basis} of {count} candidates"
    return f"the route '{route.name}' chose '{chosen}', {why}"
