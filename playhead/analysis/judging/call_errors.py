"""Findings about model and HTTP calls themselves, and what gets over them."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.judging.ledger import Key, Ledger, Same
from playhead.analysis.signatures import pattern_of, signature
from playhead.analysis.wording import clipped
from playhead.schemas.readings import Note, Reading
from playhead.schemas.runs import Class, Finding, Step
from playhead.wire.errors import NO_CREDIT, is_overflow

_KINDS = {
    "rate_limited": "rate_limited",
    "stream_cut": "stream_cut",
    "abandoned": "stream_cut",
    "interrupted": "stream_cut",
}
_SPOILS_THE_REPLY = ("truncated", "refusal", "bad_arguments")
_MOST_HEAVY = 6  # a prompt that differs on every call is not reported on every call


class Tries(NamedTuple):
    """A call and its retries so far."""

    first: str
    signature: str = ""
    repeats: int = 0

    @property
    def key(self) -> Key:
        return Same.TRIES, self.first


class CallErrors:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._heavy: set[tuple[str | None, str]] = set()

    def sent(self, reading: Reading) -> None:
        for note in reading.facts.notes:
            if note.kind in ("history_dropped", "limit"):
                self._ledger.enter(_noted(reading.step, note), reading.step.started_at)

    def failed(self, reading: Reading, tries: Tries, caller: str | None, unless: Sequence[Key]) -> Tries:
        """`caller` is the tool that started this sub-agent, whose success gets over whatever went wrong in it."""
        step, keys = reading.step, [tries.key, *_same_thing(reading)]
        keys += [(Same.TOOL, caller)] if caller else []
        keys += _shortened(reading) if is_overflow(step.error) else []
        assert step.error
        kind = _KINDS.get(step.error.kind, "provider_error")
        status = f"{step.status}, " if step.status and step.status >= 300 else ""
        pattern = status + (
            "" if kind == "rate_limited" and _class_of(step) != "fatal" else pattern_of(step.error.message)
        )
        finding = Finding(
            kind=kind,
            class_=_class_of(step),
            step=step.id,
            message=f"{status}{clipped(step.error.message, 200)}",
            evidence=step.error.message,
            signature=signature(kind, step.upstream, pattern),
        )
        self._ledger.enter(finding, step.ended_at, keys, unless)
        tries = Tries(tries.first, finding.signature, tries.repeats + 1 if tries.signature == finding.signature else 1)
        if tries.repeats == reading.facts.loop_count:
            message = f"the call failed in the same way {tries.repeats} times in a row: {finding.message}"
            mark = signature("repeated_error", step.upstream, pattern)
            again = replace(finding, kind="repeated_error", message=message, signature=mark)
            self._ledger.enter(again, step.ended_at, keys, unless)
        return tries

    def answered(self, reading: Reading, tries: Tries, root: str) -> None:
        """`root` names the conversation. Going on to a whole reply gets over a cut one, but not a refusal."""
        step, same, goes_on = reading.step, _same_thing(reading), (Same.CONVERSATION, root)
        notes = [note for note in reading.facts.notes if note.call is None]
        self._ledger.succeed(tries.key, step.id)
        if not any(note.kind in _SPOILS_THE_REPLY for note in notes):
            if reading.facts.goes_on:
                self._ledger.succeed(goes_on, step.id)
            for key in (*same, *_shortened(reading)):
                self._ledger.succeed(key, step.id, step.started_at)
        for note in notes:
            if note.kind in _SPOILS_THE_REPLY:
                self._ledger.enter(_noted(step, note), step.ended_at, [*same, *[goes_on] * (note.kind != "refusal")])
            elif note.kind == "cache_break" or (note.kind == "heavy_prompt" and self._is_news(step, note)):
                self._ledger.enter(_noted(step, note), step.ended_at)

    def _is_news(self, step: Step, note: Note) -> bool:
        known = len(self._heavy)
        if known < _MOST_HEAVY:
            self._heavy.add((step.version, note.pattern))
        return len(self._heavy) > known


def _same_thing(reading: Reading) -> list[Key]:
    """The same request, or the same turn with a shorter history."""
    step, facts = reading.step, reading.facts
    return [(Same.REQUEST, step.parent, facts.asked), *([(Same.TURN, step.parent, facts.heard)] if step.parent else [])]


def _shortened(reading: Reading) -> list[Key]:
    return [(Same.SHORTER, reading.step.parent)] if reading.step.parent else []


def _class_of(step: Step) -> Class:
    if step.error and step.error.message.startswith(NO_CREDIT):
        return "fatal"
    return "fatal" if step.status and 300 <= step.status < 500 and step.status not in (408, 409, 429) else "retryable"


def _noted(step: Step, note: Note) -> Finding:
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
