"""Presents a run as a conversation, for the terminal and the dashboard.

Each step becomes a `Turn`, and each part of a message becomes a `TranscriptLine`. In a transcript a turn shows only
what is new at its step. On a step's own page it shows everything that was sent. What a coding agent adds to the
user's words is folded, and a transcript shows it after them.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.boilerplate import split_boilerplate
from playhead.analysis.coding_agents import CodingAgent, find_prompt_owner, list_flagging_tools
from playhead.analysis.error_path import SHOWN_ON_STEP
from playhead.analysis.findings.summary import is_halt
from playhead.analysis.formatting import format_headline
from playhead.analysis.outline import ContextMeter, ContextUsage, OutlineRow, Round, Rounds, outline
from playhead.analysis.reading.responses import response_message
from playhead.analysis.reading.tool_errors import CalledTool, read_outcome
from playhead.analysis.shell.commands import find_searches
from playhead.analysis.transcript_images import image_key
from playhead.analysis.versions import diff_versions
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import Recording, with_request_body
from playhead.schemas import jsontext
from playhead.schemas.events import Exited
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import (
    Api,
    MediaPart,
    Message,
    OtherPart,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.schemas.runs import Finding, Gate, Run
from playhead.schemas.stats import VersionText
from playhead.schemas.steps import RequestedCall, Step
from playhead.wire import mcp
from playhead.wire.neutral import Prompt
from playhead.wire.requests import PromptReader
from playhead.wire.values import find_media

MIN_LINE_CHARS = 400  # no line is cut shorter than this
_MAX_LINE_CHARS = 20_000
_MAX_LINES = 200  # on each side of a turn
_TRANSCRIPT_CHARS = 600_000  # shared between the steps, so that a long run's page stays light
_FULL_TURN_LINE_CHARS = 200_000
_FULL_TURN_CHARS = 2_000_000

_IMAGE_MARKERS = (b"image/", b"image_generation")


class TranscriptLine(Struct, frozen=True):
    """One part of a message."""

    kind: str
    """`system`, `user`, `assistant`, `thinking`, `refusal`, `call`, `result`, `error`, `attachment` or `other`. Also
    `told`, for a result as the model got it if the tool returned something else, `injected`, for what a coding
    agent added to a user's message, and `omitted`, for lines left out."""
    text: str
    """The part's text, which may be cut."""
    name: str | None = None
    """The tool's name, the kind of an `other` part, or what a folded line holds."""
    clipped: int = 0
    """The number of characters that were cut from the text."""
    image: str | None = None
    """The key of an attachment that can be shown as an image."""
    folded: bool = False
    """Whether a coding agent wrote it and not the user, so that it is shown only on request."""


class Turn(Struct, frozen=True):
    """One step, as a turn of a conversation."""

    step: Step
    """The step itself."""
    sent: list[TranscriptLine]
    """What the request said, or a tool's arguments."""
    tools: list[str]
    """The names of the tools that were offered. Empty if they are those of the step before."""
    received: list[TranscriptLine]
    """What the model said, or what the tool returned."""
    depth: int = 0
    """How deep the step is in the run's tree."""
    heading: str | None = None
    """Describes the fan-out that begins here."""
    findings: Sequence[Finding] = ()
    """The step's findings, other than its own error."""
    gates: Sequence[Gate] = ()
    """The gates that checked this step."""
    context: ContextUsage | None = None
    """What fills the request's context. Null if the step is not a model call."""
    handoff: str = ""
    """After an agent transfer, the diff of the system prompt and the tools."""
    round: Round | None = None
    """How the step differs from the round before, if it is part of a loop."""


class Transcript(Struct, frozen=True):
    """A run as a conversation."""

    run: Run
    """The run, without its steps."""
    turns: list[Turn]
    """The steps, in the order of the run's tree."""
    numbers: dict[str, int]
    """Each step's number, by its id."""
    stderr: str
    """The end of the command's stderr, if the run had a command."""
    headline: str
    """How the run went, in one sentence."""


