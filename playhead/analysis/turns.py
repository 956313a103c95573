"""One step as a turn of a conversation: either what is new in it, or all that was sent."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis import versions
from playhead.analysis.context_fill import ContextMeter, ContextUsage
from playhead.analysis.lines import (
    SHORTEST_CLIP,
    TranscriptLine,
    arguments_of,
    attachment,
    cut,
    lines_of,
    outcome_of,
    raw_lines,
)
from playhead.analysis.reading.replies import said_in
from playhead.analysis.rounds import Round
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Message, TextPart, Tool
from playhead.schemas.pieces import SplitBody
from playhead.schemas.recording import Recording, with_request_body
from playhead.schemas.runs import Finding, Gate, Run, Step
from playhead.schemas.stats import VersionText
from playhead.wire import mcp
from playhead.wire.attachments import media_in
from playhead.wire.dialect import Prompt
from playhead.wire.prompts import PromptReader

_STEP_CLIP, _STEP_CHARACTERS = 200_000, 2_000_000
_IMAGE_SIGNS = (b"image/", b"image_generation")  # few replies have one, so few are read again


class Turn(Struct, frozen=True):
    step: Step
    sent: list[TranscriptLine]
    tools: list[str]  # empty when they are those of the step before
    received: list[TranscriptLine]
    depth: int = 0
    heading: str | None = None
    findings: Sequence[Finding] = ()
    gates: Sequence[Gate] = ()
    context: ContextUsage | None = None
    handoff: str = ""  # the diff of its prompt and tools
    round: Round | None = None


class _Setup(NamedTuple):
    """What the next request is held against."""

    system: Sequence[Message] = ()
    tools: tuple[Tool, ...] = ()
    last_text: str = ""

    @classmethod
    def of(cls, prompt: Prompt) -> "_Setup":
        return cls(_system(prompt), prompt.tools, prompt.messages[-1].text if prompt.messages else "")

    def beside(self, other: "_Setup") -> VersionText:
        """Of a tool that only one of the two has, the description says enough."""
        shared = {tool.name for tool in other.tools}
        tools = tuple(tool if tool.name in shared else replace(tool, parameters=None) for tool in self.tools)
        return VersionText("\n".join(message.text for message in self.system), tools)


class TurnBuilder:
    """Give it a run's steps in their order. It leaves out of each what an earlier one has shown."""

    def __init__(self, run: Run, recording: Recording, clip: int) -> None:
        self._recording = recording
        self._clip = clip
        self._reader, self._meter = PromptReader(is_bounded=False), ContextMeter()
        self._steps = {step.id: step for step in run.steps}
        self._names = {call.id: call.name for step in run.steps for call in step.tool_calls}
        self._told = {(step.parent, step.tool.result) for step in run.steps if step.tool}  # in a tool step already
        self._on_the_wire: defaultdict[str | None, list[str | None]] = defaultdict(list)  # results, by asker
        for step in run.steps:
            if step.tool and step.tool.exchanges:
                self._on_the_wire[step.parent].append(step.tool.result)
        self._first_lists = {step.version: step.id for step in reversed(run.steps) if step.rpc and not step.tool}
        self._setups: dict[str, _Setup] = {}

    def turn(self, step: Step) -> Turn:
        if step.tool or not (call := self._recording.call(step.id)):
            return Turn(step, arguments_of(step), [], outcome_of(step))
        exchange, body = call
        if step.rpc and (brief := self._brief_turn(step, exchange, body)):
            return brief
        prompt = self._prompt(step)
        old, setup = self._setup(step.retry_of or step.parent), _Setup.of(prompt)
        self._setups[step.id] = setup
        new = [] if step.retry_of else _since_last_reply(prompt) if step.parent else _talk(prompt)
        if old.last_text and len(new) == 1 and new[0].text != old.last_text and new[0].text.startswith(old.last_text):
            new = [
                Message(new[0].role, (TextPart(new[0].text[len(old.last_text) :].strip()),))
            ]  # it has grown in place
        lines = lines_of([*(message for message in setup.system if message not in old.system), *new], self._names)
        sent = list(self._untold(step.parent, lines)) if step.parent else lines
        if not prompt.messages and not step.retry_of:
            sent = raw_lines("request", body.join(), self._clip)
        said = [line for line in _received(step, exchange, self._clip) if step.error or line.kind != "call"]
        tools, old_tools = ([tool.name for tool in one.tools] for one in (setup, old))
        handoff = versions.diff(old.beside(setup), setup.beside(old))[: self._clip] if step.handoff else ""
        return Turn(
            step, sent, tools * (tools != old_tools), said, context=self._meter.measure(prompt), handoff=handoff
        )

    def _prompt(self, step: Step) -> Prompt:
        call = self._recording.call(step.id)
        return self._reader.read(step.api, call[0].request, call[1]) if call and step.api else Prompt()

    def _setup(self, id: str | None) -> _Setup:
        if not id or id not in self._steps:
            return _Setup()
        return self._setups.get(id) or _Setup.of(self._prompt(self._steps[id]))

    def _untold(self, parent: str, lines: list[TranscriptLine]) -> Iterator[TranscriptLine]:
        """What the model was told of a result is shown if it is not what the tool returned."""
        seen = set(map(_letters, self._on_the_wire.get(parent, ())))
        for line in lines:
            if line.kind not in ("result", "error"):
                yield line
            elif (parent, line.text) not in self._told and not (seen and _letters(line.text) in seen):
                yield replace(line, kind="told") if seen else line

    def _brief_turn(self, step: Step, exchange: Exchange, body: SplitBody) -> Turn | None:
        """MCP's handshakes and lists are in every run, and tell little. Their bodies are a click away."""
        rpc = mcp.rpc_of(with_request_body(exchange, body.join()).request)
        if not rpc or rpc.role is mcp.RpcKind.WORK:
            return None
        is_news = step.version and self._first_lists.get(step.version) == step.id
        listed = mcp.tools_in(exchange.response.body) if exchange.response and is_news else ()
        return Turn(step, [], [tool.name for tool in listed], [])


