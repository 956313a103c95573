"""The hard constraints, which rule a candidate out before any preference is asked."""

from collections.abc import Iterator
from typing import NamedTuple

from playhead.analysis.routing.matching import RouteQuery
from playhead.schemas.config import Upstream
from playhead.schemas.policy import Model, Route, each, unmet_tags
from playhead.schemas.routing import Health
from playhead.wire.needs import Requirements
from playhead.wire.retarget import is_vertex_form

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
        found = f"has {', '.join(has)}" if (has := each(model.tags.get(tag))) else "has no such tag"
        yield Exclusion(tag, f"the route requires {' or '.join(each(route.require[tag]))}, and it {found}")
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
    if model.max_output and needs.least_output > model.max_output:
        budget = f"the budget for thinking is {needs.least_output - 1:,} tokens"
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
    return max(1, needs.least_output, min(needs.most_output or _LEAST_ROOM, _LEAST_ROOM, context // 8))
