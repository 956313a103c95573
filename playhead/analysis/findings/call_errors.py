"""Findings about model and HTTP calls themselves, and what gets over them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import pattern_of, signature
from playhead.analysis.findings.log import FindingLog, Key, KeyKind
from playhead.analysis.formatting import error_text
from playhead.schemas.exchange import Fault
from playhead.schemas.readings import Reading, StepFinding
from playhead.schemas.routing import AttemptError
from playhead.schemas.runs import Finding, Step
from playhead.wire.errors import NO_CREDIT, is_overflow, is_retryable

_KINDS = {
    "rate_limited": "rate_limited",
    "queue_full": "rate_limited",
    "stream_cut": "stream_cut",
    "abandoned": "stream_cut",
    "interrupted": "stream_cut",
}
_SPOILS_THE_REPLY = ("truncated", "refusal", "failed_reply", "bad_arguments")
_MOST_ADVICE = 6  # of one kind: a prompt that differs on every call is not reported on every call


class RetryChain(NamedTuple):
    """A call and its retries so far."""

    first: str
    signature: str = ""
    repeats: int = 0

    @property
    def key(self) -> Key:
        return KeyKind.TRIES, self.first


class CallErrors:
    def __init__(self, ledger: FindingLog) -> None:
        self._ledger = ledger
        self._advised: dict[str, set[tuple[str | None, str]]] = {"heavy_prompt": set(), "limit": set()}

    def sent(self, reading: Reading) -> None:
        for note in reading.facts.notes:
            if note.kind == "history_dropped" or (note.kind == "limit" and note.class_ != "advice"):
                self._ledger.enter(_noted(reading.step, note), reading.step.started_at)

    def failed(self, reading: Reading, tries: RetryChain, caller: str | None, unless: Sequence[Key]) -> RetryChain:
        """`caller` is the tool that started this sub-agent, whose success gets over whatever went wrong in it."""
        step, keys = reading.step, [tries.key, *_same_thing(reading)]
        keys += [(KeyKind.TOOL, caller)] if caller else []
        keys += _shortened(reading) if is_overflow(step.error) else []
        *earlier, (last, times) = failures = _failures(step)
        for finding, _ in failures:
            self._ledger.enter(finding, step.ended_at, keys, unless if finding is last else ())
        before = tries.repeats if tries.signature == last.signature else 0
        tries = RetryChain(tries.first, last.signature, before + times + sum(number for _, number in earlier))
        if before < reading.facts.loop_count <= tries.repeats:
            how, said = "" if earlier else " in the same way", error_text(step.status, last.evidence)
            message = f"the call failed{how} {tries.repeats} times in a row: {said}"
            mark = signature("repeated_error", None, last.signature)
            again = replace(last, kind="repeated_error", message=message, signature=mark)
            self._ledger.enter(again, step.ended_at, keys, unless)
        return tries

    def outlived(self, step: Step, keys: Sequence[Key] = ()) -> None:
        """Enters the failed attempts of a call that did not fail of them: it was answered, or halted."""
        for finding, _ in _failures(step, but_its_end=True):
            settled = finding if step.error else replace(finding, recovered=True, recovered_by=step.id)
            self._ledger.enter(settled, step.ended_at, keys)

    def answered(self, reading: Reading, tries: RetryChain, root: str) -> None:
        """`root` names the conversation. Going on to a whole reply gets over a cut one, but not a refusal."""
        step, same, goes_on = reading.step, _same_thing(reading), (KeyKind.CONVERSATION, root)
        notes = [note for note in reading.facts.notes if note.call is None]
        self._ledger.succeed(tries.key, step.id)
        self.outlived(step)
        if not any(note.kind in _SPOILS_THE_REPLY for note in notes):
            if reading.facts.goes_on:
                self._ledger.succeed(goes_on, step.id)
            for key in (*same, *_shortened(reading)):
                self._ledger.succeed(key, step.id, step.started_at)
        for note in notes:
            if note.kind in _SPOILS_THE_REPLY:
                self._ledger.enter(_noted(step, note), step.ended_at, [*same, *[goes_on] * (note.kind != "refusal")])
            elif note.kind == "cache_break" or self._is_news(step, note):
                self._ledger.enter(_noted(step, note), step.ended_at)

    def _is_news(self, step: Step, note: StepFinding) -> bool:
        """Advice that would hold for call after call is given once."""
        if note.kind not in self._advised or note.class_ != "advice":
            return False
        known = len(given := self._advised[note.kind])
        if known < _MOST_ADVICE:
            given.add((step.version if note.kind == "heavy_prompt" else None, note.pattern))
        return len(given) > known


def _same_thing(reading: Reading) -> list[Key]:
    """The same request, or the same turn with a shorter history."""
    step, facts = reading.step, reading.facts
    return [
        (KeyKind.REQUEST, step.parent, facts.asked),
        *([(KeyKind.TURN, step.parent, facts.heard)] if step.parent else []),
    ]


def _shortened(reading: Reading) -> list[Key]:
    return [(KeyKind.SHORTER, reading.step.parent)] if reading.step.parent else []


def _failures(step: Step, but_its_end: bool = False) -> list[tuple[Finding, int]]:
    """A finding for each stretch of attempts that failed alike at one target, and their number.

    `but_its_end` leaves out the failure that the call as a whole ended with.
    """
    routed = step.attempts if step.route and step.route.rule else ()
    failed = [(one.target, _finding(step, one.upstream, one.status, one.error)) for one in routed if one.error]
    is_its_end = step.error and routed and routed[-1].error and routed[-1].error.kind == step.error.kind
    if is_its_end and but_its_end:
        failed.pop()
    elif step.error and not is_its_end and not but_its_end:
        failed.append(("", _finding(step, step.upstream, step.status, step.error)))
    found = []
    for (target, _), group in itertools.groupby(failed, lambda pair: (pair[0], pair[1].signature)):
        finding, times = (alike := list(group))[-1][1], len(alike)
        lead = f"'{target}' failed{f' {times} times' * (times > 1)}: " * bool(target)
        found.append((replace(finding, target=target or None, message=lead + finding.message), times))
    return found


def _finding(step: Step, upstream: str | None, status: int | None, error: Fault | AttemptError) -> Finding:
    kind, message = _KINDS.get(error.kind, "provider_error"), error.message
    status = status if status and status >= 300 else None
    is_fatal = message.startswith(NO_CREDIT) or bool(status and not is_retryable(status))
    pattern = f"{status}, " * bool(status) + ("" if kind == "rate_limited" and not is_fatal else pattern_of(message))
    return Finding(
        kind=kind,
        class_="fatal" if is_fatal else "retryable",
        step=step.id,
        message=error_text(status, message),
        evidence=message,
        signature=signature(kind, upstream, pattern),
    )


def _noted(step: Step, note: StepFinding) -> Finding:
    return Finding(
        kind=note.kind,
        class_=note.class_,
        step=step.id,
        guess=note.guess,
        message=note.message,
        evidence=note.evidence,
        signature=signature(note.kind, step.module, note.pattern),
        cost_usd=note.cost_usd,
    )
