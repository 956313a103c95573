"""Tracks the tool calls that have no result yet, and reports them as findings if no result ever comes.

When a run ends or goes quiet, each turn that still waits for a result is an `unanswered_call`. That is only advice in
two cases, because frameworks often take a call as a decision or as structured output, and never run it:

- a new conversation began after the call, as happens after a router;
- it is a lone call to a tool that has never run, and the request allowed only calls.

If the agent threw a response away by sending the same history again, its calls do not count at all.

When the command crashes, the open call that stderr names is blamed. If stderr names no call, the first open call is
blamed as a guess, unless the crash was a framework's limit on turns.
"""

import re
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import finding_signature, normalize_error
from playhead.analysis.findings.commands import TrackedCommand
from playhead.analysis.findings.log import Key, KeyKind
from playhead.analysis.findings.workarounds import CallPurpose
from playhead.analysis.formatting import format_count, shorten
from playhead.analysis.reading.tool_errors import find_crash_line
from playhead.schemas.events import Exited
from playhead.schemas.readings import Reading, get_exchange_id
from playhead.schemas.runs import Finding
from playhead.wire.providers.registry import is_embedding

_TURN_LIMIT_ERROR = re.compile(r"MaxTurnsExceeded|GraphRecursionError|UsageLimitExceeded")
_STACK_FRAME = re.compile(r"(?:, in |\bat (?:async )?(?:\w+\.)*)(\w+)")  # a function's name, in Python or JavaScript


@dataclass(eq=False, slots=True)
class TrackedCall:
    """A tool call, with what the analyzer has learned about it so far."""

    step: str
    name: str
    digest: str  # of its name and arguments
    text: str  # for display
    values: tuple[str, ...]  # the arguments that an error may quote
    requested_at: datetime  # when the model call that asked for it began
    purpose: CallPurpose
    commands: tuple[TrackedCommand, ...] = ()  # if the tool is a shell
    followed_job: str = ""  # the id of the running command that it asks about
    expects_result: bool = True  # false for the model's answer, the calls beside it, and an ending
    is_ending: bool = False  # the agent stops after it, as after a transfer to a person
    may_be_answer: bool = False
    is_malformed: bool = False
    is_coercible: bool = False  # it is malformed only in a way that many frameworks correct
    replacement_keys: tuple[Key, ...] = ()  # for a tool that was not offered, the keys that recover the error
    has_side_effects: bool = False
    was_on_wire: bool = False  # its own traffic was recorded
    has_returned: bool = False
    error: str | None = None

    @property
    def success_key(self) -> Key:
        """The key of the success that makes up for this call's failure: that of its command, or else of its tool."""
        if self.commands and not self.is_malformed:
            return self.commands[-1].key
        return (KeyKind.TOOL, self.name)


class CrashFindings(NamedTuple):
    """A command's crash, and the tool call that was running at the time, if any."""

    crash: Finding
    open_call: Finding | None


@dataclass(eq=False, slots=True)
class _PendingTurn:
    """A response whose calls no request has answered yet."""

    calls: list[TrackedCall]  # those that still have no result
    since: datetime
    request: Hashable  # the request's parent and history, which identify a repeat of the request
    failed: list[TrackedCall] = field(default_factory=list)  # those whose own traffic shows that they failed


