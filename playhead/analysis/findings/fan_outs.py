"""Finds the model calls that ran in parallel, and tracks how each branch ended.

Calls are siblings if they overlap in time and either continue the same step, are sub-agents of the same response, or
each open a conversation. Two or more siblings are a *fan-out*, and each of them starts a *branch*.

An agent often drops the other branches once one has finished. A dropped branch is `cancelled`, which is not a failure,
if its client disconnected before a sibling finished or up to 15 seconds after. The branch has `failed` if the client
disconnected later than that, or at the timeout that its SDK had announced.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from playhead.schemas.readings import get_exchange_id
from playhead.schemas.runs import Branch, BranchEnd, FanOut
from playhead.schemas.steps import Step
from playhead.wire.providers.registry import is_embedding

_CANCEL_DELAY = timedelta(seconds=1)  # how soon an agent cancels the other branches once one has finished
_MAX_LINGER = timedelta(seconds=15)  # an agent may also leave the other branches running until it exits


@dataclass(eq=False, slots=True)
class ParallelCalls:
    """A group of siblings. Most groups have a single call, and so are not fan-outs."""

    ended_at: datetime  # the latest end of its calls so far
    in_flight: int = 0
    chains: list["StepChain"] = field(default_factory=list)
    winner: "StepChain | None" = None  # the latest to finish
    won_at: datetime | None = None
    previous: "ParallelCalls | None" = None  # the group before it with the same parent; set only in a replay


@dataclass(eq=False, slots=True)
class StepChain:
    """A model call with its retries. If it has siblings, it also stands for the branch that continues from it."""

    first_step: str
    siblings: ParallelCalls
    enclosing_branch: "StepChain | None"
    end: BranchEnd = "open"

    @property
    def branch(self) -> "StepChain | None":
        """The innermost branch that the call belongs to, or None if it is outside every fan-out."""
        return self if len(self.siblings.chains) > 1 else self.enclosing_branch

    def was_overtaken(self, step: Step) -> bool:
        """Whether another branch finished while this step was running, or later."""
        return self._overtaken_at(step) is not None

    def is_cancelled(self, step: Step) -> bool:
        """Whether the client abandoned a step because another branch finished."""
        overtaken_at = self._overtaken_at(step)
        return overtaken_at is not None and step.ended_at <= overtaken_at + _MAX_LINGER

    def _overtaken_at(self, step: Step) -> datetime | None:
        branch = self.branch
        if not branch or branch.siblings.winner is branch:
            return None
        won_at = branch.siblings.won_at
        if won_at and won_at >= step.started_at - _CANCEL_DELAY:
            return won_at
        return None


class FanOuts:
    """Groups a run's model calls into siblings. Tell it when each call begins and ends."""

    def __init__(self) -> None:
        self._latest_groups: dict[Hashable, ParallelCalls] = {}  # by what their calls follow from
        self._fan_outs: list[ParallelCalls] = []

    def all(self) -> tuple[FanOut, ...]:
        fan_outs = []
        for group in self._fan_outs:
            branches = tuple(Branch(chain.first_step, chain.end) for chain in group.chains)
            finished = [branch.end for branch in branches].count("finished")
            fan_outs.append(FanOut(branches, finished))
        return tuple(fan_outs)

    def begin(self, step: Step, parent: StepChain | None, retried: StepChain | None) -> StepChain:
        """Return the chain of a call that has begun, given the chains of its parent and of the call that it retries."""
        chain = retried or self._start_chain(step, parent)
        chain.siblings.in_flight += 1
        (chain.branch or chain).end = "open"
        return chain

    def _start_chain(self, step: Step, parent: StepChain | None) -> StepChain:
        origin = step.parent or get_exchange_id(step.spawned_by or "")
        key = (origin, is_embedding(step.api))
        group = self._latest_groups.get(key)
        if not group or (not group.in_flight and group.ended_at <= step.started_at):
            group = ParallelCalls(step.started_at, previous=group if step.replayed else None)
            self._latest_groups[key] = group
        chain = StepChain(step.id, group, enclosing_branch=None)
        if parent and parent.branch and parent.branch.end == "open":
            chain.enclosing_branch = parent.branch
        self._join(group, chain)
        return chain

    def _join(self, group: ParallelCalls, chain: StepChain) -> None:
        chain.siblings = group
        group.chains.append(chain)
        if len(group.chains) == 2:
            self._fan_outs.append(group)

    def regroup_replayed(self, chain: StepChain, step: Step) -> None:
        """Move an abandoned call into the previous group of siblings, if only the timing of a replay separated them.

        A replay answers the winner at once, often before its sibling has begun.
        """
        previous = chain.siblings.previous
        if not previous or len(chain.siblings.chains) > 1:
            return
        if was_abandoned(step) and step.ended_at <= previous.ended_at + _CANCEL_DELAY:
            chain.siblings.in_flight -= 1
            previous.in_flight += 1
            self._join(previous, chain)

    def end(self, chain: StepChain, step: Step, expects_results: bool, timed_out: bool) -> ParallelCalls | None:
        """Note that a call has ended. If that finishes a branch, return the branch's fan-out."""
        chain.siblings.in_flight -= 1
        chain.siblings.ended_at = max(chain.siblings.ended_at, step.ended_at)
        branch = chain.branch or chain
        chain.end = branch.end = _branch_end(chain, step, expects_results, timed_out)
        if branch.end != "finished":
            return None
        branch.siblings.winner = branch
        branch.siblings.won_at = step.ended_at
        return branch.siblings if chain.branch else None


def _branch_end(chain: StepChain, step: Step, expects_results: bool, timed_out: bool) -> BranchEnd:
    if not step.error:
        return "open" if expects_results else "finished"
    left_too_late = chain.was_overtaken(step) and not chain.is_cancelled(step)
    if was_abandoned(step) and not timed_out and not left_too_late:
        return "cancelled"
    return "failed"


def was_abandoned(step: Step) -> bool:
    """Whether the client disconnected before it had the whole response."""
    return step.error is not None and step.error.kind == "abandoned"
