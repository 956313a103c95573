"""A run as a conversation: at each step, only what is new.

One step as a turn of a conversation: either what is new in it, or all that was sent.

The lines of a transcript: each is one part of a message, cut to a length.

The images in messages that are safe to show: rasters that came inline, known by their own first bytes.
"""

import base64
import binascii
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis import versions
from playhead.analysis.findings.summary import is_a_halt
from playhead.analysis.formatting import headline
from playhead.analysis.outline import ContextMeter, ContextUsage, OutlineRow, Round, Rounds, outline
from playhead.analysis.reading.replies import said_in
from playhead.analysis.reading.tool_results import failure_in
from playhead.analysis.runs import PLAIN_ERRORS
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import Recording, with_request_body
from playhead.schemas import jsontext
from playhead.schemas.events import Exited
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import (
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
from playhead.schemas.runs import Finding, Gate, Run, Step
from playhead.schemas.stats import VersionText
from playhead.wire import mcp
from playhead.wire.providers.base import Prompt
from playhead.wire.requests import PromptReader
from playhead.wire.values import media_in

_STARTS = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


def image_key(media: MediaPart) -> str | None:
    """None for all else, such as an SVG, which can hold a script, or a URL, which is never fetched."""
    if not (media.data and _type_of(_decoded(media.data[:24]))):
        return None
    return hashlib.sha256(media.data.encode("utf-8", "replace")).hexdigest()[:16]


def find_image(messages: Iterable[Message], key: str) -> tuple[str, bytes] | None:
    """Its type and its bytes."""
    for media in media_in(messages):
        if image_key(media) == key and (kind := _type_of(data := _decoded(media.data or ""))):
            return kind, data
    return None


def _decoded(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")  # this takes the usual alphabet as well
    except (binascii.Error, ValueError):
        return b""


def _type_of(data: bytes) -> str | None:
    return next((kind for kind, start in _STARTS.items() if start.match(data)), None)


SHORTEST_CLIP = 400
_MOST_LINES = 200


class TranscriptLine(Struct, frozen=True):
    kind: str  # system, user, assistant, thinking, refusal, call, result, error, told, attachment, other or omitted
    text: str
    name: str | None = None  # the tool's
    clipped: int = 0  # characters left out
    image: str | None = None  # the key of an attachment that can be shown


def lines_of(messages: Sequence[Message], names: dict[str | None, str]) -> list[TranscriptLine]:
    """`names` are those of tool calls, by their ids."""
    return [line for message in messages for part in message.parts for line in _part_lines(message.role, part, names)]


def _part_lines(role: str, part: Part, names: dict[str | None, str]) -> list[TranscriptLine]:
    match part:
        case ToolCallPart():
            return [_call(part.name, part.arguments)]
        case ToolResultPart():
            name = part.name or names.get(part.call_id)
            return [
                TranscriptLine("error" if failure_in(part) else "result", part.text, name),
                *map(attachment, part.media),
            ]
        case MediaPart():
            return [attachment(part)]
        case OtherPart():
            return [TranscriptLine("other", jsontext.dumps(part.value).decode(), part.kind)]
    kind = "thinking" if isinstance(part, ThinkingPart) else "refusal" if isinstance(part, RefusalPart) else role
    return [TranscriptLine(kind, part.text)] if part.text else []


def _call(name: str | None, arguments: object) -> TranscriptLine:
    return TranscriptLine("call", arguments if isinstance(arguments, str) else jsontext.dumps(arguments).decode(), name)


def attachment(media: MediaPart) -> TranscriptLine:
    where = f"{len(media.data) * 3 // 4:,} bytes" if media.data else media.url or "no address"
    return TranscriptLine("attachment", f"{media.media_type}, {where}", image=image_key(media))


def arguments_of(step: Step) -> list[TranscriptLine]:
    return [_call(None, step.tool.arguments)] if step.tool and step.tool.arguments is not None else []


def outcome_of(step: Step) -> list[TranscriptLine]:
    """What a model said, or a tool returned."""
    if step.tool:
        kind = "error" if step.error and not step.cancelled else "result"
        return [] if step.tool.result is None else [TranscriptLine(kind, step.tool.result)]
    said = (("thinking", step.reasoning), ("assistant", step.text), ("refusal", step.refusal))
    lines = [TranscriptLine(kind, text) for kind, text in said if text]
    return [*lines, *(_call(call.name, call.arguments) for call in step.tool_calls)]


def raw_lines(side: str, data: bytes, clip: int) -> list[TranscriptLine]:
    text = data[:clip].decode("utf-8", "replace")
    if "\0" in text or text.count("\ufffd") > 2:
        return [TranscriptLine("attachment", f"{side} of {len(data):,} bytes, not text")]
    return [TranscriptLine("other", text, side, max(0, len(data) - clip))] if data else []


def cut(line: TranscriptLine, clip: int) -> TranscriptLine:
    return replace(line, text=line.text[:clip], clipped=line.clipped + max(0, len(line.text) - clip))


def cut_all(lines: list[TranscriptLine], clip: int) -> list[TranscriptLine]:
    """They share twice the length between them."""
    if (extra := len(lines) - _MOST_LINES) > 0:
        half = _MOST_LINES // 2
        lines = [*lines[:half], TranscriptLine("omitted", f"{extra:,} more, on the step's own page"), *lines[-half:]]
    return [cut(line, max(SHORTEST_CLIP, clip * 2 // max(2, len(lines)))) for line in lines]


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


_PAGE_CHARACTERS = 600_000  # shared between the steps, so that a long run stays light
_LONGEST_CLIP = 20_000


class Transcript(Struct, frozen=True):
    run: Run  # without its steps
    turns: list[Turn]  # in the order of the run's tree
    numbers: dict[str, int]  # each step's `n` by its id
    stderr: str  # its end, for a run of a command
    headline: str


def transcript_of(run: Run, recording: Recording, rows: Sequence[OutlineRow] | None = None) -> Transcript:
    """`rows` are some of the run's outline. The recording then needs only the `calls_behind` them."""
    rows = list(outline(run)) if rows is None else rows
    clip = min(_LONGEST_CLIP, max(SHORTEST_CLIP, _PAGE_CHARACTERS // (2 * len(rows) + 1)))
    news, rounds = TurnBuilder(run, recording, clip), Rounds(run)
    bare = {row.step.id: news.turn(row.step) for row in sorted(rows, key=lambda row: row.step.n)}
    findings: defaultdict[str | None, list[Finding]] = defaultdict(list)
    gates: defaultdict[str | None, list[Gate]] = defaultdict(list)
    for finding in run.findings:
        findings[finding.step] += [finding] * (finding.kind not in PLAIN_ERRORS and not is_a_halt(finding))
    for gate in run.gates:
        gates[gate.step].append(gate)
    turns = [
        replace(
            bare[step.id],
            step=replace(step, tool=step.tool and replace(step.tool, result=None)),
            sent=cut_all(bare[step.id].sent, clip),
            received=cut_all(bare[step.id].received, clip),
            depth=depth,
            heading=heading,
            findings=findings[step.id],
            gates=gates[step.id],
            round=rounds.of(step),
        )
        for step, depth, heading in rows
    ]
    exited = Exited.among(recording.events)
    return Transcript(replace(run, steps=()), turns, run.numbers, exited.stderr if exited else "", headline(run))


def calls_behind(rows: Sequence[OutlineRow]) -> list[str]:
    steps = [row.step for row in rows if not row.step.tool]
    return sorted({id for step in steps for id in (step.id, step.retry_of or step.parent) if id})
