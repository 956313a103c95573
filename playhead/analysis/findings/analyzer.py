"""Analyzes a run as its steps and events arrive, and derives its findings, status and cause.

`RunAnalyzer` puts everything in time order and passes it to the other modules of this package. Each of them watches for
one kind of problem, and writes to a shared `FindingLog`. The docstring of `log` explains how a finding is raised and
recovered from.

Neither adding a step nor building the summary looks back over the run. The recorder therefore keeps one analyzer per
active run. A run's page builds a new analyzer from the same stored facts, so the page and the recorder get the same
result.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.analysis.findings.call_errors import CallErrors, RetryChain
from playhead.analysis.findings.fan_outs import FanOuts, StepChain, was_abandoned
from playhead.analysis.findings.log import FindingLog, Key, KeyKind
from playhead.analysis.findings.loops import DialogueLoops, LoopHistory
from playhead.analysis.findings.pending_calls import CrashFindings, PendingCalls, TrackedCall
from playhead.analysis.findings.scores import RunScores, failed_score_finding
from playhead.analysis.findings.spans import FailedSpans
from playhead.analysis.findings.summary import LIMIT_KEY, SCORING_EVENTS, AttentionTracker, Gates, RunMetadata, is_stop
from playhead.analysis.findings.timeline import Phase, build_timeline
from playhead.analysis.findings.tool_calls import ToolCalls
from playhead.analysis.linking.index import TOOL_CALL_WINDOW
from playhead.analysis.pairing import ToolAttempt, ToolCallMatcher
from playhead.analysis.reading.tool_errors import find_crash_line
from playhead.schemas.events import Checked, Exited, HandedOff, Resolved, Stopped
from playhead.schemas.exchange import HALT_FAULTS, Event
from playhead.schemas.readings import DEFAULT_LOOP_COUNT, Reading, StepFacts, get_exchange_id, tool_step_id
from playhead.schemas.runs import Finding, Gate, RunSummary, Score, Status, Stop
from playhead.schemas.spans import Span
from playhead.schemas.steps import Step

_CRASH_WINDOW = timedelta(seconds=3)  # a call abandoned this soon before a crash is blamed on the crash
_TIMEOUT = re.compile(r"(?i)time[d -]{0,2}out")
_ORDER_TOLERANCE = timedelta(milliseconds=100)  # calls that arrive together may reach the journal in either order


@dataclass(slots=True)
class _StepState:
    """What the analyzer remembers of a step."""

    conversation: str  # the id of the conversation's first step
    calling_tool: str | None  # the tool that started that conversation, if it is a sub-agent's
    retries: RetryChain
    last_message: str  # a digest
    loop_history: LoopHistory = field(default_factory=LoopHistory)
    chain: StepChain | None = None  # set for a model call
    calls: list[TrackedCall] = field(default_factory=list)  # the tool calls in its response
    attempt: ToolAttempt | None = None  # set for a tool's traffic
    outcome: int | None = None  # a hash of how the step ended; None until it ends


class RunAnalyzer:
    """Derives the findings and the summary of one run."""

    def __init__(self, run: str) -> None:
        self._log = FindingLog()
        self.tools = ToolCalls(self._log)
        self.gates = Gates(self._log)
        self.attention = AttentionTracker(self._log)
        self.fan_outs = FanOuts()
        self.scores = RunScores()
        self._metadata = RunMetadata(run)
        self._call_errors = CallErrors(self._log)
        self._dialogues = DialogueLoops(self._log)
        self._pending = PendingCalls()
        self._spans = FailedSpans()
        self._matcher = ToolCallMatcher()

        self._steps: dict[str, _StepState] = {}
        self._event_ids: set[str] = set()
        self._last_call: Step | None = None  # the latest model call to begin, or else the latest other call
        self._last_started_at: datetime | None = None
        self._current_model_step: str | None = None  # the latest to begin or end
        self._background_since: datetime | None = None  # the end of the latest background response not yet fetched
        self._loop_count = DEFAULT_LOOP_COUNT

    def __len__(self) -> int:
        """Return the analyzer's size in memory, counted in steps."""
        return len(self._steps) + self.tools.total + len(self._log) + len(self._event_ids) + len(self.gates)

    @property
    def opening_digest(self) -> str:
        """Equal for runs that open with the same request. Empty if there is none."""
        return self._metadata.titles.digest

    def add(self, readings: Iterable[Reading], events: Iterable[Event]) -> None:
        """Add new steps and events. Those that the analyzer has already seen are ignored."""
        for moment in build_timeline(readings, events):
            item = moment.item
            if isinstance(item, Event):
                self._on_event(item)
            elif item.step.id not in self._steps:
                self._on_step_start(item)
            elif moment.phase is Phase.STEP_END:
                self._on_step_end(item)

    def is_outdated_by(self, readings: Collection[Reading], events: Iterable[Event]) -> bool:
        """Whether these readings and events require analyzing the run again from its start.

        They do if something arrives out of order, as from a tape, or if a step that had ended now ends differently.
        """
        times = [reading.step.started_at for reading in readings if reading.step.id not in self._steps]
        times += [
            event.time for event in events if event.id not in self._event_ids and event.kind not in SCORING_EVENTS
        ]
        if self._last_started_at and times and min(times) < self._last_started_at - _ORDER_TOLERANCE:
            return True
        return any(self._ends_differently(reading.step) for reading in readings)

    def _ends_differently(self, step: Step) -> bool:
        state = self._steps.get(step.id)
        if step.in_flight or not state:
            return False
        return state.outcome not in (None, _hash_outcome(step))

    # Events

    def _on_event(self, event: Event) -> None:
        if event.id in self._event_ids:
            return
        self._event_ids.add(event.id)
        self._metadata.on_event(event)
        self.scores.on_event(event)
        if exited := Exited.from_event(event):
            self._on_exit(exited, event.time)
        elif check := Checked.from_event(event):
            gate = Gate(check.name, check.ok, check.evidence, self._event_step(check.step), event.time)
            self.gates.add(gate, self._loop_count)
        elif handoff := HandedOff.from_event(event):
            self.attention.on_handoff(handoff, self._event_step(handoff.step), event.time)
        elif stopped := Stopped.from_event(event):
            self.attention.stop = Stop(stopped.note, event.time)
        elif resolution := Resolved.from_event(event):
            self.attention.on_resolution(resolution, event.time)
        elif span := Span.from_event(event):
            self._spans.add(span)
            self._metadata.on_span(span)

    def _on_exit(self, exited: Exited, time: datetime) -> None:
        """Withdraw the errors of calls that a crash cut off, unless the crash was itself caused by a timeout."""
        if exited.code and not _TIMEOUT.search(find_crash_line(exited.stderr)):
            self._log.withdraw((KeyKind.CRASH,), only_open=True, since=time - _CRASH_WINDOW)

    def _event_step(self, named: str | None) -> str | None:
        """Return the step that an event is about. The event may name a step, a tool's exchange, or nothing."""
        state = self._steps.get(named or "")
        if not state:
            return self._current_model_step
        return state.attempt.step if state.attempt else named

    # A step begins

    def _on_step_start(self, reading: Reading) -> None:
        step = reading.step
        facts = reading.facts
        parent = self._steps.get(step.parent or "")
        retried = self._steps.get(step.retry_of or "")
        state = self._new_state(reading, parent, retried)
        state.attempt = self._matcher.begin(reading)
        self._steps[step.id] = state
        self._last_started_at = step.started_at
        self._metadata.on_step_start(reading, state.conversation, is_tool_traffic=state.attempt is not None)
        if state.attempt or facts.background:
            return

        if step.kind == "model":
            self._last_call = step
            self._on_model_request(reading, state, parent, retried)
            return
        if not self._last_call or self._last_call.kind != "model":
            self._last_call = step
        if facts.is_compaction and parent:  # may be the only request with the previous turn's results
            self._pending.on_request(reading, starts_branch=True)
            self.tools.on_request(reading, parent.calls, parent.loop_history, state.conversation)

    def _new_state(self, reading: Reading, parent: _StepState | None, retried: _StepState | None) -> _StepState:
        step = reading.step
        retries = retried.retries if retried else RetryChain(step.id)
        if earlier := retried or parent:
            return _StepState(earlier.conversation, earlier.calling_tool, retries, reading.facts.heard)
        return _StepState(step.id, self._tool_name(step.spawned_by), retries, reading.facts.heard)

    def _tool_name(self, tool_step: str | None) -> str | None:
        state = self._steps.get(get_exchange_id(tool_step or ""))
        if not state:
            return None
        return next((call.name for call in state.calls if call.step == tool_step), None)

    def _on_model_request(
        self, reading: Reading, state: _StepState, parent: _StepState | None, retried: _StepState | None
    ) -> None:
        facts = reading.facts
        self._current_model_step = reading.step.id
        self._loop_count = facts.loop_count
        self._log.advice_kinds = facts.advice
        state.chain = self.fan_outs.begin(reading.step, _chain_of(parent), _chain_of(retried))
        self._pending.on_request(reading, starts_branch=state.chain.branch is state.chain)
        for attempt in self._matcher.match_text_results(reading):
            self.tools.expect_text_result(attempt)
        if parent and not retried and _has_user_turn(facts, parent):
            self.tools.workarounds.on_user_turn(reading.step.started_at)
        history = _inherit_loop_history(facts, parent, retried)
        history = self.tools.on_request(reading, parent.calls if parent else [], history, state.conversation)
        if not (parent and _starts_new_task(facts, parent)):
            state.loop_history = history
        self._call_errors.on_request(reading)

    # A step ends

    def _on_step_end(self, reading: Reading) -> None:
        step = reading.step
        state = self._steps[step.id]
        if state.outcome is not None:
            return
        state.outcome = _hash_outcome(step)
        if reading.facts.background:
            return
        self._metadata.on_step_end(step)
        if step.kind == "model" and reading.facts.is_pending:
            self._background_since = step.ended_at
        if step.error and step.error.kind in HALT_FAULTS:
            self.attention.on_halt(step, step.error)
        elif step.kind == "model":
            self.attention.on_admitted(step)
        if not state.attempt:
            self._on_call_end(reading, state)
        self._matcher.end(reading)
        for attempt, ended in self._matcher.take_ended():
            self._on_tool_traffic(attempt, ended)

    def _on_tool_traffic(self, attempt: ToolAttempt, reading: Reading) -> None:
        if not attempt.model_step or attempt.position is None:
            self.tools.on_traffic(attempt, reading, [])
            return
        call = self.tools.on_traffic(attempt, reading, self._steps[attempt.model_step].calls)
        self._pending.on_traffic(tool_step_id(attempt.model_step, attempt.position), call)

    def _on_call_end(self, reading: Reading, state: _StepState) -> None:
        """Handle the end of a model call, or of an HTTP call that is not a tool's traffic."""
        step = reading.step
        chain = state.chain
        if self._last_call and self._last_call.id == step.id:
            self._last_call = step
        if chain:
            self._current_model_step = step.id
            self.fan_outs.regroup_replayed(chain, step)

        if not step.error:
            self._on_response(reading, state)
        elif step.error.kind in HALT_FAULTS:
            self._call_errors.on_halt(step, state.retries)
        else:
            self._on_failure(reading, state)

        if chain:
            expects_results = any(call.expects_result for call in state.calls)
            if fan_out := self.fan_outs.end(chain, step, expects_results, reading.facts.timed_out):
                self._log.withdraw((KeyKind.FAN_OUT, fan_out), only_open=True)

    def _on_response(self, reading: Reading, state: _StepState) -> None:
        branch = state.chain.branch if state.chain else None
        self._call_errors.on_response(reading, state.retries, state.conversation)
        state.calls = self.tools.on_response(reading)
        self._pending.on_response(reading, state.calls, in_branch=branch is not None)
        # Parallel calls often give the same response, but they are not a dialogue, so skip them.
        if reading.step.text.strip() and not state.calls and branch is not state.chain:
            self._dialogues.on_response(reading.step, reading.facts)

    def _on_failure(self, reading: Reading, state: _StepState) -> None:
        chain = state.chain
        withdraw_keys: list[Key] = []
        if was_abandoned(reading.step) and not reading.facts.timed_out:
            if chain and chain.is_cancelled(reading.step):
                return
            # Withdraw the finding later if the client disconnected because it crashed or a parallel call finished.
            withdraw_keys.append((KeyKind.CRASH,))
            if chain and chain.branch:
                withdraw_keys.append((KeyKind.FAN_OUT, chain.branch.siblings))
        state.retries = self._call_errors.on_failure(reading, state.retries, state.calling_tool, withdraw_keys)

    # Results

    def findings(self, is_quiet: bool) -> list[Finding]:
        """List the findings in the order of detection. Unanswered tool calls count only if `is_quiet`, which means that
        the run is no longer waiting for anything.
        """
        findings = self._log.findings()
        stop = self.attention.open_stop
        if stop and not stop.finding.step:  # the log has only the stops that refused a call
            findings.append(stop.finding)
        if is_quiet:
            findings += self._final_findings(self._crash())
        return findings

    def summary(self) -> RunSummary:
        """Build the summary as it will be if nothing more happens in the run. `RunSummary.as_of` adjusts it to an
        earlier time.
        """
        passed = self.scores.passed
        status = self._status(passed)
        summary = replace(
            self._metadata.summary(self.tools.total),
            status=status,
            cause=None if passed else self._cause(),
            passed=passed,
            quiet_at=None if passed else self._quiet_at(status),
            resolved_at=self.attention.resolved_at,
        )
        if self._metadata.is_replay:  # a replay never needs a person
            return summary
        attention = self.attention.current(self._metadata.is_live, has_passed=bool(passed))
        return replace(summary, attention=attention, stopped=self.attention.is_stopped)

    def _status(self, passed: bool | None) -> Status:
        if self._metadata.is_live:
            return "running"
        if passed is False:
            return "failed"
        status = self._status_without_scores()
        if passed and status != "clean":  # whatever went wrong did no harm
            return "recovered"
        return status

    def _status_without_scores(self) -> Status:
        exited = self._metadata.exited
        is_halted = self._log.first_open(LIMIT_KEY) or self.attention.open_stop
        if (exited and exited.code) or self._failed_last_call() or is_halted or self._spans.has_crashed:
            return "failed"
        was_killed = exited and exited.code is None
        if was_killed or self._pending.is_blocked or self._background_since:
            return "incomplete"
        if self._log.first_open_error() or any(self._spans.findings()):
            return "degraded"
        if self._log.error_count:
            return "recovered"
        return "clean"

    def _quiet_at(self, status: Status) -> datetime | None:
        """Return when the run stops waiting for a tool call or a background response, if it waits for one."""
        if self._metadata.exited or status in ("running", "failed"):
            return None
        since = self._pending.waiting_since or self._background_since
        return since + TOOL_CALL_WINDOW if since else None

    def _cause(self) -> Finding | None:
        """Choose the cause: a step that a person blames, a limit or a stop, a crash's origin, or an open error."""
        for score in self.scores.failures:
            if score.is_of_one_step:
                return self._score_finding(score)
        if limit := self._log.first_open(LIMIT_KEY):
            return limit
        if stop := self.attention.open_stop:
            return self._cause_before_stop(stop.time) or stop.finding
        crash = self._crash()
        if cause := self._crash_cause(crash):
            return cause
        first = self._log.first_open_error() or next(self._final_findings(crash), None)
        if first and first.class_ != "advice":
            return first
        return next(self._failed_scores(), None)

    def _cause_before_stop(self, stopped_at: datetime) -> Finding | None:
        """Return what had gone wrong when a person stopped the run. What came later may only follow from the stop."""
        error = self._log.first_open_error()
        if error and not is_stop(error):
            return error
        waiting_since = self._pending.waiting_since
        if waiting_since and waiting_since + TOOL_CALL_WINDOW <= stopped_at:
            unanswered = self._pending.findings(self._metadata.exited is not None, except_step=None)
            if error := next(filter(_is_error, unanswered), None):
                return error
        earlier_scores = (score for score in self.scores.failures if score.time <= stopped_at)
        return next(map(self._score_finding, earlier_scores), None)

    def _crash_cause(self, crash: CrashFindings | None) -> Finding | None:
        if not crash:
            return None
        if not crash.open_call:  # the command may have died of a tool's error that the model was never told about
            error = self._log.first_open(*(call.success_key for call in self._pending.unreported_failures))
            return error if _is_error(error) else None
        # The open call is the cause, unless an error of the same tool, a loop or a failed last call led there.
        keys: list[Key] = [(KeyKind.TOOL, crash.open_call.tool), (KeyKind.ANY_LOOP,)]
        if last := self._failed_last_call():
            keys.append(last.retries.key)
        error_keys = [key for key in keys if _is_error(self._log.first_open(key))]
        return self._log.first_open(*error_keys) or crash.open_call

    def _crash(self) -> CrashFindings | None:
        exited = self._metadata.exited
        if exited and exited.code and not self._metadata.is_live:
            return self._pending.explain_crash(exited)
        return None

    def _final_findings(self, crash: CrashFindings | None) -> Iterator[Finding]:
        """Yield the findings that hold only if nothing more happens."""
        blamed_turn = None
        if crash:
            if crash.open_call:
                blamed_turn = get_exchange_id(crash.open_call.step or "")
                yield crash.open_call
            yield crash.crash
        yield from self._spans.findings()
        if not self._metadata.is_live:
            yield from self._pending.findings(self._metadata.exited is not None, except_step=blamed_turn)
        yield from self._failed_scores()

    def _failed_scores(self) -> Iterator[Finding]:
        return map(self._score_finding, self.scores.failures)

    def _score_finding(self, score: Score) -> Finding:
        """Point a failing score to its step. It may name a tool's exchange, or a step that the run does not have."""
        step = None
        if score.step and get_exchange_id(score.step) in self._steps:
            state = self._steps.get(score.step)
            step = state.attempt.step if state and state.attempt else score.step
        return failed_score_finding(score, step)

    def _failed_last_call(self) -> _StepState | None:
        """Return the last call if it failed, unless it was in a branch and another branch finished."""
        step = self._last_call
        if not step or not step.error:
            return None
        state = self._steps[step.id]
        if state.chain and state.chain.was_overtaken(step):
            return None
        return state


