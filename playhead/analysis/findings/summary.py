"""What a run was, apart from how it went: its title, times, tags, models and totals.

A run's tokens and cost, summed as its calls end. A total is known only if each of its terms is.

What others say of a run: the agent's own gates, and scores.

Whether a run is stopped, whether it needs a person, and what people have done about it.
"""

import itertools
import shlex
from collections import Counter, deque
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from playhead.analysis.digests import pattern_of, signature, steady
from playhead.analysis.findings.log import CHARACTERS_PER_STEP, FindingLog, Key, KeyKind
from playhead.analysis.formatting import address, clipped, error_text, score_text, step_name
from playhead.analysis.reading.tool_results import error_line
from playhead.schemas.events import Exited, HandedOff, Resolved, Started
from playhead.schemas.exchange import Event, Fault
from playhead.schemas.runs import (
    Attention,
    Finding,
    Gate,
    KnownTotals,
    Resolution,
    RunSummary,
    Score,
    Step,
    Stop,
    Usage,
)

HALT: Key = (KeyKind.HALT,)


def is_a_halt(finding: Finding) -> bool:
    """Whether the proxy refused the call. An agent's own limit on its steps has the same kind, and another class."""
    return finding.kind == "limit" and finding.class_ == "fatal"


class AttentionTracker:
    def __init__(self, ledger: FindingLog) -> None:
        self.resolutions: list[Resolution] = []
        self.stop: Stop | None = None
        self._ledger = ledger
        self._open: deque[Attention] = deque()
        self._halt: tuple[str, datetime] | None = None  # the kind of the refusals that go on, and since when
        self._resumed_at: datetime | None = None

    @property
    def is_stopped(self) -> bool:
        return self.stop is not None or self._halt is not None

    @property
    def resolved_at(self) -> datetime | None:
        return self.resolutions[-1].time if self.resolutions else None

    def attention(self, is_live: bool) -> Attention | None:
        """A run that is at work may yet get over a repeated error."""
        if self._open:
            return self._open[0]
        if is_live or not (repeated := self._ledger.last_open((KeyKind.REPEATED_ERROR,))):
            return None
        finding, since = repeated
        return Attention("repeated_error", finding.message, finding.step, since) if self._is_new(since) else None

    def halted(self, step: Step, fault: Fault) -> None:
        """A streak of refusals is one finding."""
        if (self._halt and self._halt[0] == fault.kind) or (self._resumed_at and step.ended_at < self._resumed_at):
            return
        self._halt, message = (fault.kind, step.ended_at), error_text(None, fault.message)
        mark = signature("limit", None, pattern_of(message) if fault.kind == "limit" else fault.kind)
        finding = Finding(
            kind="limit", class_="fatal", step=step.id, message=message, evidence=fault.message, signature=mark
        )
        self._ledger.enter(finding, step.ended_at, [HALT])
        if fault.kind == "limit":  # the person who stopped a run knows of it
            self._open = deque(
                replace(one, message=message, step=step.id) if one.kind == "limit" else one for one in self._open
            )
            self._raise(Attention("limit", message, step.id, step.ended_at))

    def admitted(self, step: Step) -> None:
        """Of a model call that has ended. One that was in flight before the halt says nothing of it."""
        if self.stop:  # a call with no label has got through before its proxy knew its run
            return
        if self._halt and step.started_at >= self._halt[1]:
            self._halt = None
        if not step.error:
            self._ledger.succeed(HALT, step.id, step.started_at)

    def handed_off(self, said: HandedOff, step: str | None, time: datetime) -> None:
        self._raise(Attention("handoff", clipped(said.reason, 1000), step, time))

    def resolved(self, said: Resolved, time: datetime) -> None:
        self.resolutions.append(Resolution(said.note, said.resume, time, self.attention(is_live=False)))
        while self._open and self._open[0].since <= time:
            self._open.popleft()
        if said.resume:
            self.stop, self._halt, self._resumed_at = None, None, time

    def _raise(self, attention: Attention) -> None:
        if self._is_new(attention.since):
            self._open.append(attention)

    def _is_new(self, since: datetime) -> bool:
        return self.resolved_at is None or since > self.resolved_at


class Gates:
    def __init__(self, ledger: FindingLog) -> None:
        self.all: list[Gate] = []
        self._ledger = ledger
        self._characters = 0
        self._streaks: dict[str, tuple[str, int]] = {}

    def __len__(self) -> int:
        """The size of the evidence in memory, counted in steps."""
        return self._characters // CHARACTERS_PER_STEP

    def add(self, gate: Gate, loop_count: int) -> None:
        self._characters += len(gate.evidence)
        self.all.append(gate)
        last, times = self._streaks.pop(gate.name, ("", 0))
        if gate.ok:
            self._ledger.succeed((KeyKind.GATE, gate.name), gate.step)
            return
        said = steady(gate.evidence)
        self._streaks[gate.name] = said, (times := times + 1 if said == last else 1)
        self._enter("gate_failed", gate, "failed")
        if times == loop_count:
            self._enter("repeated_error", gate, f"failed in the same way {times} times in a row")

    def _enter(self, kind: str, gate: Gate, what: str) -> None:
        line = error_line(gate.evidence) if gate.evidence.strip() else ""
        finding = Finding(
            kind=kind,
            class_="strategy",
            step=gate.step,
            gate=gate.name,
            message=f"the gate '{clipped(gate.name, 100)}' {what}" + (f": {clipped(line, 200)}" if line else ""),
            evidence=gate.evidence,
            signature=signature(kind, gate.name, pattern_of(line)),
        )
        self._ledger.enter(finding, gate.time, [(KeyKind.GATE, gate.name)])


