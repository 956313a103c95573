"""What is recorded of a call's routing: the decision, and each attempt."""

from typing import Annotated

from msgspec import Meta, Struct, field

_Milliseconds = Annotated[float, Meta(ge=0, le=1e12)]


class TargetHealth(Struct, frozen=True, omit_defaults=True):
    """A target's health at one moment."""

    resting: str | None = None  # why, and for how long
    latency_ms: _Milliseconds | None = None
    unanswered: bool = False  # it was tried lately, and has given no answer to measure


class Health(Struct, frozen=True, omit_defaults=True):
    """All that a decision takes from the proxy and its past."""

    targets: dict[str, TargetHealth] = field(default_factory=dict)
    keyless: tuple[str, ...] = ()  # the upstreams whose api_key_env is not set
    holder: str | None = None  # the upstream that made the state which the request names
    maker: str | None = None  # and the target


class Candidate(Struct, frozen=True, kw_only=True):
    target: str
    upstream: str
    model: str
    eligible: bool
    reason: str
    rank: int | None = None  # 1 is tried first
    output_limit: int | None = None  # what the request's limit is lowered to


class Decision(Struct, frozen=True, omit_defaults=True, kw_only=True):
    policy: str
    rule: str | None = None
    reason: str
    candidates: tuple[Candidate, ...] = ()
    key: str | None = None  # the fingerprint of the caller's API key
    health: Health = Health()

    @property
    def order(self) -> list[Candidate]:
        return sorted((one for one in self.candidates if one.eligible), key=lambda one: one.rank or 0)


class AttemptError(Struct, frozen=True):
    kind: str
    message: str
    body: str | None = None  # the start of what the upstream said


class Attempt(Struct, frozen=True, kw_only=True):
    target: str
    upstream: str
    model: str | None
    status: Annotated[int, Meta(ge=100, le=999)] | None = None
    error: AttemptError | None = None
    wait_ms: _Milliseconds = 0  # before it, in backoff and in the queue
    latency_ms: _Milliseconds | None = None


class StepRoute(Struct, frozen=True, kw_only=True):
    policy: str | None = None
    rule: str | None = None
    reason: str
    agent_reason: str | None = None
    candidates: tuple[Candidate, ...] = ()
    key: str | None = None
