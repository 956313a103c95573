"""Tells when an agent makes no progress: it repeats a call, an error or an exchange between two modules."""

from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import label, signature
from playhead.analysis.findings.log import FindingLog, Key, KeyKind
from playhead.analysis.formatting import clipped, listed
from playhead.schemas.readings import StepFacts
from playhead.schemas.runs import Finding, Step

_SHORTEST_WINDOW = 16
_SHORTEST_DRAFT = 60  # characters; a router's few words come round again in any healthy run


class LoopEntry(NamedTuple):
    act: str  # a digest of the call, or the module
    outcome: str
    name: str  # the tool's, or the module's
    shown: str
    error: str | None = None  # a digest of it, without what varies


class LoopHistory(NamedTuple):
    """The latest sightings. It never changes, so that two branches of a conversation each have their own."""

    recent: tuple[LoopEntry, ...] = ()
    stale: int = 0  # how many of the latest had all been seen before
    calm: int = 0  # how many ago an act last had a new outcome

    def after(self, seen: LoopEntry, count: int) -> "LoopHistory":
        earlier = {one.outcome for one in self.recent if one.act == seen.act}
        is_new = seen.outcome not in earlier
        recent = (*self.recent, seen)[-max(_SHORTEST_WINDOW, 4 * count) :]
        return LoopHistory(recent, 0 if is_new else self.stale + 1, 0 if is_new and earlier else self.calm + 1)

    def times(self, within: int) -> int:
        """How often the latest sighting is among so many of the latest."""
        return sum(one[:2] == self.recent[-1][:2] for one in self.recent[-within:]) if within else 0

    def is_unchanged(self, count: int) -> bool:
        """Whether the latest act has come `count` times since anything last changed, always with one outcome."""
        outcomes = [one.outcome for one in self.recent[-self.calm - 1 :] if one.act == self.recent[-1].act]
        return len(outcomes) >= count and len(set(outcomes)) == 1

    def cycle(self, count: int) -> list[LoopEntry]:
        """What goes round, once the latest sighting has come `count` times with nothing new since the first."""
        if self.times(self.stale) + 1 < count:
            return []
        acts = [one[:2] for one in self.recent]
        period = acts[-2::-1].index(acts[-1]) + 1
        return [self.recent[-1], *self.recent[-period:-1]]


class LatestResult(NamedTuple):
    """A tool call whose result has just come, and is the latest sighting of its trail."""

    trail: LoopHistory
    root: str  # names the conversation
    step: str
    at: datetime
    result: str
    limit: int  # the repeats that make a loop

    @property
    def seen(self) -> LoopEntry:
        return self.trail.recent[-1]


def watch_call(ledger: FindingLog, call: LatestResult) -> None:
    trail, seen = call.trail, call.seen
    if not seen.error:
        if not trail.calm:  # polling, then, and no loop
            ledger.withdraw((KeyKind.RESULT, call.root, seen.act))
        if not trail.stale:
            ledger.succeed((KeyKind.LOOP, call.root), call.step)
    errors = [one.error for one in trail.recent if one.name == seen.name][-call.limit :]
    if seen.error and errors == [seen.error] * call.limit:
        _repeated_error(ledger, call)
    elif cycle := trail.cycle(call.limit):
        _loop(ledger, call, cycle)
    elif not seen.error and trail.is_unchanged(call.limit):
        _repeat_between_work(ledger, call)


def _repeated_error(ledger: FindingLog, call: LatestResult) -> None:
    name, key = call.seen.name, (KeyKind.ERROR, call.seen.name, call.seen.error)
    if not ledger.first_open(key):
        message = (
            f"{name or call.seen.shown} failed in the same way {call.limit} times in a row: {clipped(call.result, 200)}"
        )
        finding = _finding("repeated_error", call.step, name or None, message, call.result, call.seen.error or "")
        ledger.enter(finding, call.at, [key, (KeyKind.TOOL, name) if name else (KeyKind.ANY_TOOL,)])


