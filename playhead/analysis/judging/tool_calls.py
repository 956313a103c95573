"""Follows each tool call of a run from the reply that asks for it to its result, on the wire or in a request."""

from collections import defaultdict
from datetime import datetime

from msgspec import Struct

from playhead.analysis.digests import label
from playhead.analysis.judging.call import TrackedCall, unanswered
from playhead.analysis.judging.ledger import FindingLog, KeyKind
from playhead.analysis.judging.loops import LatestResult, LoopEntry, LoopHistory, watch_call
from playhead.analysis.judging.order import INSTANT
from playhead.analysis.judging.side_effects import SideEffects
from playhead.analysis.pairing import ToolAttempt
from playhead.analysis.reading import prose
from playhead.analysis.reading.tool_errors import class_of
from playhead.analysis.reading.wire_calls import http_failure
from playhead.analysis.signatures import pattern_of, signature, steady, values_in, without_values
from playhead.analysis.wording import call_text, clipped
from playhead.schemas import jsontext
from playhead.schemas.readings import Reading, ResultFact, StepFacts, StepFinding, late_step_id, tool_step_id
from playhead.schemas.runs import Finding, Step, ToolUse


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
