"""Decides where a call goes, and says why.

Preference: the order in which the candidates that meet every constraint are tried.

The hard constraints, which rule a candidate out before any preference is asked.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from playhead.analysis.digests import hash_strings
from playhead.analysis.formatting import format_cost, format_duration, format_list
from playhead.analysis.pricing import estimate_cost
from playhead.policy.routes import Policy, RouteQuery
from playhead.schemas.routing import Candidate, Decision, Health, TargetHealth
from playhead.schemas.runs import Usage
from playhead.schemas.settings import Model, Route, Upstream, as_tuple, unmet_tags
from playhead.wire.paths import is_vertex_raw_predict as is_vertex_form
from playhead.wire.requests import Requirements

_LEAST_ROOM = 256  # tokens for the answer
_PADDING = 1.25  # the estimate can be low, and some servers refuse a limit that overruns their context


class Exclusion(NamedTuple):
    key: str  # the setting or field that it rests on
    detail: str

    def __str__(self) -> str:
        return f"{self.key}: {self.detail}"


def objections(
    route: Route, model: Model, upstream: Upstream, asked: RouteQuery, needs: Requirements, health: Health
) -> Iterator[Exclusion]:
    for tag in unmet_tags(model, route):
        found = f"has {', '.join(has)}" if (has := as_tuple(model.tags.get(tag))) else "has no such tag"
        yield Exclusion(tag, f"the route requires {' or '.join(as_tuple(route.require[tag]))}, and it {found}")
    if not asked.is_readable:
        yield Exclusion("body", "the request is not a JSON object, so its model cannot be changed")
    is_elsewhere = model.upstream != asked.upstream
    if upstream.speaks and asked.api not in upstream.speaks:
        yield Exclusion("api", f"the call is {asked.api}, and '{model.upstream}' speaks {', '.join(upstream.speaks)}")
    elif is_vertex_form(asked.path) and is_elsewhere:
        yield Exclusion("api", f"the call has the form of Vertex AI, which only '{asked.upstream}' is known to take")
    for ability in needs.abilities:
        if model.can is not None and ability not in model.can:
            yield Exclusion(ability, f"the request needs {ability}, which its `can` does not list")
    if model.context and needs.input_tokens + _least_room(model.context, asked, needs) > model.context:
        size = f"the request has about {needs.input_tokens:,} tokens"
        yield Exclusion("context", f"{size}, which leaves too little of its {model.context:,} for an answer")
    if model.max_output and needs.min_output_tokens > model.max_output:
        budget = f"the budget for thinking is {needs.min_output_tokens - 1:,} tokens"
        yield Exclusion("max_output", f"{budget}, and it writes at most {model.max_output:,}")
    if is_elsewhere and model.upstream in health.keyless:
        yield Exclusion("api_key_env", f"{_missing_key(upstream)}, and the caller's key is not for it")


def _missing_key(upstream: Upstream) -> str:
    if upstream.api_key_env:
        return f"{upstream.api_key_env} is not set for this caller"
    return "the key in its URL is only for the proxy's owner"


def lowered_limit(model: Model, asked: RouteQuery, needs: Requirements) -> int | None:
    """The limit on output that this model can meet, if that is less than the request's."""
    most = [model.max_output] if model.max_output else []
    if model.context:
        room = model.context - int(needs.input_tokens * _PADDING)
        most.append(max(room, _least_room(model.context, asked, needs)))
    return min(most) if most and needs.most_output and needs.most_output > min(most) else None