def _loop(ledger: FindingLog, call: LatestResult, cycle: list[LoopEntry]) -> None:
    calls = list(dict.fromkeys(one.shown for one in cycle))
    is_one_that_changes = len({one.act for one in cycle}) == 1 < len(cycle)
    if is_one_that_changes or ledger.first_open((KeyKind.LOOP, call.root)):
        return
    what = "returned the same result" if len(calls) == 1 else "took turns, with the same results,"
    pattern = " ".join(sorted({one.name for one in cycle}))
    finding = _finding(
        "loop", call.step, call.seen.name, f"{listed(calls)} {what} {call.limit} times", call.result, pattern
    )
    ledger.withdraw((KeyKind.REPEAT, call.root, call.seen.act))
    unless = [(KeyKind.RESULT, call.root, one.act) for one in cycle]
    ledger.enter(finding, call.at, [(KeyKind.ANY_LOOP,), (KeyKind.LOOP, call.root)], unless)


def _repeat_between_work(ledger: FindingLog, call: LatestResult) -> None:
    seen, key = call.seen, (KeyKind.REPEAT, call.root, call.seen.act)
    if not ledger.first_open(key, (KeyKind.LOOP, call.root)):
        message = f"{seen.shown} returned the same result {call.limit} times, with other work in between"
        finding = _finding("loop", call.step, seen.name, message, call.result, "between", advice=True)
        ledger.enter(finding, call.at, [key], unless=[key, (KeyKind.RESULT, call.root, seen.act)])


def _finding(
    kind: str, step: str, tool: str | None, message: str, evidence: str, pattern: str, advice: bool = False
) -> Finding:
    return Finding(
        kind=kind,
        class_="advice" if advice else "strategy",
        step=step,
        tool=tool,
        guess=advice or (kind == "loop" and tool is None),
        message=message,
        evidence=clipped(evidence, 1000),
        signature=signature(kind, tool if kind != "loop" else None, pattern),
    )


class DialogueLoops:
    """Watches modules that answer one another in words, each in a conversation of its own or all in one."""

    def __init__(self, ledger: FindingLog) -> None:
        self._ledger = ledger
        self._all = LoopHistory()
        self._drafts: dict[str, LoopHistory] = {}

    def watch(self, step: Step, facts: StepFacts) -> None:
        module, said = step.module or step.version or "", label("".join(step.text.split()))
        name = step.module or f"“{facts.title or 'no prompt'}”"
        # The same verdict on a new input is no repeat. An input that only passes the last reply on is not new.
        seen = LoopEntry(module, said + facts.heard * (not facts.quotes_the_last), name, clipped(step.text, 200))
        before = self._all.recent[-1:]
        self._all = self._all.after(seen, facts.loop_count)
        cycle = self._all.cycle(facts.loop_count)
        is_new = not self._all.stale
        if facts.quotes_the_last and before and before[0].act != module and len(step.text) >= _SHORTEST_DRAFT:
            # A reviewer words its objection anew each time, while the planner goes back and forth.
            drafts = self._drafts[module] = self._drafts.get(module, LoopHistory()).after(seen, facts.loop_count)
            if not cycle and len(flips := drafts.cycle(facts.loop_count)) > 1:
                cycle = [*flips, *before]
        if len({one.act for one in cycle}) > 1:
            self._report(step, cycle, facts.loop_count)
        elif is_new:
            self._ledger.succeed((KeyKind.REPLY, module), step.id)

    def _report(self, step: Step, cycle: list[LoopEntry], count: int) -> None:
        if self._ledger.first_open(*((KeyKind.ROUND, one.act) for one in cycle)):
            return
        names = list(dict.fromkeys(one.name for one in cycle))
        message = f"{listed(names)} took turns, and came back to the same point {count} times"
        evidence = "\n".join(f"{one.name}: {one.shown}" for one in cycle[:6])
        finding = replace(_finding("loop", step.id, None, message, "", " ".join(sorted(names))), evidence=evidence)
        repeating = {one.act for one in cycle if sum(one[:2] == seen[:2] for seen in self._all.recent) > 1}
        keys: list[Key] = [
            (KeyKind.ANY_LOOP,),
            *((KeyKind.ROUND, one.act) for one in cycle),
            *((KeyKind.REPLY, act) for act in repeating),
        ]
        self._ledger.enter(finding, step.started_at, keys)