def failed_score(score: Score) -> Finding:
    return Finding(
        kind="failed_score",
        class_="strategy",
        message=f"the run was scored as {score_text(score)}",
        evidence=score.note,
        signature=signature("failed_score", score.name, ""),
    )


_DETAILS = ("cached_tokens", "cache_write_tokens", "reasoning_tokens")


class Totals:
    def __init__(self) -> None:
        self.models: dict[str, None] = {}
        self._calls = 0
        self._known: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._cost = 0.0

    def add(self, step: Step) -> None:
        if not step.is_billed:
            return
        self._calls += 1
        self.models |= {step.model: None} if step.model else {}
        counts = {name: getattr(step.usage, name) for name in Usage.__struct_fields__}
        if step.api == "openai-embeddings":
            counts["output_tokens"] = 0
        known = {name: number for name, number in counts.items() if number is not None}
        self._tokens.update(known)
        self._known.update([*known, *["cost"] * (step.cost_usd is not None)])
        self._cost += step.cost_usd or step.cost_at_least_usd or 0

    @property
    def floor(self) -> KnownTotals:
        return KnownTotals(self._tokens["input_tokens"], self._tokens["output_tokens"], round(self._cost, 12))

    @property
    def usage(self) -> Usage:
        known = (name for name in Usage.__struct_fields__ if self._known[name])
        return Usage(**{name: self._tokens[name] for name in known if name in _DETAILS or self._is_whole(name)})

    @property
    def cost_usd(self) -> float | None:
        return self.floor.cost_usd if self._is_whole("cost") else None

    def _is_whole(self, name: str) -> bool:
        return 0 < self._calls == self._known[name]


_MOST_LISTED = 50
_NEVER = datetime(1970, 1, 1, tzinfo=UTC)
_ONE_STEP = (
    "This run has one step. The stages of a chain share no history, so to see them as one run use `playhead run` "
    "or the x-playhead-run header."
)


class RunMetadata:
    def __init__(self, run: str) -> None:
        self.started: Started | None = None
        self.exited: Exited | None = None
        self._run = run
        self._span: tuple[datetime, datetime] | None = None
        self._first: Step | None = None  # the one that gives the title
        self._steps = self._model_calls = self._in_flight = 0
        self._is_labelled = False
        self._totals = Totals()
        self._tags: dict[str, str] = {}
        self._asked_models: dict[str, None] = {}
        self._hints: dict[str, None] = {}

    @property
    def is_live(self) -> bool:
        return bool(self._in_flight or (self.started and not self.exited))

    @property
    def is_a_replay(self) -> bool:
        return bool(self.started and self.started.replay_of)

    def note(self, event: Event, is_its_own: bool) -> None:
        """An event from outside, such as a score, does not make the run longer."""
        if is_its_own or not self._span:
            self._cover(event.time)
        self.started, self.exited = Started.of(event) or self.started, Exited.of(event) or self.exited

    def begin(self, step: Step, is_a_tool: bool = False, is_awaited: bool = True) -> None:
        """A tool's call is counted elsewhere, once. Only a step that is awaited gets an `end`."""
        self._steps += not is_a_tool
        self._in_flight += is_awaited
        self._model_calls += step.kind == "model"
        self._cover(step.started_at)
        self._tags |= step.tags
        self._is_labelled |= step.linked_by == "label"
        if not self._first or _title_rank(step) < _title_rank(self._first):
            self._first = step
        if step.requested_model:
            self._asked_models[step.requested_model] = None

    def end(self, step: Step) -> None:
        self._in_flight -= 1
        self._cover(step.ended_at)
        self._totals.add(step)
        self._hints |= dict.fromkeys(step.hints)

    def _cover(self, moment: datetime) -> None:
        self._span = (min(self._span[0], moment), max(self._span[1], moment)) if self._span else (moment, moment)

    def summary(self, tool_calls: int) -> RunSummary:
        """As if nothing went wrong. The tally adds how it went."""
        started, first = self.started, self._first
        begin, end = self._span or (_NEVER, _NEVER)
        is_alone = self._steps == self._model_calls == 1 and not (started or tool_calls or (first and first.linked_by))
        return RunSummary(
            id=self._run,
            title=self._title(),
            status="clean",
            started_at=begin,
            duration_ms=round((end - begin) / timedelta(milliseconds=1), 3),
            tags=self._tags | (started.tags if started else {}),
            labelled=self._is_labelled or started is not None,
            command=(started.command or None) if started else None,
            replay_of=started.replay_of if started else None,
            exit_code=self.exited.code if self.exited and not (started and not started.command) else None,
            step_count=self._steps + tool_calls,
            model_calls=self._model_calls,
            tool_calls=tool_calls,
            models=tuple(itertools.islice(self._totals.models or self._asked_models, _MOST_LISTED)),
            usage=self._totals.usage,
            cost_usd=self._totals.cost_usd,
            at_least=self._totals.floor,
            hints=(*itertools.islice(self._hints, _MOST_LISTED), *[_ONE_STEP] * is_alone),
        )

    def _title(self) -> str:
        first = self._first
        if first and first.task:
            return first.task
        if self.started and self.started.command:
            return shlex.join(self.started.command)[:500]
        if not first:
            return "(no calls)"
        return f"MCP server {first.upstream}" if first.rpc else step_name(first) if first.tool else address(first)[:500]


def _title_rank(step: Step) -> tuple[bool, bool, datetime]:
    return not step.task, step.api == "openai-embeddings", step.started_at
