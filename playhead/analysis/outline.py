"""Works out the structure that a run's page shows: the tree of steps, the rounds of a loop, and the context's size."""

import json
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from playhead.analysis.formatting import format_fan_out
from playhead.analysis.shell.commands import find_commands
from playhead.analysis.word_diff import DiffSpan, is_revision, word_diff
from playhead.schemas import jsontext
from playhead.schemas.messages import MediaPart, Message, OtherPart, Part, Tool, ToolCallPart, ToolResultPart
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step
from playhead.wire.neutral import Prompt
from playhead.wire.values import find_media

# The tree


class OutlineRow(NamedTuple):
    """One step in the tree of a run."""

    step: Step
    depth: int
    heading: str | None  # describes the fan-out that begins at this row


def outline(run: Run) -> Iterator[OutlineRow]:
    """Lay out a run as rows: retries under their call, sub-agents under their tool, and branches one after another."""
    steps = {step.id: step for step in run.steps}
    headings = {}
    for fan_out in run.fan_outs:
        first = steps[fan_out.branches[0].step]
        headings[first.spawned_by or first.id] = format_fan_out(fan_out)

    # A stack replaces recursion, because branches may nest as deeply as the run is long.
    stack = [(iter(_TreeBuilder(run).root.items), 0)]
    while stack:
        items, depth = stack[-1]
        item = next(items, None)
        if item is None:
            stack.pop()
        elif isinstance(item, Step):
            yield OutlineRow(item, depth, headings.get(item.id))
        else:
            stack.append((iter(item.items), depth + item.indent))


@dataclass(eq=False, slots=True)
class _Section:
    """A stretch of the outline, which holds steps and other sections."""

    indent: int = 1
    items: list["Step | _Section"] = field(default_factory=list)


class _Position(NamedTuple):
    """The sections in which to put the steps that follow a given step."""

    below: _Section  # for its retries, or for a tool step's sub-agents
    own: _Section  # for its tool calls, and the turn that answers them
    after_answer: _Section  # for a turn that follows its final answer, which leaves the branch


class _TreeBuilder:
    """Sorts the steps of a run into nested sections."""

    def __init__(self, run: Run) -> None:
        self.root = _Section()
        self._steps = {step.id: step for step in run.steps}
        self._positions: dict[str, _Position] = {}
        self._first_tries: dict[str, _Position] = {}  # by step, the position of the call's first try
        self._fan_outs: dict[str, _Section] = {}  # by the first step of each branch
        for fan_out in run.fan_outs:
            self._fan_outs |= dict.fromkeys([branch.step for branch in fan_out.branches], _Section())
        for step in run.steps:
            self._add(step)

    def _add(self, step: Step) -> None:
        if first_try := self._first_tries.get(step.retry_of or ""):
            section = first_try.below
            position = first_try._replace(below=_Section())
        else:
            position = first_try = self._find_position(step)
            section = position.own
        section.items += [step, position.below]
        self._positions[step.id] = position
        self._first_tries[step.id] = first_try

    def _find_position(self, step: Step) -> _Position:
        parent = self._positions.get(step.parent or "")
        section = self._find_section(step, parent)
        fan_out = self._fan_outs.get(step.id)
        if fan_out and not step.spawned_by:  # sub-agents are already grouped under their tool steps
            if not fan_out.items:
                section.items.append(fan_out)
            branch = _Section(indent=0)
            fan_out.items.append(branch)
            return _Position(_Section(), own=branch, after_answer=section)
        if parent and section is parent.own:
            return _Position(_Section(), own=section, after_answer=parent.after_answer)
        return _Position(_Section(), own=section, after_answer=section)

    def _find_section(self, step: Step, parent: _Position | None) -> _Section:
        if caller := self._positions.get(step.spawned_by or ""):
            return caller.below
        if not parent:
            return self.root
        if step.tool or self._steps[step.parent or ""].tool_calls:
            return parent.own
        return parent.after_answer


# Rounds


class Round(Struct, frozen=True):
    """How a step differs from the last call of the same tool, or from the last answer of the same module."""

    number: int
    """Which round this is. Numbers start at 2, because the first round has nothing to be compared with."""
    after: str
    """The id of the step in the round before."""
    what: str
    """What is compared: `arguments` for a tool, or `answer` for a model."""
    changes: list[DiffSpan]
    """The differences, word by word. Empty if the two are the same."""


class _RoundLink(NamedTuple):
    """A step's round number, and the step in the round before."""

    number: int
    previous: Step


