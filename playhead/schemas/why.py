"""The answer to "why did this run fail?", as `playhead why` and the JSON API return it."""

from typing import Literal

from msgspec import Struct

Basis = Literal["error", "contrast", "judge", "replay"]


class Evidence(Struct, frozen=True, kw_only=True):
    """One fact behind an explanation."""

    basis: Basis
    """The kind of evidence that it is."""
    text: str
    """The fact, in one plain sentence."""
    step: str | None = None
    """The step of the explained run that it is about."""
    runs: tuple[str, ...] = ()
    """The ids of the passing runs, replays or judge's runs that show it."""
    quote: str | None = None
    """A passage that Playhead has found in the run."""
    passed: int | None = None
    """How many of the replays from `step` passed."""
    total: int | None = None
    """How many of the replays from `step` got a verdict."""
    interval: tuple[float, float] | None = None
    """The 95% interval of their pass rate, from 0 to 1."""
    simulated: bool = False
    """Whether it rests on a tool result or a user's turn that a model made up."""


class Explanation(Struct, frozen=True, kw_only=True):
    """Why a run failed, as far as the evidence shows."""

    run: str
    """The run's id."""
    step: str | None = None
    """The id of the deciding step. Null if no step is named."""
    missing_tool: str | None = None
    """A tool that should have been called and was not."""
    basis: Basis | None = None
    """What the answer rests on: an `error` that the run never recovered from, a `contrast` with passing runs, a
    `judge`'s opinion, or `replay`. Null if there is no evidence."""
    summary: str
    """The answer, in one plain sentence."""
    evidence: tuple[Evidence, ...] = ()
    """The runs, quotes or counts behind it."""
    suspects: tuple[str, ...] = ()
    """The ids of the steps that may have decided the failure, the likeliest first. A proof starts with them."""
    simulated: bool = False
    """Whether the answer rests on a tool result or a user's turn that a model made up."""
    advice: tuple[str, ...] = ()
    """What would give evidence, or better evidence."""

    @property
    def names_a_cause(self) -> bool:
        """Whether it names a step or a missing call."""
        return self.step is not None or self.missing_tool is not None


class FailureGroup(Struct, frozen=True, kw_only=True):
    """Failed runs that have the same deciding call, or the same error."""

    signature: str
    """The value of the `cause` filter that lists these runs."""
    count: int
    """How many runs there are."""
    tool: str | None
    """The tool of the deciding or missing call, if it is a tool call."""
    message: str
    """The cause of the latest run."""
    is_explained: bool
    """False for the runs of which only their failing score is known."""
    runs: tuple[str, ...]
    """The ids of the latest runs, newest first, up to 5."""


class FailureGroups(Struct, frozen=True, kw_only=True):
    """The failed runs that match a filter, grouped by their deciding call."""

    failed: int
    """How many failed runs match."""
    groups: tuple[FailureGroup, ...]
    """The groups, largest first."""
    shortened: bool = False
    """Whether there are more groups than the limit."""
    pending: int = 0
    """How many of the runs the recorder has yet to explain. They may still move to another group."""