def build_transcript(
    run: Run, recording: Recording, rows: Sequence[OutlineRow] | None = None, is_full: bool = False
) -> Transcript:
    """Build the transcript of a run, or of some `rows` of its outline. For those rows, `recording` needs to hold only
    their `required_exchanges`. With `is_full`, no text is cut.
    """
    if rows is None:
        rows = list(outline(run))
    limit = min(_MAX_LINE_CHARS, max(MIN_LINE_CHARS, _TRANSCRIPT_CHARS // (2 * len(rows) + 1)))
    if is_full:
        limit = sys.maxsize
    builder = TurnBuilder(run, recording, limit)
    whole_turns = {row.step.id: builder.build(row.step) for row in sorted(rows, key=lambda row: row.step.n)}
    findings: defaultdict[str | None, list[Finding]] = defaultdict(list)
    for finding in run.findings:
        if finding.kind not in SHOWN_ON_STEP and not is_halt(finding):
            findings[finding.step].append(finding)
    gates: defaultdict[str | None, list[Gate]] = defaultdict(list)
    for gate in run.gates:
        gates[gate.step].append(gate)
    rounds = Rounds(run)

    turns = []
    for step, depth, heading in rows:
        turn = whole_turns[step.id]
        turn = replace(
            turn,
            sent=clip_lines(_gather_folded(turn.sent), limit),
            received=clip_lines(_gather_folded(turn.received), limit),
        )
        turn = replace(turn, step=_without_result(step), depth=depth, heading=heading)
        turns.append(replace(turn, findings=findings[step.id], gates=gates[step.id], round=rounds.get(step)))
    exited = Exited.find_latest(recording.events)
    return Transcript(replace(run, steps=()), turns, run.numbers, exited.stderr if exited else "", format_headline(run))


def _gather_folded(lines: list[TranscriptLine]) -> list[TranscriptLine]:
    """Put the folded lines last, and join those of each kind, so that the user's words come first."""
    gathered = [line for line in lines if not line.folded]
    for kind in ("injected", "system"):
        if folded := [line for line in lines if line.folded and line.kind == kind]:
            names = ", ".join(dict.fromkeys(line.name or "" for line in folded))
            gathered.append(TranscriptLine(kind, "\n\n".join(line.text for line in folded), names, folded=True))
    return gathered


def _without_result(step: Step) -> Step:
    """Drop a tool's result, which may be huge. The turn's lines have as much of it as is shown."""
    return replace(step, tool=replace(step.tool, result=None)) if step.tool else step


def required_exchanges(rows: Sequence[OutlineRow]) -> list[str]:
    """List the ids of the exchanges that a transcript of these rows reads: their own, and those they follow."""
    ids = set()
    for row in rows:
        if not row.step.tool:
            ids |= {row.step.id, row.step.retry_of or row.step.parent}
    return sorted(filter(None, ids))


def build_full_turn(step: Step, recording: Recording, is_cut: bool = True) -> Turn:
    """Build a turn with everything that was sent. With `is_cut`, very long texts are cut to fit a page."""
    line_limit = _FULL_TURN_LINE_CHARS if is_cut else sys.maxsize
    call = recording.call(step.id)
    if step.tool or call is None:
        turn = _tool_turn(step)
    else:
        exchange, body = call
        prompt = PromptReader().read(step.api, exchange.request, body) if step.api else Prompt()
        calls = {call.id: call for message in prompt.messages for call in message.calls}
        owner = find_prompt_owner(exchange.request.headers, prompt.messages)
        sent = _LineWriter(step.api, calls, owner).write(prompt.messages)
        turn = Turn(
            step,
            sent=sent or _raw_lines("request", body.join(), line_limit),
            tools=[tool.name for tool in prompt.tools],
            received=_response_lines(step, exchange, line_limit),
            context=ContextMeter().measure(prompt),
        )
    if not is_cut:
        return turn

    limit = _FULL_TURN_LINE_CHARS
    while limit > MIN_LINE_CHARS and sum(min(limit, len(line.text)) for line in turn.sent) > _FULL_TURN_CHARS:
        limit //= 2
    sent = [_clip_line(line, limit) for line in turn.sent]
    return replace(turn, sent=sent, received=[_clip_line(line, _FULL_TURN_LINE_CHARS) for line in turn.received])


def _tool_turn(step: Step) -> Turn:
    received = [folded for line in outcome_lines(step) for folded in _fold_appended_boilerplate(line)]
    return Turn(step, sent=argument_lines(step), tools=[], received=received)


def _fold_appended_boilerplate(result: TranscriptLine) -> list[TranscriptLine]:
    """Split off the reminders that a client has put after a tool's result."""
    first, *appended = _user_lines(result.text)
    if first.folded:  # a file may begin like boilerplate
        return [result]
    return [replace(result, text=first.text), *appended]


class _Baseline(NamedTuple):
    """The parts of a request that the next request is compared with."""

    system: Sequence[Message] = ()
    tools: tuple[Tool, ...] = ()
    last_text: str = ""

    @classmethod
    def from_prompt(cls, prompt: Prompt) -> "_Baseline":
        system = [message for message in prompt.messages if message.role == "system"]
        return cls(system, prompt.tools, prompt.messages[-1].text if prompt.messages else "")

    @property
    def tool_names(self) -> list[str]:
        return [tool.name for tool in self.tools]

    def text_to_compare(self, other: "_Baseline") -> VersionText:
        """Return the text for a diff. It leaves out the schema of a tool that `other` lacks, to keep the diff short."""
        shared = set(other.tool_names)
        tools = tuple(tool if tool.name in shared else replace(tool, parameters=None) for tool in self.tools)
        return VersionText("\n".join(message.text for message in self.system), tools)


class TurnBuilder:
    """Builds turns that leave out what an earlier turn has shown. Give it a run's steps in order."""

    def __init__(self, run: Run, recording: Recording, limit: int) -> None:
        self._recording = recording
        self._limit = limit
        self._reader = PromptReader(is_bounded=False)
        self._meter = ContextMeter()
        self._steps = {step.id: step for step in run.steps}
        self._baselines: dict[str, _Baseline] = {}
        self._calls: dict[str | None, RequestedCall] = {}  # by id
        self._shown_results: set[tuple[str | None, str | None]] = set()  # each with the step that asked for it
        self._traffic_results: defaultdict[str | None, list[str | None]] = defaultdict(list)  # by the step that asked
        self._first_listings: dict[str | None, str] = {}  # by version, the first MCP step that listed those tools
        for step in run.steps:
            self._calls |= {call.id: call for call in step.tool_calls}
            if step.tool:
                self._shown_results.add((step.parent, step.tool.result))
                if step.tool.exchanges:
                    self._traffic_results[step.parent].append(step.tool.result)
            elif step.rpc:
                self._first_listings.setdefault(step.version, step.id)

    def build(self, step: Step) -> Turn:
        call = self._recording.call(step.id)
        if step.tool or not call:
            return _tool_turn(step)
        exchange, body = call
        if routine := self._routine_mcp_turn(step, exchange, body):
            return routine

        prompt = self._read_prompt(step)
        before = self._baseline(step.retry_of or step.parent)
        now = self._baselines[step.id] = _Baseline.from_prompt(prompt)
        if prompt.messages or step.retry_of:
            owner = find_prompt_owner(exchange.request.headers, prompt.messages)
            sent = self._new_lines(step, prompt, before, now, owner)
        else:
            sent = _raw_lines("request", body.join(), self._limit)
        received = _response_lines(step, exchange, self._limit)
        if not step.error:  # its calls are steps of their own
            received = [line for line in received if line.kind != "call"]
        turn = Turn(step, sent, [], received, context=self._meter.measure(prompt))
        if now.tool_names != before.tool_names:
            turn = replace(turn, tools=now.tool_names)
        if step.handoff:
            diff = diff_versions(before.text_to_compare(now), now.text_to_compare(before))
            turn = replace(turn, handoff=diff[: self._limit])
        return turn

    def _read_prompt(self, step: Step) -> Prompt:
        call = self._recording.call(step.id)
        if not call or not step.api:
            return Prompt()
        exchange, body = call
        return self._reader.read(step.api, exchange.request, body)

    def _baseline(self, step_id: str | None) -> _Baseline:
        if not step_id or step_id not in self._steps:
            return _Baseline()
        return self._baselines.get(step_id) or _Baseline.from_prompt(self._read_prompt(self._steps[step_id]))

    def _new_lines(
        self, step: Step, prompt: Prompt, before: _Baseline, now: _Baseline, owner: CodingAgent | None
    ) -> list[TranscriptLine]:
        messages = [message for message in now.system if message not in before.system]
        messages += _new_messages(step, prompt, before.last_text)
        lines = _LineWriter(step.api, self._calls, owner).write(messages)
        return list(self._without_shown_results(step.parent, lines)) if step.parent else lines

    def _without_shown_results(self, parent: str, lines: list[TranscriptLine]) -> Iterator[TranscriptLine]:
        """Drop the results that tool steps show.

        A result that differs from what the tool returned is kept, as `told`.
        """
        returned = set(map(_normalize_result, self._traffic_results.get(parent, ())))
        for line in lines:
            if line.kind not in ("result", "error"):
                yield line
            elif (parent, line.text) in self._shown_results:
                continue
            elif not returned:
                yield line
            elif _normalize_result(line.text) not in returned:
                yield replace(line, kind="told")

    def _routine_mcp_turn(self, step: Step, exchange: Exchange, body: SplitBody) -> Turn | None:
        """Return a turn with no bodies for an MCP handshake or list. Those are in every run, and tell little."""
        if not step.rpc:
            return None
        rpc = mcp.parse_rpc(with_request_body(exchange, body.join()).request)
        if not rpc or rpc.kind is mcp.RpcKind.WORK:
            return None
        tools = []
        if exchange.response and step.version and self._first_listings.get(step.version) == step.id:
            tools = [tool.name for tool in mcp.parse_tool_list(exchange.response.body)]
        return Turn(step, sent=[], tools=tools, received=[])


def _new_messages(step: Step, prompt: Prompt, previous_text: str) -> list[Message]:
    """Return the messages, other than system messages, that a step adds. `previous_text` is the text of the previous
    request's last message.
    """
    if step.retry_of:
        return []
    messages = [message for message in prompt.messages if message.role != "system"]
    if step.parent:
        messages = _after_last_response(messages)
    if previous_text and len(messages) == 1:
        text = messages[0].text
        if text != previous_text and text.startswith(previous_text):  # the agent has appended to its last message
            return [Message(messages[0].role, (TextPart(text.removeprefix(previous_text).strip()),))]
    return messages


def _after_last_response(messages: list[Message]) -> list[Message]:
    start = len(messages)
    while start and messages[start - 1].role == "assistant":  # a prefill at the end is new too
        start -= 1
    while start and messages[start - 1].role != "assistant":
        start -= 1
    return messages[start:]


def _normalize_result(text: str | None) -> str:
    """Reduce a result to what its JSON and its Python `repr` have in common."""
    return re.sub(r"[^\w-]+|none|null", "", (text or "").casefold())


# Lines


def argument_lines(step: Step) -> list[TranscriptLine]:
    """Return the line for a tool step's arguments, if it has any."""
    if not step.tool or step.tool.arguments is None:
        return []
    return [_call_line(None, step.tool.arguments)]


def outcome_lines(step: Step) -> list[TranscriptLine]:
    """Return the lines for what a model said or a tool returned."""
    if not step.tool:
        texts = {"thinking": step.reasoning, "assistant": step.text, "refusal": step.refusal}
        lines = [TranscriptLine(kind, text) for kind, text in texts.items() if text]
        return lines + [_call_line(call.name, call.arguments) for call in step.tool_calls]
    if step.tool.result is None:
        return []
    return [TranscriptLine("error" if step.error and not step.cancelled else "result", step.tool.result)]


def _response_lines(step: Step, exchange: Exchange, limit: int) -> list[TranscriptLine]:
    body = exchange.response.body if exchange.response else b""
    if not step.api:
        return _raw_lines("response", body, limit)
    lines = outcome_lines(step)
    # A step does not keep images, so the few responses that may have one are parsed again.
    if any(marker in body for marker in _IMAGE_MARKERS):
        message = response_message(exchange)
        if message:
            lines += map(_attachment_line, find_media([message]))
    return lines


class _LineWriter(NamedTuple):
    """Turns the messages of one request into lines."""

    api: Api | None
    calls: Mapping[str | None, RequestedCall | ToolCallPart]  # by id
    prompt_owner: CodingAgent | None

    def write(self, messages: Sequence[Message]) -> list[TranscriptLine]:
        lines = []
        for message in messages:
            for part in message.parts:
                lines += self._part_lines(message.role, part)
        return lines

    def _part_lines(self, role: str, part: Part) -> list[TranscriptLine]:
        if role == "system" and self.prompt_owner:
            name = f"{self.prompt_owner.name}'s prompt"
            return [TranscriptLine("system", line.text, name, folded=True) for line in _plain_lines(role, part)]
        if role == "user" and isinstance(part, TextPart) and part.text:
            return list(_user_lines(part.text))
        if not isinstance(part, ToolResultPart):
            return _plain_lines(role, part)
        call = self.calls.get(part.call_id) or ToolCallPart(None, "", None)
        name = part.name or call.name
        tool = CalledTool(name, None, find_searches(name, call.arguments), name in list_flagging_tools(self.api))
        kind = "error" if read_outcome(part, tool).error else "result"
        return [TranscriptLine(kind, part.text, name or None), *map(_attachment_line, part.media)]


def _user_lines(text: str) -> Iterator[TranscriptLine]:
    for section in split_boilerplate(text):
        if section.block:
            yield TranscriptLine("injected", section.text, section.block.label, folded=True)
        else:
            yield TranscriptLine("user", section.text)


def _plain_lines(role: str, part: Part) -> list[TranscriptLine]:
    match part:
        case ToolCallPart():
            return [_call_line(part.name, part.arguments)]
        case MediaPart():
            return [_attachment_line(part)]
        case OtherPart():
            return [TranscriptLine("other", jsontext.dumps(part.value).decode(), part.kind)]
    if not part.text:
        return []
    kind = {ThinkingPart: "thinking", RefusalPart: "refusal"}.get(type(part), role)
    return [TranscriptLine(kind, part.text)]


def _call_line(name: str | None, arguments: object) -> TranscriptLine:
    text = arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode()
    return TranscriptLine("call", text, name)


def _attachment_line(media: MediaPart) -> TranscriptLine:
    source = media.url or "no address"
    if media.data:
        source = f"{len(media.data) * 3 // 4:,} bytes"
    return TranscriptLine("attachment", f"{media.media_type}, {source}", image=image_key(media))


def _raw_lines(side: str, body: bytes, limit: int) -> list[TranscriptLine]:
    """Show a body that Playhead does not parse. `side` is "request" or "response"."""
    if not body:
        return []
    text = body[:limit].decode("utf-8", "replace")
    if "\0" in text or text.count("\ufffd") > 2:
        return [TranscriptLine("attachment", f"{side} of {len(body):,} bytes, not text")]
    return [TranscriptLine("other", text, side, clipped=max(0, len(body) - limit))]


def clip_lines(lines: list[TranscriptLine], limit: int) -> list[TranscriptLine]:
    """Cut a single line to `limit` characters. Several lines share a budget of twice `limit`."""
    omitted = len(lines) - _MAX_LINES
    if omitted > 0:
        half = _MAX_LINES // 2
        lines = [*lines[:half], TranscriptLine("omitted", f"{omitted:,} more, on the step's own page"), *lines[-half:]]
    share = max(MIN_LINE_CHARS, limit * 2 // max(2, len(lines)))
    return [_clip_line(line, share) for line in lines]


def _clip_line(line: TranscriptLine, limit: int) -> TranscriptLine:
    return replace(line, text=line.text[:limit], clipped=line.clipped + max(0, len(line.text) - limit))
