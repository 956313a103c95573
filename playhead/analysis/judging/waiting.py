"""Tool calls that have no result yet, and what they amount to if none ever comes."""

import re
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.judging.call import TrackedCall, unanswered
from playhead.analysis.reading.tool_errors import last_words
from playhead.analysis.signatures import pattern_of, signature
from playhead.analysis.wording import clipped, counted
from playhead.schemas.process import Exited
from playhead.schemas.readings import Reading, exchange_of
from playhead.schemas.runs import Finding

_OUT_OF_TURNS = re.compile(r"MaxTurnsExceeded|GraphRecursionError|UsageLimitExceeded")  # no tool is to blame


class _PendingTurn(NamedTuple):
    calls: list[TrackedCall]
    since: datetime
    question: Hashable
    failed: list[TrackedCall]


class PendingCalls:
    def __init__(self) -> None:
        self._turns: OrderedDict[str, _PendingTurn] = OrderedDict()  # by the step that asked, oldest first
        self._blocking: OrderedDict[str, _PendingTurn] = OrderedDict()  # those that the run has not gone on without
        self._passable: set[str] = set()  # those of them that a new conversation would go on without
        self._askers: dict[Hashable, str] = {}  # by their question
        self._latest = ""  # the model call that began last
        self._answers: list[TrackedCall] = []  # those of the latest reply

    def __bool__(self) -> bool:
        return bool(self._blocking)

    @property
    def since(self) -> datetime | None:
        return next(reversed(self._turns.values())).since if self._turns else None

    def add(self, reading: Reading, calls: list[TrackedCall], is_a_branch: bool) -> None:
        step, question = reading.step, (reading.step.parent, reading.facts.asked)
        self._answers = [call for call in calls if not call.waits]
        if waiting := [call for call in calls if call.waits]:
            self._turns[step.id] = _PendingTurn(waiting, step.ended_at, question, [])
            self._askers[question] = step.id
            if not waiting[0].may_answer:
                self._blocking[step.id] = self._turns[step.id]
                self._passable.update([step.id] * (not is_a_branch))

    def asked(self, reading: Reading, is_a_branch: bool) -> None:
        """Takes a request that has just arrived."""
        step = reading.step
        self._latest = step.id
        self._release(step.parent or "")
        if not is_a_branch:  # if it is the same history again, the earlier reply was thrown away
            self._release(self._askers.get((step.parent, reading.facts.asked), ""))
        if not (step.parent or step.retry_of or step.spawned_by) and step.api != "openai-embeddings":
            # A router or a planner often gives its decision as a call, and then a new conversation begins.
            for passed in self._passable:
                del self._blocking[passed]
            self._passable = set()

    def heard(self, first: str, call: TrackedCall) -> None:
        """The wire has shown how the tool step `first`, or a retry of it, ended.

        The run still waits a while for its next turn, but is not stuck.
        """
        if (turn := self._turns.get(asker := exchange_of(first))) and call.returned:
            turn.failed[:] = [one for one in turn.failed if one.digest != call.digest] + [call] * bool(call.error)
            turn.calls[:] = [one for one in turn.calls if not one.returned and one.step != first]
            if not turn.calls:
                self._blocking.pop(asker, None)
                self._passable.discard(asker)

    @property
    def failed(self) -> list[TrackedCall]:
        """The calls of the latest open turn that the wire has shown to fail."""
        return next(reversed(self._turns.values())).failed if self._turns else []

    def _release(self, step: str) -> None:
        if turn := self._turns.pop(step, None):
            self._askers.pop(turn.question, None)
            self._blocking.pop(step, None)
            self._passable.discard(step)

    def findings(self, exited: Exited | None, but: str | None) -> Iterator[Finding]:
        """The errors first. They are made one by one, since a summary needs no more than one."""
        ending = "the command ended" if exited else "the run went quiet"
        for step, turn in self._blocking.items():
            if step != but:
                yield _finding(turn.calls, f"was never answered: {ending}")
        for step, turn in self._turns.items():
            if step not in self._blocking and step != but and turn.calls:
                why = "it may be the model's answer" if turn.calls[0].may_answer else "a new conversation began"
                finding = _finding(turn.calls, f"has no result: {why}")
                yield replace(finding, class_="advice", guess=True)

    def crash(self, exited: Exited) -> tuple[Finding | None, Finding]:
        """The call that the command died in, if any, and the crash itself."""
        step, turn = next(reversed(self._turns.items()), ("", None))
        call, is_sure = _blamed(turn.calls if turn else [], self._answers, exited.stderr)
        said = last_words(exited.stderr)
        was_passed = step not in self._blocking and not (call and call.may_answer and step == self._latest)
        if not is_sure and (was_passed or _OUT_OF_TURNS.search(said)):
            call = None
        pattern = pattern_of(said, call.values if call else ()) or f"exit {exited.code}"
        during = f" during {call.shown}" if call else ""
        crash = Finding(
            kind="crash",
            class_="fatal",
            step=call.step if call else None,
            tool=call.name if call else None,
            message=f"the command exited with {exited.code}{during}" + (f": {clipped(said, 200)}" if said else ""),
            evidence=exited.stderr,
            signature=signature("crash", call.name if call else None, pattern),
        )
        if not call:
            return None, crash
        among = len(turn.calls) if turn and not is_sure else 1
        others = f", or another of the {among} calls of its turn," if among > 1 else ""
        open_call = unanswered(call, f"{call.shown}{others} never returned", exited.stderr, pattern)
        return replace(open_call, class_="fatal", guess=not is_sure), crash


def _finding(calls: list[TrackedCall], fate: str) -> Finding:
    others = f", with {counted(len(calls) - 1, 'other call')}," if len(calls) > 1 else ""
    evidence = "\n".join(call.shown for call in calls[:10])
    return unanswered(calls[0], f"{calls[0].shown}{others} {fate}", evidence)


def _blamed(waiting: list[TrackedCall], answers: list[TrackedCall], stderr: str) -> tuple[TrackedCall | None, bool]:
    """The call whose function is in the traceback or whose name is in the error, and whether there is just one."""
    frames = set(re.findall(r"(?:, in |\bat (?:async )?(?:\w+\.)*)(\w+)", stderr))
    words = set(re.findall(r"[\w-]+", stderr))
    said = last_words(stderr)
    named = [call for call in (*waiting, *answers) if call.name in frames] or [
        call for call in waiting if call.name in words
    ]
    quoted = [call for call in named or waiting if any(value in said for value in call.values)]
    best = quoted if len(quoted) == 1 else named
    return next(iter(best or waiting), None), len(best) == 1
