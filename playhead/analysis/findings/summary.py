"""Tracks the parts of a run's summary that do not come from single calls.

These are its title, user, times and totals, the gates that check it, and whether it is stopped or needs a person.
"""

import itertools
import shlex
from collections import Counter, deque
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec.structs import asdict, replace

from playhead.analysis.digests import finding_signature, mask_ids, normalize_error
from playhead.analysis.findings.log import BYTES_PER_STEP, FindingLog, Key, KeyKind
from playhead.analysis.findings.titles import TitleTracker
from playhead.analysis.formatting import format_error, shorten
from playhead.analysis.reading.tool_errors import summarize_error
from playhead.analysis.step_formatting import format_request_line, step_name
from playhead.schemas.evaluations import Evaluated
from playhead.schemas.events import Exited, Explained, HandedOff, Resolved, Scored, ScoreRemoved, Started, Stopped
from playhead.schemas.exchange import Event, Fault
from playhead.schemas.projects import project_of
from playhead.schemas.readings import Reading
from playhead.schemas.runs import Attention, Finding, Gate, KnownTotals, Resolution, RunSummary, Stop
from playhead.schemas.spans import Span
from playhead.schemas.steps import Step, Usage
from playhead.wire.providers.registry import is_embedding

LIMIT_KEY: Key = (KeyKind.LIMIT,)
SCORING_EVENTS = (Scored.KIND, ScoreRemoved.KIND, Evaluated.KIND, Explained.KIND)  # these may arrive in any order

# May come days later, and add nothing to the duration.
_EXTERNAL_EVENTS = (*SCORING_EVENTS, Stopped.KIND, Resolved.KIND)
_STOP_KEY: Key = (KeyKind.STOP,)
_STOP_SIGNATURE = finding_signature("limit", None, "stopped")
_MAX_LISTED = 50  # models, and hints
_MAX_TITLE_CHARS = 500
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SINGLE_STEP_HINT = (
    "This run has one step. The stages of a chain share no history, so to see them as one run use `playhead run` "
    "or the x-playhead-run header."
)


