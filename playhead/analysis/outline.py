"""Finds the rounds of a loop: a tool that is called again, or a model that is asked for another draft.

A run's tree, laid out as rows: retries under their call, sub-agents under their tool, branches side by side.

What fills a request's context. It is measured in characters, since providers give only the total of tokens.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from playhead.analysis.formatting import fan_out_text
from playhead.analysis.versions import DiffSpan, is_a_revision, word_diff
from playhead.schemas import jsontext
from playhead.schemas.messages import (
    Message,
    OtherPart,
    RefusalPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.schemas.runs import Run, Step
from playhead.wire.providers.base import Prompt
from playhead.wire.values import media_in


class ContextUsage(Struct, frozen=True):
    system: int
    tools: int
    history: int  # all that the user and the model said
    results: int
    attachments: int  # how many; they have no characters
    is_partial: bool  # the provider keeps earlier turns, which the request only names


class _Sizes(NamedTuple):
    system: int = 0
    tools: int = 0
    history: int = 0
    results: int = 0
    attachments: int = 0


class ContextMeter:
    """It measures each message once, however many requests repeat it."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Message | Tool, _Sizes]] = {}  # holding the item keeps its id unique

    def measure(self, prompt: Prompt) -> ContextUsage | None:
        shown: list[Message | Tool] = [*prompt.messages, *(tool for tool in prompt.tools if not tool.deferred)]
        if not shown:
            return None
        before, self._known = self._known, {}
        for item in shown:
            self._known[id(item)] = before.get(id(item)) or (item, _sizes(item))
        sums = _Sizes(*map(sum, zip(*(self._known[id(one)][1] for one in shown), strict=True)))
        return ContextUsage(**sums._asdict(), is_partial=bool(prompt.continues or prompt.conversation))


def _sizes(item: Message | Tool) -> _Sizes:
    if isinstance(item, Tool):
        return _Sizes(tools=len(item.name) + len(item.description) + _length(item.parameters))
    said = results = 0
    for part in item.parts:
        if isinstance(part, ToolResultPart):
            results += len(part.text)
        elif isinstance(part, ToolCallPart):
            said += len(part.name) + _length(part.arguments)
        elif isinstance(part, TextPart | ThinkingPart | RefusalPart):
            said += len(part.text)
        elif isinstance(part, OtherPart):
            said += _length(part.value)
    system, history = (said, 0) if item.role == "system" else (0, said)
    return _Sizes(system=system, history=history, results=results, attachments=len(media_in([item])))


def _length(value: object) -> int:
    return 0 if value is None else len(value if isinstance(value, str) else jsontext.dumps(value).decode())


_TOP = ""


class OutlineRow(NamedTuple):
    step: Step
    depth: int
    heading: str | None  # of the fan-out that begins here


def outline(run: Run) -> Iterator[OutlineRow]:
    steps = {step.id: step for step in run.steps}
    group_of = {branch.step: fan.branches[0].step for fan in run.fan_outs for branch in fan.branches}
    headings = {
        steps[fan.branches[0].step].spawned_by or fan.branches[0].step: fan_out_text(fan) for fan in run.fan_outs
    }
    # A place holds rows, and places of its own. Each is named after the step that it belongs to.
    places: defaultdict[str, list[Step | str]] = defaultdict(list)
    inner: dict[str, str] = {}  # by step, where its tool calls go and the turn that answers them
    outer: dict[str, str] = {}  # and where a turn goes that follows its final answer
    first_try: dict[str, str] = {}
    for step in run.steps:
        if step.retry_of in first_try:
            first = first_try[step.id] = first_try[step.retry_of]
            place, inner[step.id], outer[step.id] = f"under {first}", inner[first], outer[first]
        else:
            first_try[step.id] = step.id
            place = around = _place_of(step, steps, inner, outer)
            if step.id in group_of and not step.spawned_by:
                if (group := f"beside {group_of[step.id]}") not in places:
                    places[place].append(group)
                places[group].append(place := f"branch {step.id}")
            elif step.parent in inner and place == inner[step.parent]:
                around = outer[step.parent]
            inner[step.id], outer[step.id] = place, around
        places[place] += [step, f"under {step.id}"]
    stack = [(iter(places[_TOP]), 0)]
    while stack:
        items, depth = stack[-1]
        if (item := next(items, None)) is None:
            stack.pop()
        elif isinstance(item, Step):
            yield OutlineRow(item, depth, headings.get(item.id))
        elif item in places:
            stack.append((iter(places[item]), depth + (not item.startswith("branch"))))


def _place_of(step: Step, steps: dict[str, Step], inner: dict[str, str], outer: dict[str, str]) -> str:
    if step.spawned_by in inner:
        return f"under {step.spawned_by}"
    if step.parent not in inner:
        return _TOP
    return inner[step.parent] if step.tool or steps[step.parent].tool_calls else outer[step.parent]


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