class PendingCalls:
    """The turns of a run that wait for tool results. Each turn is keyed by the id of its model step."""

    def __init__(self) -> None:
        self._turns: OrderedDict[str, _PendingTurn] = OrderedDict()  # oldest first
        self._blocking: OrderedDict[str, _PendingTurn] = OrderedDict()  # turns that are errors if the run ends now
        self._skippable: set[str] = set()  # the blocking turns that a new conversation would turn into advice
        self._by_request: dict[Hashable, str] = {}
        self._latest_step = ""  # the model call that began last
        self._latest_answers: list[TrackedCall] = []  # the calls of the latest response that expect no result

    @property
    def is_blocked(self) -> bool:
        """Whether the run is incomplete if nothing more happens."""
        return bool(self._blocking)

    @property
    def waiting_since(self) -> datetime | None:
        turn = self._latest_turn()
        return turn.since if turn else None

    @property
    def unreported_failures(self) -> list[TrackedCall]:
        """The latest turn's calls that have failed, although no request has told the model yet."""
        turn = self._latest_turn()
        return turn.failed if turn else []

    def _latest_turn(self) -> _PendingTurn | None:
        return next(reversed(self._turns.values()), None)

    def on_request(self, reading: Reading, starts_branch: bool) -> None:
        """Stop waiting for the turns that a new request answers or leaves behind."""
        step = reading.step
        self._latest_step = step.id
        self._remove(step.parent)
        if not starts_branch:  # if this is the same history again, the agent threw the earlier response away
            self._remove(self._by_request.get((step.parent, reading.facts.asked)))
        opens_conversation = not (step.parent or step.retry_of or step.spawned_by or is_embedding(step.api))
        if opens_conversation:
            for skipped in self._skippable:
                del self._blocking[skipped]
            self._skippable = set()

    def on_response(self, reading: Reading, calls: list[TrackedCall], in_branch: bool) -> None:
        """Start waiting for the calls of a response."""
        step = reading.step
        self._latest_answers = [call for call in calls if not call.expects_result]
        waiting = [call for call in calls if call.expects_result]
        if not waiting:
            return
        turn = _PendingTurn(waiting, step.ended_at, request=(step.parent, reading.facts.asked))
        self._turns[step.id] = turn
        self._by_request[turn.request] = step.id
        if waiting[0].may_be_answer:
            return
        self._blocking[step.id] = turn
        if not in_branch:
            self._skippable.add(step.id)

    def on_traffic(self, tool_step: str, call: TrackedCall) -> None:
        """Note how a tool's own traffic ended. `call` is the tool call of `tool_step`, or a retry of that call.

        Once all its calls have returned, a turn still waits for the next request, but no longer blocks the run.
        """
        model_step = get_exchange_id(tool_step)
        turn = self._turns.get(model_step)
        if not turn or not call.has_returned:
            return
        turn.failed = [earlier for earlier in turn.failed if earlier.digest != call.digest]
        if call.error:
            turn.failed.append(call)
        turn.calls = [other for other in turn.calls if not other.has_returned and other.step != tool_step]
        if not turn.calls:
            self._unblock(model_step)

    def _remove(self, step: str | None) -> None:
        if step and step in self._turns:
            self._by_request.pop(self._turns.pop(step).request, None)
            self._unblock(step)

    def _unblock(self, step: str) -> None:
        self._blocking.pop(step, None)
        self._skippable.discard(step)

    def findings(self, has_exited: bool, except_step: str | None) -> Iterator[Finding]:
        """Yield a finding for each waiting turn, errors first. This is lazy, since a summary needs only the first
        finding.
        """
        ending = "the command ended" if has_exited else "the run went quiet"
        for step, turn in self._blocking.items():
            if step != except_step:
                yield _turn_finding(turn, f"was never answered: {ending}")
        for step, turn in self._turns.items():
            if step in self._blocking or step == except_step or not turn.calls:
                continue
            reason = "it may be the model's answer" if turn.calls[0].may_be_answer else "a new conversation began"
            yield replace(_turn_finding(turn, f"has no result: {reason}"), class_="advice", guess=True)

    def explain_crash(self, exited: Exited) -> CrashFindings:
        turn = self._latest_turn()
        open_calls = turn.calls if turn else []
        crash_line = find_crash_line(exited.stderr)
        named = _find_named_calls(open_calls, self._latest_answers, exited.stderr, crash_line)
        is_certain = len(named) == 1
        call = next(iter(named or open_calls), None)
        if call and not is_certain and not self._could_be_running(call, crash_line):
            call = None

        pattern = normalize_error(crash_line, call.values if call else ()) or f"exit {exited.code}"
        crash = _crash_finding(exited, crash_line, call, pattern)
        if not call:
            return CrashFindings(crash, None)
        subject = call.text
        if not is_certain and len(open_calls) > 1:
            subject += f", or another of the {len(open_calls)} calls of its turn,"
        open_call = unanswered_finding(call, f"{subject} never returned", exited.stderr, pattern)
        return CrashFindings(crash, replace(open_call, class_="fatal", guess=not is_certain))

    def _could_be_running(self, call: TrackedCall, crash_line: str) -> bool:
        """Whether to blame a call of the latest turn although stderr does not single it out."""
        if _TURN_LIMIT_ERROR.search(crash_line):
            return False
        step = next(reversed(self._turns), "")
        return step in self._blocking or (call.may_be_answer and step == self._latest_step)


def _find_named_calls(
    open_calls: list[TrackedCall], answers: list[TrackedCall], stderr: str, crash_line: str
) -> list[TrackedCall]:
    """Find the calls that stderr points to: by a stack frame, or else by name, and then by a quoted argument."""
    functions = set(_STACK_FRAME.findall(stderr))
    named = [call for call in (*open_calls, *answers) if call.name in functions]
    if not named:
        words = set(re.findall(r"[\w-]+", stderr))
        named = [call for call in open_calls if call.name in words]
    quoted = [call for call in named or open_calls if any(value in crash_line for value in call.values)]
    return quoted if len(quoted) == 1 else named


def _crash_finding(exited: Exited, crash_line: str, call: TrackedCall | None, pattern: str) -> Finding:
    message = f"the command exited with {exited.code}"
    step = tool = None
    if call:
        message += f" during {call.text}"
        step = call.step
        tool = call.name
    if crash_line:
        message += f": {shorten(crash_line, 200)}"
    return Finding(
        kind="crash",
        class_="fatal",
        step=step,
        tool=tool,
        message=message,
        evidence=exited.stderr,
        signature=finding_signature("crash", tool, pattern),
    )


def _turn_finding(turn: _PendingTurn, outcome: str) -> Finding:
    first, *others = turn.calls
    subject = first.text
    if others:
        subject += f", with {format_count(len(others), 'other call')},"
    evidence = "\n".join(call.text for call in turn.calls[:10])
    return unanswered_finding(first, f"{subject} {outcome}", evidence)


def unanswered_finding(call: TrackedCall, message: str, evidence: str = "", pattern: str = "") -> Finding:
    return Finding(
        kind="unanswered_call",
        class_="strategy",
        step=call.step,
        tool=call.name,
        message=message,
        evidence=evidence or call.text,
        signature=finding_signature("unanswered_call", call.name, pattern),
    )