def _letters(text: str | None) -> str:
    """The same for a value as JSON and as Python prints it."""
    return re.sub(r"[^\w-]+|none|null", "", (text or "").casefold())


def whole_turn(step: Step, recording: Recording) -> Turn:
    """One step with all that the model was sent. The recording holds that step alone."""
    if step.tool:
        turn = Turn(step, arguments_of(step), [], outcome_of(step))
    else:
        [(exchange, body)] = recording.calls()
        prompt = PromptReader().read(step.api, exchange.request, body) if step.api else Prompt()
        names = {call.id: call.name for message in prompt.messages for call in message.calls}
        sent = lines_of(prompt.messages, names) or raw_lines("request", body.join(), _STEP_CLIP)
        tools, received = [tool.name for tool in prompt.tools], _received(step, exchange, _STEP_CLIP)
        turn = Turn(step, sent, tools, received, context=ContextMeter().measure(prompt))
    clip = _STEP_CLIP
    while clip > SHORTEST_CLIP and sum(min(clip, len(line.text)) for line in turn.sent) > _STEP_CHARACTERS:
        clip //= 2
    sent, received = [cut(line, clip) for line in turn.sent], [cut(line, _STEP_CLIP) for line in turn.received]
    return replace(turn, sent=sent, received=received)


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


def _received(step: Step, exchange: Exchange, clip: int) -> list[TranscriptLine]:
    body = exchange.response.body if exchange.response else b""
    if not step.api:
        return raw_lines("response", body, clip)
    said = said_in(exchange) if any(sign in body for sign in _IMAGE_SIGNS) else None
    return [*outcome_of(step), *map(attachment, media_in([said] if said else []))]