def _least_room(context: int, asked: RouteQuery, needs: Requirements) -> int:
    if asked.api == "openai-embeddings":
        return 0
    return max(1, needs.min_output_tokens, min(needs.most_output or _LEAST_ROOM, _LEAST_ROOM, context // 8))


_USUAL_OUTPUT = 500  # tokens


class Ranking(NamedTuple):
    order: list[str]
    basis: str  # why the first is first, in words that go before "of 3 candidates"
    figures: dict[str, str]  # what was known of each


def ranked(
    policy: Policy, route: Route, names: list[str], asked: RouteQuery, needs: Requirements, health: Health
) -> Ranking:
    """Ties keep the configured order."""
    match route.pick:
        case "first":
            return Ranking(names, "the first", {})
        case "cheapest":
            return _by_cost(policy, names, asked, needs)
        case "fastest":
            return _by_latency(names, health)
        case "weighted":
            return _by_lot(route, names, asked, needs, health)


def _by_cost(policy: Policy, names: list[str], asked: RouteQuery, needs: Requirements) -> Ranking:
    output = 0 if asked.api == "openai-embeddings" else min(needs.most_output or _USUAL_OUTPUT, _USUAL_OUTPUT)
    usage, costs = Usage(max(needs.input_tokens, 1), output), {}
    for name in names:
        model = policy.models[name]
        url = policy.upstreams[model.upstream].url
        cost = estimate_cost(policy.prices, url, asked.time, asked.api or "openai-chat", model.name, usage)
        if cost is not None:
            costs[name] = cost
    figures = {
        name: f"about {format_cost(costs[name])} for this call" if name in costs else "no price" for name in names
    }
    basis = "the cheapest" if costs else "for want of any price, the first"
    return Ranking(sorted(names, key=lambda name: costs.get(name, math.inf)), basis, figures)


def _by_latency(names: list[str], health: Health) -> Ranking:
    """One that was not tried goes first, or it never would be measured. One that was tried in vain goes last."""
    known = {name: ms for name in names if (ms := health.targets.get(name, TargetHealth()).latency_ms) is not None}
    figures = {
        name: f"lately {format_duration(known[name])}" if name in known else "no recent latency" for name in names
    }
    silent = {name: math.inf for name in names if health.targets.get(name, TargetHealth()).unanswered}
    figures |= dict.fromkeys(silent, "tried lately, with no answer")
    basis = "the fastest" if len(known | silent) == len(names) else "to measure it, the first with no recent latency"
    return Ranking(sorted(names, key=lambda name: (silent | known).get(name, -1)), basis, figures)


def _by_lot(route: Route, names: list[str], asked: RouteQuery, needs: Requirements, health: Health) -> Ranking:
    """Rendezvous hashing: when one candidate leaves or gains weight, only the calls that must move do."""
    weights = {name: route.weights.get(name, 1) for name in names}
    figures = {name: f"weight {weight:g}" for name, weight in weights.items()}
    seed, by = needs.task, "first message"
    if route.sticky and route.sticky in asked.labels.tags:
        seed, by = asked.labels.tags[route.sticky], f"tag {route.sticky}"
    elif asked.labels.run:
        seed, by = asked.labels.run, "run"

    def score(name: str) -> float:
        lot = (int.from_bytes(hash_strings(route.name, name, seed)[:6]) + 0.5) / 2**48
        return -weights[name] / math.log(lot)

    order = sorted(names, key=score, reverse=True)
    if by == "first message" and health.maker in names:  # the provider keeps that message, so this call lacks it
        order.sort(key=lambda name: name != health.maker)
        return Ranking(order, "the one that began this conversation, out", figures)
    return Ranking(order, f"the weighted draw for its {by} out", figures)


_Objections = dict[str, list[Exclusion]]


def unmatched(policy: Policy, asked: RouteQuery) -> Decision:
    reason = f"no route matched, so the call went to '{asked.upstream}' as it was"
    return Decision(policy=policy.version, reason=reason, key=asked.key)


def decide(policy: Policy, route: Route, asked: RouteQuery, needs: Requirements, health: Health) -> Decision:
    against: _Objections = {}
    for name in route.candidates:
        model = policy.models[name]
        against[name] = list(objections(route, model, policy.upstreams[model.upstream], asked, needs, health))
    _keep_to_the_holder(against, policy, asked, needs, health)
    resting = {name: why for name in _left(against) if name in health.targets and (why := health.targets[name].resting)}
    if len(resting) < len(_left(against)):  # to try one that rests is better than to try none
        against |= {name: [Exclusion("resting", why)] for name, why in resting.items()}
    ranking = ranked(policy, route, _left(against), asked, needs, health)
    candidates = tuple(
        _candidate(policy, name, found, ranking, asked, needs, resting.get(name)) for name, found in against.items()
    )
    reason = _reason(route, against, ranking)
    if lowered := next((one.output_limit for one in candidates if one.rank == 1), None):
        reason += f"; the limit on output was lowered to {lowered:,} tokens"
    return Decision(
        policy=policy.version, rule=route.name, reason=reason, candidates=candidates, key=asked.key, health=health
    )


def refusal_text(decision: Decision) -> str:
    each = " ".join(f"'{one.target}' is out by {one.reason}." for one in decision.candidates)
    return f"the route '{decision.rule}' has no candidate for this call. {each} Change the request, or add a candidate."


def _left(against: _Objections) -> list[str]:
    return [name for name, found in against.items() if not found]


def _keep_to_the_holder(
    against: _Objections, policy: Policy, asked: RouteQuery, needs: Requirements, health: Health
) -> None:
    """A request that names something which one upstream keeps can go nowhere else."""
    if not needs.state or not (left := _left(against)):
        return
    homes = {name: policy.models[name].upstream for name in against}
    holder = health.holder or (asked.upstream if asked.upstream in homes.values() else homes[left[0]])
    detail = f"what it names is {'kept' if health.holder else 'taken to be kept'} by the upstream '{holder}'"
    for name in left:
        if homes[name] != holder:
            against[name].append(Exclusion(needs.state[0], detail))


def _candidate(
    policy: Policy,
    name: str,
    found: list[Exclusion],
    ranking: Ranking,
    asked: RouteQuery,
    needs: Requirements,
    rest: str | None,
) -> Candidate:
    model = policy.models[name]
    notes, rank, limit = list(map(str, found)), None, None
    if not found:
        rank, limit = ranking.order.index(name) + 1, lowered_limit(model, asked, needs)
        notes = ["meets every constraint", *filter(None, [ranking.figures.get(name)])]
        if limit:
            why = "max_output" if limit == model.max_output else "context"
            notes.append(f"{why}: the limit on output is lowered from {needs.most_output:,} to {limit:,} tokens")
        if rest:
            notes.append(f"resting ({rest}), but no other is awake")
        if asked.key and model.upstream != asked.upstream and not policy.upstreams[model.upstream].api_key_env:
            notes.append(f"gets no key, since '{model.upstream}' has no api_key_env")
    return Candidate(
        target=name,
        upstream=model.upstream,
        model=model.name,
        eligible=not found,
        reason="; ".join(notes),
        rank=rank,
        output_limit=limit,
    )


def _reason(route: Route, against: _Objections, ranking: Ranking) -> str:
    out = [f"'{name}' ({', '.join(one.key for one in found)})" for name, found in against.items() if found]
    if not ranking.order:
        return f"the route '{route.name}' ruled out every candidate: {format_list(out)}"
    if len(ranking.order) > 1:
        why = f"{ranking.basis} of {len(ranking.order)} {'left' if out else 'candidates'}"
    else:
        why = "the only one left" if out else "its only candidate"
    ruled_out = f"ruled out {format_list(out)}, and " if out else ""
    return f"the route '{route.name}' {ruled_out}chose '{ranking.order[0]}', {why}"
