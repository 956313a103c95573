"""Preference: the order in which the candidates that meet every constraint are tried."""

import math
from typing import NamedTuple

from playhead.analysis.digests import named
from playhead.analysis.reading.prices import estimated_cost
from playhead.analysis.routing.matching import RouteQuery
from playhead.analysis.routing.policy import Policy
from playhead.analysis.wording import dollars, duration
from playhead.schemas.policy import Route
from playhead.schemas.routing import Health, TargetHealth
from playhead.schemas.runs import Usage
from playhead.wire.needs import Requirements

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
        cost = estimated_cost(policy.prices, url, asked.time, asked.api or "openai-chat", model.name, usage)
        if cost is not None:
            costs[name] = cost
    figures = {name: f"about {dollars(costs[name])} for this call" if name in costs else "no price" for name in names}
    basis = "the cheapest" if costs else "for want of any price, the first"
    return Ranking(sorted(names, key=lambda name: costs.get(name, math.inf)), basis, figures)


def _by_latency(names: list[str], health: Health) -> Ranking:
    """One that was not tried goes first, or it never would be measured. One that was tried in vain goes last."""
    known = {name: ms for name in names if (ms := health.targets.get(name, TargetHealth()).latency_ms) is not None}
    figures = {name: f"lately {duration(known[name])}" if name in known else "no recent latency" for name in names}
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
        lot = (int.from_bytes(named(route.name, name, seed)[:6]) + 0.5) / 2**48
        return -weights[name] / math.log(lot)

    order = sorted(names, key=score, reverse=True)
    if by == "first message" and health.maker in names:  # the provider keeps that message, so this call lacks it
        order.sort(key=lambda name: name != health.maker)
        return Ranking(order, "the one that began this conversation, out", figures)
    return Ranking(order, f"the weighted draw for its {by} out", figures)
