"""Whether a run is stopped, whether it needs a person, and what people have done about it."""

from collections import deque
from datetime import datetime

from msgspec.structs import replace

from playhead.analysis.judging.ledger import FindingLog, Key, KeyKind
from playhead.analysis.signatures import pattern_of, signature
from playhead.analysis.wording import clipped, error_text
from playhead.schemas.attention import HandedOff, Resolved
from playhead.schemas.exchange import Fault
from playhead.schemas.runs import Attention, Finding, Resolution, Step, Stop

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