def _hash_outcome(step: Step) -> int:
    return hash((step.status, step.error, step.usage, step.cost_usd, step.finish_reason, len(step.tool_calls)))


def _chain_of(state: _StepState | None) -> StepChain | None:
    return state.chain if state else None


def _is_error(finding: Finding | None) -> bool:
    return finding is not None and finding.class_ != "advice"


def _inherit_loop_history(facts: StepFacts, parent: _StepState | None, retried: _StepState | None) -> LoopHistory:
    """Return the loop history that a step inherits. The history is reset once the model has answered in text."""
    if retried:
        return retried.loop_history
    if parent and (parent.calls or facts.results or facts.complaint):
        return parent.loop_history
    return LoopHistory()


def _has_user_turn(facts: StepFacts, parent: _StepState) -> bool:
    """Whether a request brings words from the user, and not only what tools returned."""
    return facts.spoken_to or not (parent.calls or facts.results or facts.complaint or facts.goes_on)


def _starts_new_task(facts: StepFacts, parent: _StepState) -> bool:
    """Whether the model gave its answer as a tool call, and the user then sent a new message, not a reminder."""
    has_answered = any(call.may_be_answer or not call.expects_result for call in parent.calls)
    return has_answered and facts.spoken_to and facts.heard != parent.last_message