class Rounds:
    """Finds the rounds of a loop: a tool that is called again, or a model that is asked for another draft."""

    def __init__(self, run: Run) -> None:
        self._links: dict[str, _RoundLink] = {}
        self._rejected = {gate.step for gate in run.gates if not gate.ok}
        self._latest_answer: Step | None = None
        latest: dict[Hashable, Step] = {}
        callers: dict[str | None, str | None] = {}  # by step, the tool step whose sub-agent it belongs to
        for step in run.steps:
            callers[step.id] = step.spawned_by or callers.get(step.parent)
            if role := _round_role(step):
                key = (callers[step.id], role)
                self._add(step, latest.get(key))
                latest[key] = step

    def _add(self, step: Step, previous: Step | None) -> None:
        if previous and self._is_next_round(previous, step):
            link = self._links.get(previous.id)
            self._links[step.id] = _RoundLink(link.number + 1 if link else 2, previous)
        if not step.tool:
            self._latest_answer = step

    def _is_next_round(self, previous: Step, step: Step) -> bool:
        overlaps = previous.ended_at > step.started_at
        if step.tool:  # calls of the same turn are not rounds
            return step.parent != previous.parent or (not step.parent and not overlaps)
        if overlaps:
            return False
        # Consecutive answers may belong to a chat or a list of tasks, where an answer does not revise the last one.
        was_reviewed = previous.id in self._rejected or previous is not self._latest_answer
        return was_reviewed or is_revision(previous.text, step.text)

    def get(self, step: Step) -> Round | None:
        link = self._links.get(step.id)
        if not link:
            return None
        old = _compared_text(link.previous)
        new = _compared_text(step)
        changes = [] if old == new else word_diff(old, new)
        return Round(link.number, link.previous.id, "arguments" if step.tool else "answer", changes)


def _round_role(step: Step) -> tuple[str, ...] | None:
    """Return what a step shares with its other rounds, or None if the step cannot have rounds."""
    if step.tool:
        if step.retry_of:
            return None
        # A shell's other commands are other work, and not new rounds.
        return "tool", step.tool.name, *find_commands(step.tool.name, step.tool.arguments)
    module = step.module or step.version
    if module and step.text and not step.tool_calls and not step.error:
        return "model", module
    return None


def _compared_text(step: Step) -> str:
    if step.tool:
        return json.dumps(step.tool.arguments, ensure_ascii=False, sort_keys=True)
    return step.text


# The context


class ContextUsage(Struct, frozen=True):
    """What fills a request's context. It is measured in characters, since providers report only total tokens."""

    system: int
    """The characters of the system prompt."""
    tools: int
    """The characters of the tools' names, descriptions and schemas."""
    history: int
    """The characters of everything that the user and the model said."""
    results: int
    """The characters of the tool results."""
    attachments: int
    """The number of images and other attachments, which have no characters."""
    is_partial: bool
    """Whether the provider stores earlier turns, which the request only names."""


class _ItemSize(NamedTuple):
    """What one message or tool adds to each field of `ContextUsage`."""

    system: int = 0
    tools: int = 0
    history: int = 0
    results: int = 0
    attachments: int = 0


class ContextMeter:
    """Measures the requests of a run, reusing the sizes of the messages that one request repeats from the last."""

    def __init__(self) -> None:
        self._sizes: dict[int, _ItemSize] = {}  # by `id()`
        self._items: list[Message | Tool] = []  # kept alive so that no other object gets their ids

    def measure(self, prompt: Prompt) -> ContextUsage | None:
        items: list[Message | Tool] = [*prompt.messages, *(tool for tool in prompt.tools if not tool.deferred)]
        if not items:
            return None
        sizes = [self._sizes.get(id(item)) or _measure_item(item) for item in items]
        self._sizes = dict(zip(map(id, items), sizes, strict=True))
        self._items = items
        total = _ItemSize(*map(sum, zip(*sizes, strict=True)))
        return ContextUsage(**total._asdict(), is_partial=bool(prompt.continues or prompt.conversation))


def _measure_item(item: Message | Tool) -> _ItemSize:
    if isinstance(item, Tool):
        return _ItemSize(tools=len(item.name) + len(item.description) + _json_length(item.parameters))
    results = sum(len(result.text) for result in item.results)
    text = sum(map(_text_length, item.parts))
    attachments = len(find_media([item]))
    if item.role == "system":
        return _ItemSize(system=text, results=results, attachments=attachments)
    return _ItemSize(history=text, results=results, attachments=attachments)


def _text_length(part: Part) -> int:
    """Count the characters of a part, unless it is a result or an attachment."""
    match part:
        case ToolResultPart() | MediaPart():
            return 0
        case ToolCallPart():
            return len(part.name) + _json_length(part.arguments)
        case OtherPart():
            return _json_length(part.value)
    return len(part.text)


def _json_length(value: object) -> int:
    if value is None:
        return 0
    if isinstance(value, str):
        return len(value)
    return len(jsontext.dumps(value).decode())
