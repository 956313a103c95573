"""Finds the rounds of a loop: a tool that is called again, or a model that is asked for another draft."""

import json
from typing import NamedTuple

from msgspec import Struct

from playhead.analysis.word_diff import DiffSpan, is_a_revision, word_diff
from playhead.schemas.runs import Run, Step


class Round(Struct, frozen=True):
    number: int  # from 2
    after: str  # the step of the round before
    what: str  # "arguments" or "answer"
    changes: list[DiffSpan]  # empty if they are the same


class _Link(NamedTuple):
    number: int
    before: Step


class Rounds:
    def __init__(self, run: Run) -> None:
        self._links: dict[str, _Link] = {}
        self._rejected = {gate.step for gate in run.gates if not gate.ok}
        self._spoken = 0  # the number of the latest step that answered in words
        latest: dict[object, Step] = {}
        threads: dict[str | None, str | None] = {}  # by step, the tool step whose sub-agent it belongs to
        for step in run.steps:
            thread = threads[step.id] = step.spawned_by or threads.get(step.parent)
            if not (role := _role(step)):
                continue
            if (before := latest.get((thread, role))) and self._goes_on(before, step):
                earlier = self._links.get(before.id)
                self._links[step.id] = _Link(earlier.number + 1 if earlier else 2, before)
            latest[thread, role] = step
            self._spoken = self._spoken if step.tool else step.n

    def _goes_on(self, before: Step, step: Step) -> bool:
        if step.tool:
            return step.parent != before.parent or (not step.parent and before.ended_at <= step.started_at)
        if before.ended_at > step.started_at:
            return False
        # With nothing in between, it may be a chat or a list of tasks, in which one answer does not revise another.
        is_judged = before.id in self._rejected or self._spoken != before.n
        return is_judged or is_a_revision(before.text, step.text)

    def of(self, step: Step) -> Round | None:
        if not (link := self._links.get(step.id)):
            return None
        old, new = _made(link.before), _made(step)
        changes = [] if old == new else word_diff(old, new)
        return Round(link.number, link.before.id, "arguments" if step.tool else "answer", changes)


def _role(step: Step) -> tuple[str | None, ...] | None:
    if step.tool:
        return None if step.retry_of else ("tool", step.tool.name)
    is_a_draft = step.text and not (step.tool_calls or step.error) and (step.module or step.version)
    return ("model", step.module or step.version) if is_a_draft else None


def _made(step: Step) -> str:
    return json.dumps(step.tool.arguments, ensure_ascii=False, sort_keys=True) if step.tool else step.text
