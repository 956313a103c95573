"""Decides where a call goes, and says why."""

from playhead.analysis.routing.constraints import Exclusion, lowered_limit, objections
from playhead.analysis.routing.matching import RouteQuery
from playhead.analysis.routing.picks import Ranking, ranked
from playhead.analysis.routing.policy import Policy
from playhead.analysis.wording import listed
from playhead.schemas.policy import Route
from playhead.schemas.routing import Candidate, Decision, Health
from playhead.wire.needs import Requirements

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
        return f"the route '{route.name}' ruled out every candidate: {listed(out)}"
    if len(ranking.order) > 1:
        why = f"{ranking.basis} of {len(ranking.order)} {'left' if out else 'candidates'}"
    else:
        why = "the only one left" if out else "its only candidate"
    ruled_out = f"ruled out {listed(out)}, and " if out else ""
    return f"the route '{route.name}' {ruled_out}chose '{ranking.order[0]}', {why}"
