"""A run as a conversation: at each step, only what is new."""

from collections.abc import Sequence

from msgspec import Struct

from playhead.analysis.tool_errors import has_failed
from playhead.schemas import jsontext
from playhead.schemas.messages import Media, Message, Other, Part, Refusal, Thinking, ToolCall, ToolResult
from playhead.schemas.pieces import Cut
from playhead.schemas.process import Exited
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run, RunSummary, Step
from playhead.wire.dialect import Prompt
from playhead.wire.prompts import PromptReader

_PAGE_CHARACTERS = 600_000  # shared between a run's steps, so that a long run stays light
_SHORTEST_CLIP, _LONGEST_CLIP, _STEP_CLIP = 400, 20_000, 200_000
_MOST_LINES = 200


class Line(Struct, frozen=True):
    kind: str  # system, user, assistant, thinking, refusal, call, result, error, attachment, other or omitted
    text: str
    name: str | None = None  # the tool's
    clipped: int = 0  # characters left out


class Turn(Struct, frozen=True):
    step: Step
    sent: list[Line]
    tools: list[str]  # empty when they are those of the step before
    received: list[Line]


class Transcript(Struct, frozen=True):
    run: RunSummary
    turns: list[Turn]
    numbers: dict[str, int]  # each step's `n` by its id
    stderr: str  # its end, for a run of a command


def transcript_of(run: Run, recording: Recording) -> Transcript:
    clip = min(_LONGEST_CLIP, max(_SHORTEST_CLIP, _PAGE_CHARACTERS // (2 * len(run.steps) + 1)))
    reader = PromptReader()
    calls = {exchange.id: (exchange, body) for exchange, body in recording.calls()}
    names = {call.id: call.name for step in run.steps for call in step.tool_calls}
    setups: dict[str | None, tuple[list[Message], list[str]]] = {}
    turns = []
    for step in run.steps:
        exchange, body = calls[step.id]
        prompt = reader.read(step.api, exchange.request, body) if step.api else Prompt()
        system, tools = setups[step.id] = _system(prompt), [tool.name for tool in prompt.tools]
        old_system, old_tools = setups.get(step.retry_of or step.parent, ([], []))
        new = [] if step.retry_of else _since_last_reply(prompt) if step.parent else _talk(prompt)
        sent = _lines([*(message for message in system if message not in old_system), *new], names)
        if not prompt.messages and not step.retry_of:
            sent = _raw("request", body, clip)
        received = _received(step, exchange.response.body if exchange.response else b"", clip)
        turns.append(Turn(step, _clipped(sent, clip), tools if tools != old_tools else [], _clipped(received, clip)))
    exited = Exited.among(recording.events)
    return Transcript(run.summary(), turns, {step.id: step.n for step in run.steps}, exited.stderr if exited else "")


def whole_turn(step: Step, recording: Recording) -> Turn:
    """One step with all that the model was sent. The recording holds that step alone."""
    [(exchange, body)] = recording.calls()
    prompt = PromptReader().read(step.api, exchange.request, body) if step.api else Prompt()
    names = {call.id: call.name for message in prompt.messages for call in message.calls}
    sent = _lines(prompt.messages, names) or _raw("request", body, _STEP_CLIP)
    received = _received(step, exchange.response.body if exchange.response else b"", _STEP_CLIP)
    tools = [tool.name for tool in prompt.tools]
    return Turn(step, [_clip(line, _STEP_CLIP) for line in sent], tools, [_clip(line, _STEP_CLIP) for line in received])


def _system(prompt: Prompt) -> list[Message]:
    return [message for message in prompt.messages if message.role == "system"]


def _talk(prompt: Prompt) -> list[Message]:
    return [message for message in prompt.messages if message.role != "system"]


def _since_last_reply(prompt: Prompt) -> list[Message]:
    talk = _talk(prompt)
    end = len(talk)
    while end and talk[end - 1].role == "assistant":  # a prefill is new too
        end -= 1
    start = next((index + 1 for index in range(end - 1, -1, -1) if talk[index].role == "assistant"), 0)
    return talk[start:]


def _lines(messages: Sequence[Message], names: dict[str | None, str]) -> list[Line]:
    return [line for message in messages for part in message.parts for line in _part_lines(message.role, part, names)]


def _part_lines(role: str, part: Part, names: dict[str | None, str]) -> list[Line]:
    match part:
        case ToolCall():
            return [_call(part.name, part.arguments)]
        case ToolResult():
            name = part.name or names.get(part.call_id)
            return [Line("error" if has_failed(part) else "result", part.text, name), *map(_attachment, part.media)]
        case Media():
            return [_attachment(part)]
        case Other():
            return [Line("other", jsontext.dumps(part.value).decode(), part.kind)]
    kind = "thinking" if isinstance(part, Thinking) else "refusal" if isinstance(part, Refusal) else role
    return [Line(kind, part.text)] if part.text else []


def _call(name: str, arguments: object) -> Line:
    return Line("call", arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode(), name)


def _attachment(media: Media) -> Line:
    where = f"{len(media.data) * 3 // 4:,} bytes" if media.data else media.url or "no address"
    return Line("attachment", f"{media.media_type}, {where}")


def _received(step: Step, body: bytes, clip: int) -> list[Line]:
    if not step.api:
        return _raw("response", Cut((body,), (), ()), clip)
    said = (("thinking", step.reasoning), ("assistant", step.text), ("refusal", step.refusal))
    lines = [Line(kind, text) for kind, text in said if text]
    return [*lines, *(_call(call.name, call.arguments) for call in step.tool_calls)]


def _raw(side: str, body: Cut, clip: int) -> list[Line]:
    data = body.join()
    text = data[:clip].decode("utf-8", "replace")
    if "\0" in text or text.count("\ufffd") > 2:
        return [Line("attachment", f"{side} of {len(data):,} bytes, not text")]
    return [Line("other", text, side, max(0, len(data) - clip))] if data else []


def _clip(line: Line, clip: int) -> Line:
    return Line(line.kind, line.text[:clip], line.name, line.clipped + max(0, len(line.text) - clip))


def _clipped(lines: list[Line], clip: int) -> list[Line]:
    if (extra := len(lines) - _MOST_LINES) > 0:
        half = _MOST_LINES // 2
        lines = [*lines[:half], Line("omitted", f"{extra:,} more, on the step's own page"), *lines[-half:]]
    return [_clip(line, max(_SHORTEST_CLIP, clip * 2 // max(2, len(lines)))) for line in lines]