class RunMetadata:
    """Tracks a run's metadata: its title, times, tags, models and totals."""

    def __init__(self, run: str) -> None:
        self.started: Started | None = None
        self.exited: Exited | None = None
        self._run = run
        self._span: tuple[datetime, datetime] | None = None
        self.titles = TitleTracker()
        self._user = _Identifier()
        self._session = _Identifier()
        self._non_tool_steps = 0
        self._model_calls = 0
        self._in_flight = 0
        self._is_labelled = False
        self._outermost_span: Span | None = None
        self._totals = Totals()
        self._tags: dict[str, str] = {}
        self._requested_models: dict[str, None] = {}
        self._hints: dict[str, None] = {}

    @property
    def is_live(self) -> bool:
        """Whether a call is in flight or the command is still running."""
        return self._in_flight > 0 or (self.started is not None and self.exited is None)

    @property
    def is_replay(self) -> bool:
        return bool(self.started and self.started.replay_of)

    def on_event(self, event: Event) -> None:
        if event.kind not in _EXTERNAL_EVENTS or not self._span:
            self._extend_span(event.time)
        self.started = Started.from_event(event) or self.started
        self.exited = Exited.from_event(event) or self.exited

    def on_span(self, span: Span) -> None:
        """Record a received span. Often only a trace's root names the user and the session."""
        self._extend_span(span.ended_at)
        self._user.offer(span.user, is_from_label=True)
        self._session.offer(span.session, is_from_label=True)
        spans = filter(None, (self._outermost_span, span))
        self._outermost_span = min(spans, key=lambda one: (one.started_at, -one.duration_ms))

    def on_step_start(self, reading: Reading, conversation: str, is_tool_traffic: bool) -> None:
        """Record a step that has begun. A background step, such as an MCP stream, gets no `on_step_end`."""
        step = reading.step
        facts = reading.facts
        if not is_tool_traffic:  # `ToolCalls` counts each tool call once, however many exchanges it has
            self._non_tool_steps += 1
        if not facts.background:
            self._in_flight += 1
        if step.kind == "model":
            self._model_calls += 1
        if step.linked_by == "label":
            self._is_labelled = True
        if step.requested_model:
            self._requested_models[step.requested_model] = None
        self.titles.on_step_start(reading, conversation)
        self._user.offer(step.user, facts.user_labelled)
        self._session.offer(step.session, facts.session_labelled)
        self._tags |= step.tags
        self._extend_span(step.started_at)

    def on_step_end(self, step: Step) -> None:
        self._in_flight -= 1
        self._extend_span(step.ended_at)
        self._totals.add(step)
        self._hints |= dict.fromkeys(step.hints)

    def _extend_span(self, time: datetime) -> None:
        start, end = self._span or (time, time)
        self._span = min(start, time), max(end, time)

    def summary(self, tool_calls: int) -> RunSummary:
        """Build the summary as if nothing went wrong. `RunAnalyzer` fills in how the run went."""
        start, end = self._span or (_EPOCH, _EPOCH)
        started = self.started or Started(command=[])
        hints = list(itertools.islice(self._hints, _MAX_LISTED))
        if not tool_calls and self._is_single_unlinked_call():
            hints.append(_SINGLE_STEP_HINT)
        return RunSummary(
            id=self._run,
            project=project_of(self._run),
            title=self._title(),
            status="clean",
            started_at=start,
            duration_ms=round((end - start) / timedelta(milliseconds=1), 3),
            tags=self._tags | started.tags,
            user=self._user.value,
            session=self._session.value,
            labelled=self._is_labelled or self.started is not None,
            command=started.command or None,
            replay_of=started.replay_of,
            exit_code=self._exit_code(),
            step_count=self._non_tool_steps + tool_calls,
            model_calls=self._model_calls,
            tool_calls=tool_calls,
            models=tuple(itertools.islice(self._totals.models or self._requested_models, _MAX_LISTED)),
            usage=self._totals.usage,
            cost_usd=self._totals.cost_usd,
            at_least=self._totals.known,
            hints=tuple(hints),
        )

    def _is_single_unlinked_call(self) -> bool:
        opening = self.titles.opening
        if self.started or not opening or opening.linked_by:
            return False
        return self._non_tool_steps == self._model_calls == 1

    def _exit_code(self) -> int | None:
        has_no_command = self.started and not self.started.command  # as in a replay with no agent
        if not self.exited or has_no_command:
            return None
        return self.exited.code

    def _title(self) -> str:
        if self.titles.text:
            return self.titles.text
        step = self.titles.opening
        if self.started and self.started.command:
            return shlex.join(self.started.command)[:_MAX_TITLE_CHARS]
        if self._outermost_span:
            return self._outermost_span.name
        if not step:
            return "(no calls)"
        if step.rpc:
            return f"MCP server {step.upstream}"
        if step.tool:
            return step_name(step)
        return format_request_line(step)[:_MAX_TITLE_CHARS]


class _Identifier:
    """A run's user or its session: the first that a label names, or else the first that a request names."""

    def __init__(self) -> None:
        self.value: str | None = None
        self._is_from_label = False

    def offer(self, value: str | None, is_from_label: bool) -> None:
        if not value or self._is_from_label:
            return
        if is_from_label or not self.value:
            self.value = value
            self._is_from_label = is_from_label


