"""A run's tree, laid out as rows: retries under their call, sub-agents under their tool, branches side by side."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from playhead.analysis.wording import fan_out_text
from playhead.schemas.runs import Run, Step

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
