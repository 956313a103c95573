"""Follows each tool call of a run from the reply that asks for it to its result, on the wire or in a request.

Tool calls that have no result yet, and what they amount to if none ever comes.

Tells when a tool that has side effects is called twice with the same arguments.

A tool call as the tally follows it, and the finding of one that got no result.
"""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import label, pattern_of, signature, steady, values_in, without_values
from playhead.analysis.findings.log import INSTANT, FindingLog, Key, KeyKind
from playhead.analysis.findings.loops import LatestResult, LoopEntry, LoopHistory, watch_call
from playhead.analysis.formatting import call_text, clipped, counted
from playhead.analysis.pairing import ToolAttempt
from playhead.analysis.reading import tool_results as prose
from playhead.analysis.reading.tool_calls import http_failure
from playhead.analysis.reading.tool_results import class_of, last_words, may_have_acted
from playhead.schemas import jsontext
from playhead.schemas.events import Exited
from playhead.schemas.readings import (
    Reading,
    ResultFact,
    StepFacts,
    StepFinding,
    exchange_of,
    late_step_id,
    tool_step_id,
)
from playhead.schemas.runs import Finding, Step, ToolUse


@dataclass(eq=False, slots=True)
class TrackedCall:
    step: str
    name: str
    digest: str
    shown: str
    values: tuple[str, ...]
    asked_at: datetime  # when the request that led to it began
    waits: bool = True
    may_answer: bool = False  # it may be the model's way to give its answer
    malformed: bool = False
    coercible: bool = False  # malformed only in a way that many frameworks mend
    amends: tuple[Key, ...] = ()  # for a tool that was not offered, the successes that make up for it
    acts: bool = False  # it is known to have side effects
    on_wire: bool = False
    returned: bool = False
    error: str | None = None


def unanswered(call: TrackedCall, message: str, evidence: str, pattern: str = "") -> Finding:
    return Finding(
        kind="unanswered_call",
        class_="strategy",
        step=call.step,
        tool=call.name,
        message=message,
        evidence=evidence or call.shown,
        signature=signature("unanswered_call", call.name, pattern),
    )


class SideEffects:
    def __init__(self, ledger: FindingLog) -> None:
        self._ledger = ledger
        self._latest: dict[str, TrackedCall] = {}  # by its digest

    def add(self, call: TrackedCall) -> None:
        call.acts = True
        earlier, self._latest[call.digest] = self._latest.get(call.digest), call
        if not earlier or not (earlier.returned or earlier.on_wire or earlier.asked_at == call.asked_at):
            return  # a reply that the agent threw away ran nothing
        is_harmless = bool(earlier.error) and not may_have_acted(earlier.error or "")
        after = "; the first call had failed" if is_harmless else ", and may have acted twice"
        finding = Finding(
            kind="repeated_side_effect",
            class_="strategy",
            step=call.step,
            tool=call.name,
            recovered=is_harmless,
            guess=bool(earlier.error),
            message=f"{call.shown} has side effects, but was called again with the same arguments{after}",
            evidence=f"the first call ended with: {earlier.error}" if earlier.error else call.shown,
            signature=signature("repeated_side_effect", call.name, ""),
        )
        self._ledger.enter(finding, call.asked_at)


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


class ToolCounts(Struct):
    calls: int = 0
    malformed: int = 0
    returned: int = 0
    failed: int = 0
    recovered: int = 0


def _call(step: str, name: str, arguments: object, asked_at: datetime) -> TrackedCall:
    digest = label(name, jsontext.canonical(arguments))
    return TrackedCall(step, name, digest, call_text(name, arguments), values_in(arguments), asked_at)