class Totals:
    """Sums a run's tokens and cost. Calls that the provider refused are left out.

    Input, output and cost have a total only if every call reported them. Details such as cached tokens are summed over
    the calls that have them.
    """

    def __init__(self) -> None:
        self.models: dict[str, None] = {}
        self._calls = 0
        self._priced_calls = 0
        self._cost_usd = 0.0
        self._tokens: Counter[str] = Counter()  # by the field of `Usage`
        self._reporting_calls: Counter[str] = Counter()  # likewise

    def add(self, step: Step) -> None:
        if not step.is_billed:
            return
        self._calls += 1
        if step.model:
            self.models[step.model] = None
        if step.cost_usd is not None:
            self._priced_calls += 1
        self._cost_usd += step.cost_usd or step.cost_at_least_usd or 0
        usage = replace(step.usage, output_tokens=0) if is_embedding(step.api) else step.usage
        for name, count in asdict(usage).items():
            if count is not None:
                self._tokens[name] += count
                self._reporting_calls[name] += 1

    @property
    def known(self) -> KnownTotals:
        return KnownTotals(self._tokens["input_tokens"], self._tokens["output_tokens"], round(self._cost_usd, 12))

    @property
    def usage(self) -> Usage:
        totals = dict(self._tokens)
        for name in ("input_tokens", "output_tokens"):
            if self._reporting_calls[name] < self._calls:
                totals.pop(name, None)
        return Usage(**totals)

    @property
    def cost_usd(self) -> float | None:
        if self._calls and self._priced_calls == self._calls:
            return self.known.cost_usd
        return None


class Gates:
    """Tracks the agent's own checks. A failure is a `gate_failed`, which is recovered when that gate passes."""

    def __init__(self, log: FindingLog) -> None:
        self.all: list[Gate] = []
        self._log = log
        self._evidence_chars = 0
        self._streaks: dict[str, tuple[str, int]] = {}  # by gate: its latest failure and the length of the streak

    def __len__(self) -> int:
        """Return the size of the evidence in memory, counted in steps."""
        return self._evidence_chars // BYTES_PER_STEP

    def add(self, gate: Gate, loop_count: int) -> None:
        self.all.append(gate)
        self._evidence_chars += len(gate.evidence)
        last_failure, count = self._streaks.pop(gate.name, ("", 0))
        if gate.ok:
            self._log.recover((KeyKind.GATE, gate.name), gate.step)
            return
        failure = mask_ids(gate.evidence)
        count = count + 1 if failure == last_failure else 1
        self._streaks[gate.name] = failure, count
        self._report("gate_failed", gate, "failed")
        if count == loop_count:
            self._report("repeated_error", gate, f"failed in the same way {count} times in a row")

    def _report(self, kind: str, gate: Gate, outcome: str) -> None:
        message = f"the gate '{shorten(gate.name, 100)}' {outcome}"
        error = ""
        if gate.evidence.strip():
            error = summarize_error(gate.evidence)
            message += f": {shorten(error, 200)}"
        finding = Finding(
            kind=kind,
            class_="strategy",
            step=gate.step,
            gate=gate.name,
            message=message,
            evidence=gate.evidence,
            signature=finding_signature(kind, gate.name, normalize_error(error)),
        )
        self._log.add(finding, gate.time, [(KeyKind.GATE, gate.name)])


def is_halt(finding: Finding) -> bool:
    """Whether Playhead refused a call at a limit or a stop. An agent's own step limit has another class."""
    return finding.kind == "limit" and finding.class_ == "fatal"


def is_stop(finding: Finding) -> bool:
    """Whether a finding is that a person stopped the run."""
    return finding.signature == _STOP_SIGNATURE


class OpenStop(NamedTuple):
    """A person's stop after which the run has not gone on."""

    finding: Finding
    time: datetime


