"""Judges a run as its steps and events arrive. Neither adding one nor asking for the summary looks at those before.

The recorder keeps a tally for each run that is still at work, and a run's page makes a new one. Both get the same
result. The tally orders the work; the other modules here each watch for one thing, and enter it in the ledger.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.analysis.findings.call_errors import CallErrors, RetryChain
from playhead.analysis.findings.fan_outs import FanOuts, StepChain
from playhead.analysis.findings.log import FindingLog, Key, KeyKind, in_order
from playhead.analysis.findings.loops import DialogueLoops, LoopHistory
from playhead.analysis.findings.summary import HALT, AttentionTracker, Gates, RunMetadata, failed_score
from playhead.analysis.findings.tool_calls import PendingCalls, ToolCalls, TrackedCall
from playhead.analysis.linking.index import TOOL_PATIENCE
from playhead.analysis.pairing import ToolAttempt, ToolCallMatcher
from playhead.analysis.reading.tool_results import last_words
from playhead.schemas.events import Checked, Exited, HandedOff, Resolved, Scored, Stopped
from playhead.schemas.exchange import HALTS, Event
from playhead.schemas.readings import LOOP_COUNT, Reading, exchange_of, tool_step_id
from playhead.schemas.runs import Finding, Gate, RunSummary, Score, Status, Step, Stop

_DYING = timedelta(seconds=3)  # a call left this close to a crash is its effect
_GAVE_UP = re.compile(r"(?i)time[d -]{0,2}out")  # in a crash's last words: there the call caused the crash
_FROM_OUTSIDE = (Scored.KIND, Stopped.KIND, Resolved.KIND)  # they may come days later, and make no run longer
_DISORDER = timedelta(milliseconds=100)  # calls that arrive together may reach the journal in either order


@dataclass(slots=True)
class _Node:
    """What is remembered of a step."""

    root: str  # the first step of its conversation
    tries: RetryChain
    caller: str | None  # the tool that started that conversation
    heard: str
    trail: LoopHistory = field(default_factory=LoopHistory)
    lane: StepChain | None = None
    calls: list[TrackedCall] = field(default_factory=list)
    use: ToolAttempt | None = None
    outcome: int | None = None  # set once it has ended


def _outcome(step: Step) -> int:
    return hash((step.status, step.error, step.usage, step.cost_usd, step.finish_reason, len(step.tool_calls)))


class RunAnalyzer:
    def __init__(self, run: str) -> None:
        self._ledger = FindingLog()
        self.tools = ToolCalls(self._ledger)
        self.gates = Gates(self._ledger)
        self.fan_outs = FanOuts()
        self.attendance = AttentionTracker(self._ledger)
        self.scores: dict[str, Score] = {}
        self._overview = RunMetadata(run)
        self._errors = CallErrors(self._ledger)
        self._turns = DialogueLoops(self._ledger)
        self._waiting = PendingCalls()
        self._pairing = ToolCallMatcher()
        self._nodes: dict[str, _Node] = {}
        self._events: set[str] = set()
        self._last: Step | None = None  # the latest to begin, of the model calls if there are any
        self._latest: datetime | None = None  # when the latest step began
        self._nearest: str | None = None  # the step that a gate is about unless it names one
        self._pending_since: datetime | None = None  # of the latest background response that nobody has fetched
        self._loop_count = LOOP_COUNT

    def __len__(self) -> int:
        """Its size in memory, counted in steps."""
        return len(self._nodes) + self.tools.total + len(self._ledger) + len(self._events) + len(self.gates)

    def is_outdated_by(self, readings: Collection[Reading], events: Iterable[Event]) -> bool:
        """Whether something comes out of its order, as from a tape, or a step that had ended now reads otherwise."""
        times = [one.step.started_at for one in readings if one.step.id not in self._nodes]
        times += [event.time for event in events if event.id not in self._events and event.kind != Scored.KIND]
        if self._latest and times and min(times) < self._latest - _DISORDER:
            return True
        ended = ((self._nodes.get(one.step.id), one.step) for one in readings if not one.step.in_flight)
        return any(node and node.outcome not in (None, _outcome(step)) for node, step in ended)

    def add(self, readings: Iterable[Reading], events: Iterable[Event]) -> None:
        """What it has seen already changes nothing."""
        for is_end, item in in_order(readings, events):
            if isinstance(item, Event):
                self._note(item)
            elif not (node := self._nodes.get(item.step.id)):
                self._begin(item)
            elif is_end and node.outcome is None:
                self._end(item, node)

    def _note(self, event: Event) -> None:
        if event.id in self._events:
            return
        self._events.add(event.id)
        self._overview.note(event, is_its_own=event.kind not in _FROM_OUTSIDE)
        if (said := Scored.of(event)) and (said.name not in self.scores or self.scores[said.name].time <= event.time):
            self.scores[said.name] = Score(said.name, said.ok, said.note, said.value, event.time)
        if (exited := Exited.of(event)) and exited.code and not _GAVE_UP.search(last_words(exited.stderr)):
            self._ledger.withdraw((KeyKind.PROCESS,), recovered_too=False, since=event.time - _DYING)
        if check := Checked.of(event):
            gate = Gate(check.name, check.ok, check.evidence, self._meant(check.step), event.time)
            self.gates.add(gate, self._loop_count)
        elif handoff := HandedOff.of(event):
            self.attendance.handed_off(handoff, self._meant(handoff.step), event.time)
        elif order := Stopped.of(event):
            self.attendance.stop = Stop(order.note, event.time)
        elif resolution := Resolved.of(event):
            self.attendance.resolved(resolution, event.time)

    def _meant(self, step: str | None) -> str | None:
        """The step that an event is about. It may name an exchange of a tool step, or nothing."""
        named = self._nodes.get(step or "")
        return self._nearest if not named else named.use.step if named.use else step

    def _begin(self, reading: Reading) -> None:
        step, facts = reading.step, reading.facts
        parent, retried = self._nodes.get(step.parent or ""), self._nodes.get(step.retry_of or "")
        earlier = retried or parent
        root, caller = (earlier.root, earlier.caller) if earlier else (step.id, self._tool_of(step.spawned_by))
        node = _Node(root, retried.tries if retried else RetryChain(step.id), caller, facts.heard)
        self._nodes[step.id] = node
        node.use = self._pairing.begin(reading)
        self._overview.begin(step, node.use is not None, not facts.background)
        self._latest = step.started_at
        if node.use or facts.background:
            return
        if step.kind == "model" or not self._last or self._last.kind != "model":
            self._last = step
        if facts.is_compaction and parent:  # it may be the only request that has the results of the turn before
            self._waiting.asked(reading, is_a_branch=True)
            self.tools.tell(reading, parent.calls, parent.trail, node.root)
        if step.kind != "model":
            return
        self._nearest, self._loop_count = step.id, facts.loop_count
        self._ledger.demoted = facts.advice
        node.lane = self.fan_outs.begin(step, parent.lane if parent else None, retried.lane if retried else None)
        self._waiting.asked(reading, is_a_branch=node.lane.branch is node.lane)
        is_mid_task = earlier and (retried or earlier.calls or facts.results or facts.complaint)
        trail = earlier.trail if earlier and is_mid_task else node.trail
        for use in self._pairing.told(reading):
            self.tools.expect(use)
        node.trail = self.tools.tell(reading, parent.calls if parent else [], trail, node.root)
        has_answered = parent and any(call.may_answer or not call.waits for call in parent.calls)
        if parent and has_answered and facts.spoken_to and facts.heard != parent.heard:  # a new task, and no reminder
            node.trail = LoopHistory()
        self._errors.sent(reading)

    def _tool_of(self, step: str | None) -> str | None:
        asker = self._nodes.get(exchange_of(step or ""))
        return next((call.name for call in asker.calls if call.step == step), None) if asker else None

    def _end(self, reading: Reading, node: _Node) -> None:
        node.outcome = _outcome(reading.step)
        if reading.facts.background:
            return
        self._overview.end(reading.step)
        if reading.facts.is_pending and reading.step.kind == "model":
            self._pending_since = reading.step.ended_at
        if (fault := reading.step.error) and fault.kind in HALTS:
            self.attendance.halted(reading.step, fault)
        elif reading.step.kind == "model":
            self.attendance.admitted(reading.step)
        if not node.use:
            self._end_call(reading, node)
        self._pairing.end(reading)
        for use, ended in self._pairing.settled():
            if use.asker and use.call is not None:
                call = self.tools.see(use, ended, self._nodes[use.asker].calls)
                self._waiting.heard(tool_step_id(use.asker, use.call), call)
            else:
                self.tools.see(use, ended, [])

    def _end_call(self, reading: Reading, node: _Node) -> None:
        step, lane = reading.step, node.lane
        if lane:
            self.fan_outs.mend_replay(lane, step)
        branch = lane.branch if lane else None
        self._last = step if self._last and self._last.id == step.id else self._last
        self._nearest = step.id if lane else self._nearest
        if not step.error:
            self._errors.answered(reading, node.tries, node.root)
            node.calls = self.tools.ask(reading)
            self._waiting.add(reading, node.calls, is_a_branch=branch is not None)
            if step.text.strip() and not node.calls and branch is not lane:
                self._turns.watch(step, reading.facts)
        elif step.error.kind in HALTS:
            self._errors.outlived(step, [node.tries.key])
        elif step.error.kind != "abandoned" or reading.facts.timed_out:
            node.tries = self._errors.failed(reading, node.tries, node.caller, [])
        elif not (lane and lane.is_cancelled(step)):  # it may yet prove cancelled, or its process dead
            unless: list[Key] = [(KeyKind.PROCESS,), *([(KeyKind.FAN_OUT, branch.siblings)] if branch else [])]
            node.tries = self._errors.failed(reading, node.tries, node.caller, unless)
        waits = any(call.waits for call in node.calls)
        if lane and (won := self.fan_outs.end(lane, step, waits, reading.facts.timed_out)):
            self._ledger.withdraw((KeyKind.FAN_OUT, won), recovered_too=False)

    def findings(self, quiet: bool) -> list[Finding]:
        """In the order in which they came to light. Until the run is `quiet`, its open calls are none."""
        return [*self._ledger.findings(), *(self._closing_findings() if quiet else ())]

    def _closing_findings(self) -> Iterator[Finding]:
        """Those that hold only if nothing more happens."""
        if not self._overview.is_live:
            open_call, crash = self._crash()
            told = exchange_of(open_call.step or "") if open_call else None
            yield from filter(None, [open_call, crash])
            yield from self._waiting.findings(self._overview.exited, but=told)
        yield from self._failed_scores()

    def _failed_scores(self) -> Iterator[Finding]:
        return (failed_score(score) for score in self.scores.values() if not score.ok)

    def _crash(self) -> tuple[Finding | None, Finding | None]:
        exited = self._overview.exited
        return self._waiting.crash(exited) if exited and exited.code and not self._overview.is_live else (None, None)

    def _failed_last(self) -> _Node | None:
        """The last call, if it failed, unless it was one branch of several and another finished."""
        node = self._nodes[self._last.id] if self._last and self._last.error else None
        return node if node and self._last and not (node.lane and node.lane.has_lost(self._last)) else None

    def _cause(self) -> Finding | None:
        if halt := self._ledger.first_open(HALT):
            return halt
        if open_call := self._crash()[0]:  # an earlier error is the cause only if it led here
            last = self._failed_last()
            keys: list[Key] = [(KeyKind.TOOL, open_call.tool), (KeyKind.ANY_LOOP,), *([last.tries.key] if last else [])]
            led_here = (self._ledger.first_open(key) for key in keys)
            errors = [key for key, one in zip(keys, led_here, strict=True) if one and one.class_ != "advice"]
            return self._ledger.first_open(*errors) if errors else open_call
        died_of = [(KeyKind.TOOL, call.name) for call in self._waiting.failed] if self._crash()[1] else []
        if died_of and (error := self._ledger.first_open(*died_of)) and error.class_ != "advice":
            return error
        first = self._ledger.first_open() or next(self._closing_findings(), None)
        return first if first and first.class_ != "advice" else next(self._failed_scores(), None)

    def _status(self, passed: bool | None) -> Status:
        exited = self._overview.exited
        if self._overview.is_live:
            return "running"
        if (exited and exited.code) or self._failed_last() or passed is False or self._ledger.first_open(HALT):
            return "failed"
        if self._waiting or self._pending_since or (exited and exited.code is None):
            return "incomplete"
        return "degraded" if self._ledger.first_open() else "recovered" if self._ledger.errors else "clean"

    def summary(self) -> RunSummary:
        """As it will stand once the run is quiet. `as_of` gives it for a moment before that."""
        passed = all(score.ok for score in self.scores.values()) if self.scores else None
        status = self._status(passed)
        is_settled = self._overview.exited or status in ("running", "failed")
        since = None if is_settled else self._waiting.since or self._pending_since
        quiet_at = since and since + TOOL_PATIENCE
        return replace(
            self._overview.summary(self.tools.total),
            status=status,
            cause=self._cause(),
            passed=passed,
            quiet_at=quiet_at,
            attention=None if self._overview.is_a_replay else self.attendance.attention(self._overview.is_live),
            stopped=self.attendance.is_stopped and not self._overview.is_a_replay,
            resolved_at=self.attendance.resolved_at,
        )