class ToolCalls:
    def __init__(self, ledger: FindingLog) -> None:
        self.counts: defaultdict[str, ToolCounts] = defaultdict(ToolCounts)
        self.total = 0
        self._ledger = ledger
        self._effects = SideEffects(ledger)
        self._real: set[str] = set()  # the tools that are known not to be a way to answer
        self._of_use: dict[str, TrackedCall] = {}  # those that the wire has shown, by their step
        self._told_as: dict[str, str] = {}

    def ask(self, reading: Reading) -> list[TrackedCall]:
        step, facts = reading.step, reading.facts
        asked = enumerate(step.tool_calls)
        calls = [_call(tool_step_id(step.id, at), one.name, one.arguments, step.started_at) for at, one in asked]
        for note in facts.notes:
            if note.call is not None:
                self._malformed(calls[note.call], note)
        for call in calls:
            self._count(call)
        for call in (calls[index] for index in facts.answers):
            if call.coercible or not call.malformed:  # nothing will say more of it
                self._succeed(call)
        for call in calls if facts.answers else ():
            call.waits = False  # frameworks skip the calls beside an answer
        if facts.may_answer and len(calls) == 1 and calls[0].name not in self._real:
            calls[0].may_answer = True
            if self.counts[calls[0].name].malformed and not calls[0].malformed:
                self._succeed(calls[0])
        if not calls and prose.answers_in_code(step.text):
            self._succeed(_call(step.id, prose.CODE_TOOL, None, step.started_at))
        for call in (calls[index] for index in facts.side_effects if not calls[index].malformed):
            self._effects.add(call)
        return calls

    def tell(self, reading: Reading, asked: list[TrackedCall], trail: LoopHistory, root: str) -> LoopHistory:
        """Takes the results in a request. `trail` is its parent's, and `root` names the conversation."""
        step, facts = reading.step, reading.facts
        this_turn = set()
        for place, result in enumerate(facts.results):
            if result.call is None:
                call = self._late(late_step_id(step.id, place), result, step)
            elif result.call < len(asked):
                call = asked[result.call]
            else:
                continue
            if not call.returned:  # or this is a second branch, which repeats it
                self._returned(call, result, step.started_at)
            elif call.on_wire and result.error and not call.error:  # what it returned was of no use to the agent
                self._failed(call, result, step.started_at)
            if not call.malformed and (result.error or not facts.spoken_to):
                self._real.add(call.name)
            if result.text is not None and (call.digest, result.digest) not in this_turn:
                this_turn.add((call.digest, result.digest))
                error = result.error and steady(without_values(result.error, call.values))
                seen = LoopEntry(call.digest, result.digest, call.name, call.shown, error and label(error))
                trail = trail.after(seen, facts.loop_count)
                watch_call(
                    self._ledger,
                    LatestResult(
                        trail, root, call.step, step.started_at, result.error or result.text, facts.loop_count
                    ),
                )
        for call in (asked[index] for index in facts.skipped if index < len(asked)):
            if call.waits and not call.returned and not self._ledger.first_open((KeyKind.TOOL_STEP, call.step)):
                message = f"{call.shown} was never answered: the next request goes on without its result"
                self._ledger.enter(
                    unanswered(call, message, ""),
                    step.started_at,
                    [(KeyKind.TOOL_STEP, call.step), (KeyKind.CALL, call.digest)],
                )
        return self._complained(step, facts, trail, root) if facts.complaint else trail

    def _late(self, id: str, result: ResultFact, teller: Step) -> TrackedCall:
        """A call that no reply showed. The wire may have, and then that is its step."""
        use = self._told_as.pop(id, None)
        if use in self._of_use:
            return self._of_use[use]
        self._count(call := _call(use or id, result.name or "", result.arguments, teller.started_at - INSTANT))
        if use:
            self._of_use[use], call.on_wire = call, True
        return call

    def expect(self, use: ToolAttempt) -> None:
        """A request is about to tell of this call, which the wire has shown, so it must not be counted again."""
        self._told_as[use.told_as or ""] = use.step

    def see(self, use: ToolAttempt, reading: Reading, asked: list[TrackedCall]) -> TrackedCall:
        """Takes an exchange that has ended. `asked` are the calls of the reply that asked for it, if one did."""
        step, wire, tool = reading.step, reading.facts.wire, reading.step.tool
        call = self._of_use[use.step] = self._of_use.get(use.step) or self._call_of(use, step, asked)
        if wire and wire.side_effects and not call.acts:
            self._effects.add(call)
        if tool and tool.state == "returned":
            result = ResultFact(text=tool.result, error=step.error.message if step.error else None, guess=tool.guess)
        elif said := http_failure(step):
            result = ResultFact(text=said, error=said)
        elif not step.error and not tool and use.retry_of:
            result = ResultFact(text="")
        else:
            if step.error and not asked:
                finding = unanswered(call, f"{call.shown} never returned", step.error.message)
                self._ledger.enter(finding, step.ended_at, [(KeyKind.TOOL, call.name)])
            return call
        self._real.add(call.name)
        if not call.returned:
            self._returned(call, result, step.ended_at)
        elif result.error and not call.error:
            self._failed(call, result, step.ended_at)
        return call

    def _call_of(self, use: ToolAttempt, step: Step, asked: list[TrackedCall]) -> TrackedCall:
        if use.call is not None and use.call < len(asked):
            call = first = asked[use.call]
            if use.retry_of:
                call = TrackedCall(use.step, first.name, first.digest, first.shown, first.values, step.started_at)
                self._count(call)
                if first.acts:
                    self._effects.add(call)
        else:
            tool = step.tool or ToolUse(name="")
            self._count(call := _call(use.step, tool.name, tool.arguments, step.started_at))
        call.on_wire = True
        return call

    def _complained(self, step: Step, facts: StepFacts, trail: LoopHistory, root: str) -> LoopHistory:
        said = facts.complaint or ""
        finding = Finding(
            kind="bad_arguments",
            class_="strategy",
            step=step.parent,
            message=f"the agent could make no call of this reply: {clipped(said, 200)}",
            evidence=said,
            signature=signature("bad_arguments", None, pattern_of(said[:60])),
        )
        self._ledger.enter(finding, step.started_at, [(KeyKind.ANY_TOOL,)])
        trail = trail.after(
            LoopEntry("", finding.signature, "", "parsing the reply", finding.signature), facts.loop_count
        )
        watch_call(self._ledger, LatestResult(trail, root, step.id, step.started_at, said, facts.loop_count))
        return trail

    def _count(self, call: TrackedCall) -> None:
        self.total += 1
        self.counts[call.name].calls += 1
        self.counts[call.name].malformed += call.malformed

    def _malformed(self, call: TrackedCall, note: StepFinding) -> None:
        call.malformed, call.coercible = True, note.coercible
        finding = Finding(
            kind=note.kind,
            class_=note.class_,
            step=call.step,
            tool=call.name,
            message=note.message,
            evidence=note.evidence,
            signature=signature(note.kind, call.name, note.pattern),
        )
        amends = (
            [(KeyKind.TOOL, note.meant) if note.meant else (KeyKind.ANY_TOOL,)] if note.kind == "unknown_tool" else []
        )
        call.amends = tuple(amends)
        self._ledger.enter(
            finding, call.asked_at + INSTANT, [(KeyKind.TOOL, call.name), (KeyKind.MENDED, call.step), *amends]
        )

    def _returned(self, call: TrackedCall, result: ResultFact, at: datetime) -> None:
        call.returned = True
        self.counts[call.name].returned += 1
        self._ledger.succeed((KeyKind.CALL, call.digest), call.step)
        if result.error:
            self._failed(call, result, at)
        elif result.text is not None and (call.coercible or not call.malformed):
            self._succeed(call)

    def _failed(self, call: TrackedCall, result: ResultFact, at: datetime) -> None:
        assert result.error
        call.error = result.error
        self.counts[call.name].failed += 1
        verb = "failed (a guess)" if result.guess else "failed"
        finding = Finding(
            kind="tool_error",
            class_="strategy" if call.malformed else class_of(result.error),
            step=call.step,
            tool=call.name or None,
            guess=result.guess,
            message=f"{call.shown} {verb}: {clipped(result.error, 200)}",
            evidence=(result.text or result.error).strip()[:1000],
            signature=signature("tool_error", call.name, pattern_of(result.error, call.values)),
        )
        self._ledger.enter(finding, at, [(KeyKind.TOOL, call.name), *call.amends] if call.name else [])

    def _succeed(self, call: TrackedCall) -> None:
        self._ledger.succeed((KeyKind.MENDED, call.step), call.step)
        for key in ((KeyKind.TOOL, call.name), (KeyKind.ANY_TOOL,)):
            for finding in self._ledger.succeed(key, call.step, call.asked_at):
                if finding.kind == "tool_error":
                    self.counts[finding.tool or ""].recovered += 1