class AttentionTracker:
    """Tracks whether a run is halted, whether it needs a person, and what people have done about it.

    A run needs a person after a handoff, at a limit, or when it ends with a repeated error. A resolution clears
    whatever came before it. A halt is a `limit` finding, which is recovered when a later call is answered.
    """

    def __init__(self, log: FindingLog) -> None:
        self.resolutions: list[Resolution] = []
        self.stop: Stop | None = None  # a person's stop, until the run is resumed
        self._log = log
        self._unresolved: deque[Attention] = deque()
        self._halt_kind: str | None = None  # the kind of fault with which calls are being refused
        self._halted_at = _EPOCH
        self._resumed_at: datetime | None = None

    @property
    def is_stopped(self) -> bool:
        """Whether the run is refused until a person resumes it. A budget does not count, since it resets by itself."""
        return self.stop is not None or self._halt_kind not in (None, "budget")

    @property
    def resolved_at(self) -> datetime | None:
        return self.resolutions[-1].time if self.resolutions else None

    @property
    def open_stop(self) -> OpenStop | None:
        """The stop that ended the run. Its finding has a step only if a call was refused or cancelled."""
        if refusal := self._log.first_open(_STOP_KEY):
            return OpenStop(refusal, self.stop.time if self.stop else self._halted_at)
        if not self.stop:
            return None
        message = "a person stopped this run"
        if self.stop.note:
            message += f" ({shorten(self.stop.note, 200)})"
        finding = Finding(kind="limit", class_="fatal", message=message, signature=_STOP_SIGNATURE)
        return OpenStop(finding, self.stop.time)

    def current(self, is_live: bool, has_passed: bool = False) -> Attention | None:
        """Return why the run needs a person now, if it does."""
        if self._unresolved:
            return self._unresolved[0]
        if is_live or has_passed:  # it may yet recover from a repeated error, or the error did no harm
            return None
        repeated = self._log.last_open((KeyKind.REPEATED_ERROR,))
        if not repeated:
            return None
        finding, since = repeated
        if not self._is_unresolved(since):
            return None
        return Attention("repeated_error", finding.message, finding.step, since)

    def on_halt(self, step: Step, fault: Fault) -> None:
        """Record a call that was refused or cancelled at a limit or a stop. Consecutive such calls give one finding."""
        if self._halt_kind == fault.kind:
            return
        if self._resumed_at and step.ended_at < self._resumed_at:
            return
        self._halt_kind = fault.kind
        self._halted_at = step.ended_at
        message = format_error(None, fault.message)
        finding = Finding(kind="limit", class_="fatal", step=step.id, message=message, evidence=fault.message)
        if fault.kind == "stopped":  # it needs no attention, since a person ordered it
            self._log.add(replace(finding, signature=_STOP_SIGNATURE), step.ended_at, [_STOP_KEY])
            return
        signature = finding_signature("limit", None, normalize_error(message))
        self._log.add(replace(finding, signature=signature), step.ended_at, [LIMIT_KEY])
        if fault.kind == "budget":  # it refuses many runs at once, and resuming one of them would not help
            return
        self._update_limit_attention(message, step.id)
        self._raise(Attention("limit", message, step.id, step.ended_at))

    def _update_limit_attention(self, message: str, step: str) -> None:
        for position, attention in enumerate(list(self._unresolved)):
            if attention.kind == "limit":
                self._unresolved[position] = replace(attention, message=message, step=step)

    def on_admitted(self, step: Step) -> None:
        """Record a model call that was not refused. The call ends a halt only if it began after the halt."""
        if self.stop:  # an unlabelled call got through before the proxy knew which run it belonged to
            return
        if step.started_at >= self._halted_at:
            self._halt_kind = None
        if not step.error:
            self._log.recover(LIMIT_KEY, step.id, step.started_at)
            self._log.recover(_STOP_KEY, step.id, step.started_at)

    def on_handoff(self, handoff: HandedOff, step: str | None, time: datetime) -> None:
        self._raise(Attention("handoff", shorten(handoff.reason, 1000), step, time))

    def on_resolution(self, resolution: Resolved, time: datetime) -> None:
        self.resolutions.append(Resolution(resolution.note, resolution.resume, time, self.current(is_live=False)))
        while self._unresolved and self._unresolved[0].since <= time:
            self._unresolved.popleft()
        if resolution.resume:
            self.stop = None
            self._halt_kind = None
            self._resumed_at = time

    def _raise(self, attention: Attention) -> None:
        if self._is_unresolved(attention.since):
            self._unresolved.append(attention)

    def _is_unresolved(self, since: datetime) -> bool:
        return self.resolved_at is None or since > self.resolved_at
