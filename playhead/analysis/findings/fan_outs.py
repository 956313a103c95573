"""Calls that were made side by side, and how each branch ended."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from playhead.schemas.readings import exchange_of
from playhead.schemas.runs import Branch, BranchEnd, FanOut, Step

_REACTION = timedelta(seconds=1)  # an agent cancels the rest as soon as one branch has won
_LINGERING = timedelta(seconds=15)  # or leaves them to end with its process


@dataclass(eq=False, slots=True)
class ParallelCalls:
    until: datetime
    in_flight: int = 0
    lanes: list["StepChain"] = field(default_factory=list)
    winner: "StepChain | None" = None  # the latest to finish
    won_at: datetime | None = None
    before: "ParallelCalls | None" = None  # the group before it with the same parent, in a replay


@dataclass(eq=False, slots=True)
class StepChain:
    """A step and all that continues it. It is a branch if it has siblings."""

    first: str
    siblings: ParallelCalls
    outer: "StepChain | None"  # the branch that it lies in
    end: BranchEnd = "open"

    @property
    def branch(self) -> "StepChain | None":
        return self if len(self.siblings.lanes) > 1 else self.outer

    def has_lost(self, step: Step) -> bool:
        """Whether a sibling finished while this step of the branch was under way, or later."""
        group = self.branch and self.branch.siblings
        return bool(
            group and group.won_at and group.winner is not self.branch and group.won_at >= step.started_at - _REACTION
        )

    def is_cancelled(self, step: Step) -> bool:
        """Whether this step was left for that reason. One that was left long after the last sibling has timed out."""
        won_at = self.branch and self.branch.siblings.won_at
        return bool(won_at and self.has_lost(step) and step.ended_at <= won_at + _LINGERING)


class FanOuts:
    def __init__(self) -> None:
        self._latest: dict[Hashable, ParallelCalls] = {}
        self._groups: list[ParallelCalls] = []

    def all(self) -> tuple[FanOut, ...]:
        listed = (tuple(Branch(lane.first, lane.end) for lane in group.lanes) for group in self._groups)
        return tuple(FanOut(branches, sum(one.end == "finished" for one in branches)) for branches in listed)

    def begin(self, step: Step, parent: StepChain | None, retried: StepChain | None) -> StepChain:
        """Siblings have the same parent, or none, and overlap in time."""
        lane = retried or self._new_lane(step, parent)
        lane.siblings.in_flight += 1
        (lane.branch or lane).end = "open"
        return lane

    def _new_lane(self, step: Step, parent: StepChain | None) -> StepChain:
        key = step.parent or exchange_of(step.spawned_by or ""), step.api == "openai-embeddings"
        group = self._latest.get(key)
        if not group or (not group.in_flight and group.until <= step.started_at):
            group = self._latest[key] = ParallelCalls(step.started_at, before=group if step.replayed else None)
        outer = parent and parent.branch
        group.lanes.append(lane := StepChain(step.id, group, outer if outer and outer.end == "open" else None))
        if len(group.lanes) == 2:
            self._groups.append(group)
        return lane

    def mend_replay(self, lane: StepChain, step: Step) -> None:
        """A replayed winner answers at once, often before its rival has begun. That one is still its sibling."""
        group, is_left = lane.siblings.before, step.error and step.error.kind == "abandoned"
        if group and is_left and len(lane.siblings.lanes) == 1 and step.ended_at <= group.until + _REACTION:
            lane.siblings.in_flight -= 1
            group.in_flight += 1
            lane.siblings = group
            group.lanes.append(lane)
            self._groups += [group] * (len(group.lanes) == 2)

    def end(self, lane: StepChain, step: Step, waits: bool, timed_out: bool) -> ParallelCalls | None:
        """Returns the fan-out in which this finishes a branch, if it does."""
        lane.siblings.in_flight -= 1
        lane.siblings.until = max(lane.siblings.until, step.ended_at)
        is_late = timed_out or (lane.has_lost(step) and not lane.is_cancelled(step))
        failure: BranchEnd = "cancelled" if step.error and step.error.kind == "abandoned" and not is_late else "failed"
        branch = lane.branch or lane
        lane.end = branch.end = failure if step.error else "open" if waits else "finished"
        if branch.end != "finished":
            return None
        branch.siblings.winner, branch.siblings.won_at = branch, step.ended_at
        return branch.siblings if lane.branch else None
