"""The settings that steer live traffic: models, routes, limits and the handoff to a person."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, field

from playhead.schemas.apis import Api

FINGERPRINT_LENGTH = 16

Ability = Literal["tools", "images", "json"]
AttentionKind = Literal["limit", "repeated_error", "handoff"]
Count = Annotated[int, Meta(ge=1, le=10**12)]
Seconds = Annotated[float, Meta(gt=0, le=10**8)]
_Pause = Annotated[float, Meta(ge=0, le=86_400)]
Word = Annotated[str, Meta(min_length=1, max_length=200)]
_OneOrMore = Word | Annotated[tuple[Word, ...], Meta(min_length=1)]


def each(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


class Model(Struct, frozen=True, omit_defaults=True):
    upstream: Word
    name: Word
    context: Count | None = None
    max_output: Count | None = None
    can: tuple[Ability, ...] | None = None
    tags: dict[str, _OneOrMore] = field(default_factory=dict)


class When(Struct, frozen=True, omit_defaults=True):
    model: _OneOrMore | None = None
    upstream: _OneOrMore | None = None
    module: _OneOrMore | None = None
    api: Api | None = None
    key: _OneOrMore | None = None
    tags: dict[str, _OneOrMore] = field(default_factory=dict)


class Route(Struct, frozen=True, omit_defaults=True, kw_only=True):
    name: Word
    when: When = When()
    require: dict[str, _OneOrMore] = field(default_factory=dict)
    candidates: Annotated[tuple[Word, ...], Meta(min_length=1, max_length=50)]
    pick: Literal["first", "cheapest", "fastest", "weighted"] = "first"
    weights: dict[str, Annotated[float, Meta(ge=0, le=1e9)]] = field(default_factory=dict)
    sticky: Word | None = None
    retries: Annotated[int, Meta(ge=0, le=20)] = 2
    backoff_seconds: _Pause = 0.5
    timeout_seconds: Seconds | None = None
    deadline_seconds: Seconds = 1800
    rest_seconds: _Pause = 30


def unmet_tags(model: Model, route: Route) -> list[str]:
    """Those of the route's `require` for which the model has none of the wanted values."""
    return [tag for tag, wanted in route.require.items() if set(each(wanted)).isdisjoint(each(model.tags.get(tag)))]


def meets(model: Model, route: Route) -> bool:
    return not unmet_tags(model, route)


class Limits(Struct, frozen=True, omit_defaults=True):
    run_steps: Count | None = None
    run_tokens: Count | None = None
    run_cost_usd: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    run_seconds: Seconds | None = None

    @property
    def counts_usage(self) -> bool:
        return bool(self.run_tokens or self.run_cost_usd)


class HandoffSettings(Struct, frozen=True):
    webhook: str | None = None
    webhook_env: Word | None = None
    body: str | dict[str, Any] | None = None
    on: tuple[AttentionKind, ...] = get_args(AttentionKind)
    dashboard_url: str | None = None
