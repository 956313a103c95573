"""What Playhead records about the routing of a call: the decision, its inputs and each attempt."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

_Milliseconds = Annotated[float, Meta(ge=0, le=1e12)]


class TargetHealth(Struct, frozen=True, omit_defaults=True):
    """The health of one routing target at one moment."""

    resting: str | None = None
    """Why the target is being avoided after recent failures, and for how long. Null if it is not."""
    latency_ms: _Milliseconds | None = None
    """The median time of its recent successful responses, in milliseconds."""
    unanswered: bool = False
    """Whether it was tried recently but gave no response that could be timed."""


class Health(Struct, frozen=True, omit_defaults=True):
    """The state of the proxy on which a routing decision depends. It is recorded so that a decision can be redone."""

    targets: dict[str, TargetHealth] = field(default_factory=dict)
    """The health of each target, by name."""
    keyless: tuple[str, ...] = ()
    """The upstreams whose `api_key_env` variable is not set."""
    holder: str | None = None
    """The upstream that created the provider-side state to which the request refers, such as a stored response."""
    maker: str | None = None
    """The target that created that state."""


class Candidate(Struct, frozen=True, kw_only=True):
    """One model that a route considered for a call."""

    target: str
    """The model's name in the settings."""
    upstream: str
    """The upstream that serves it."""
    model: str
    """The model name that is sent to that upstream."""
    eligible: bool
    """Whether the call may go to it."""
    reason: str
    """Why it has its rank, or why it was ruled out."""
    rank: int | None = None
    """Its place in the order of attempts, where 1 is tried first. Null if it was ruled out."""
    output_limit: int | None = None
    """The value to which the request's limit on output tokens is lowered for this model. Null if it is unchanged."""
    api: str | None = None
    """The API into which the call is translated for this model. Null if it takes the caller's own."""


class Decision(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The routing policy's decision about one call, as it is recorded with the exchange."""

    policy: str
    """The version of the routing policy."""
    rule: str | None = None
    """The name of the route that took the call. Null if no route matched."""
    reason: str
    """Why the call goes where it does."""
    candidates: tuple[Candidate, ...] = ()
    """The route's candidates, in their configured order."""
    key: str | None = None
    """The fingerprint of the caller's API key."""
    health: Health = Health()
    """The state of the proxy when it decided."""
    require: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The tags that the route required of its candidates. A judge of the run must have them too."""

    @property
    def ranked_candidates(self) -> list[Candidate]:
        """The eligible candidates, in the order in which they are tried."""
        eligible = [candidate for candidate in self.candidates if candidate.eligible]
        return sorted(eligible, key=lambda candidate: candidate.rank or 0)


class RequestChange(Struct, frozen=True):
    """Something that Playhead changed in a request so that the model would accept it."""

    kind: Literal["adapted", "dropped"]
    """`adapted` if it was sent in another form, and `dropped` if it was left out."""
    what: str
    """What was changed, and why."""


class AttemptError(Struct, frozen=True):
    """Why an attempt failed."""

    kind: str
    """The kind of error, named as in a step's `error`."""
    message: str
    """What went wrong."""
    body: str | None = None
    """The start of the upstream's response body, if there was one."""


class Attempt(Struct, frozen=True, kw_only=True):
    """One try at sending a call to an upstream."""

    target: str
    """The candidate that was tried. For a call that was not routed, this is the name of its upstream."""
    upstream: str
    """The upstream to which the request was sent."""
    model: str | None
    """The model that was requested."""
    status: Annotated[int, Meta(ge=100, le=999)] | None = None
    """The HTTP status. Null if no response arrived."""
    error: AttemptError | None = None
    """Why the attempt failed. Null if it did not."""
    wait_ms: _Milliseconds = 0
    """The milliseconds spent in backoff and in the queue before this attempt."""
    latency_ms: _Milliseconds | None = None
    """How long the attempt took, in milliseconds."""
    api: str | None = None
    """The API into which the call was translated. Null if it was sent in the caller's own."""
    changes: tuple[RequestChange, ...] = ()
    """What a route with `translate` adapted or dropped for this attempt."""


class StepRoute(Struct, frozen=True, kw_only=True):
    """How a model call was routed."""

    policy: str | None = None
    """The version of the routing policy. Null if the proxy had no routes."""
    rule: str | None = None
    """The name of the route that took the call. Null if no route did."""
    reason: str
    """Why the call went where it did."""
    agent_reason: str | None = None
    """The agent's own reason for choosing this model, if it gave one in a label."""
    candidates: tuple[Candidate, ...] = ()
    """The route's candidates, in their configured order."""
    key: str | None = None
    """The fingerprint of the caller's API key."""
