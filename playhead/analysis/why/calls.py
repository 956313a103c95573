"""Lists the calls of a run that a contrast compares, with what is known about their tools."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from playhead.analysis.digests import mask_ids
from playhead.analysis.linking.tool_traffic import normalize_name
from playhead.analysis.why.effects import ToolClues
from playhead.schemas.readings import Reading
from playhead.schemas.runs import Run
from playhead.schemas.stats import VersionText
from playhead.schemas.steps import Step
from playhead.wire.mcp import AnnotatedTool


class MadeCall(NamedTuple):
    """A call to a tool, or an HTTP request that no model asked for."""

    step: Step
    name: str
    arguments: Any
    result: str

    @property
    def has_failed(self) -> bool:
        return self.step.error is not None


class ObservedRun(NamedTuple):
    """A run as a contrast reads it."""

    run: Run
    calls: list[MadeCall]
    clues: dict[str, ToolClues]  # by the tool's name


def observe_run(
    run: Run,
    readings: Sequence[Reading],
    versions: Mapping[str, VersionText],
    annotated: Mapping[str, Sequence[AnnotatedTool]],
) -> ObservedRun:
    """List a run's calls. `versions` has the tools that its models were offered, and `annotated` has the tools of each
    MCP server.
    """
    http_steps = {reading.step.id for reading in readings if reading.facts.wire and not reading.step.is_billed}
    calls = []
    for step in run.steps:
        if step.tool and step.tool.name:
            calls.append(MadeCall(step, step.tool.name, step.tool.arguments, step.tool.result or ""))
        elif step.id in http_steps:
            path = (step.path or "").partition("?")[0]
            calls.append(MadeCall(step, f"{step.method} {step.upstream}{_mask_path(path)}", {"path": step.path}, ""))

    settings = _find_settings(readings)
    descriptions: dict[str, str] = {}
    for version in dict.fromkeys(step.version for step in run.steps if step.version):
        descriptions |= {tool.name: tool.description for tool in versions[version].tools}

    clues: dict[str, ToolClues] = {}
    for call in calls:
        description = descriptions.get(call.name)
        if call.name not in clues:
            is_read_only = _find_annotation(call, description, annotated)
            clues[call.name] = ToolClues(settings.get(call.name), is_read_only, None, description)
        is_plain_http = not call.step.tool or call.step.tool.seen == "http"
        # A tool may read before it writes, so any other method counts for more than GET.
        if is_plain_http and clues[call.name].method in (None, "GET"):
            clues[call.name] = clues[call.name]._replace(method=call.step.method)
    return ObservedRun(run, calls, clues)


def _mask_path(path: str) -> str:
    return "/".join("…" if segment.isdigit() else mask_ids(segment) for segment in path.split("/"))


def _find_settings(readings: Iterable[Reading]) -> dict[str, bool]:
    """Return the `side_effects` setting of each called tool that had one when the run was read."""
    settings: dict[str, bool] = {}
    for reading in readings:
        step = reading.step
        facts = reading.facts
        settings |= {step.tool_calls[position].name: True for position in facts.side_effects}
        settings |= {step.tool_calls[position].name: False for position in facts.read_only}
        if step.tool and facts.wire and (facts.wire.side_effects or facts.wire.read_only):
            settings[step.tool.name] = facts.wire.side_effects
    return settings


def _find_annotation(
    call: MadeCall, description: str | None, annotated: Mapping[str, Sequence[AnnotatedTool]]
) -> bool | None:
    """Return whether the call's MCP server says that the tool only reads. A client may prefix the tool's name."""
    name = normalize_name(call.name)
    matches = []
    for server, tools in annotated.items():
        for tool in tools:
            is_its_server = server == call.step.upstream or tool.description == description
            if is_its_server and name.endswith(normalize_name(tool.name)):
                matches.append(tool)
    if not matches:
        return None
    return max(matches, key=lambda tool: len(tool.name)).is_read_only
