"""Finds an agent that makes no progress, because it repeats a call, an error or a dialogue between modules.

Loops are looked for among the latest 16 calls of a conversation, until the model answers. "Three times" below is the
`loop_count` setting.

- The same call with the same result three times is a `loop`, and so is a cycle of alternating calls. The run has
  recovered when the agent does something new.
- With new work in between, such as a test that passes after each edit, the finding is only advice.
- Polling is not a loop. The finding is withdrawn as soon as the call's result changes, other than to an error.
- The same error from one tool three times in a row is a `repeated_error`, whatever the arguments were. For a
  shell, it must be the same command.
- Two modules loop when they answer each other with the same words three times, or when one goes back and forth between
  the same drafts. Responses with the same meaning but different words are not detected.
"""

import itertools
from datetime import datetime
from typing import NamedTuple

from playhead.analysis.digests import finding_signature, short_hash
from playhead.analysis.findings.log import FindingLog, Key, KeyKind
from playhead.analysis.formatting import format_list, shorten
from playhead.schemas.readings import StepFacts
from playhead.schemas.runs import Finding
from playhead.schemas.steps import Step

_MIN_WINDOW = 16
_MIN_DRAFT_CHARS = 60  # shorter responses, such as a router's decisions, repeat in any healthy run


class LoopEntry(NamedTuple):
    """An action of the agent, and its outcome."""

    action: str  # a digest of a tool call, or a module
    outcome: str  # a digest of the result, or of the module's response
    name: str  # of the tool or the module
    text: str  # the call or the response, for display
    error: str | None = None  # a digest of the error, without the parts that vary
    success_key: Key = (KeyKind.ANY_TOOL,)  # names the success that ends a series of such errors

    def repeats(self, other: "LoopEntry") -> bool:
        return self.action == other.action and self.outcome == other.outcome


class LoopHistory(NamedTuple):
    """The latest entries of a conversation. It is immutable, so each branch of a conversation can extend its own."""

    entries: tuple[LoopEntry, ...] = ()
    since_new: int = 0  # how many of the latest entries were all repeats
    since_change: int = 0  # how many entries ago a repeated action last had a new outcome

    def extended(self, entry: LoopEntry, loop_count: int) -> "LoopHistory":
        window = max(_MIN_WINDOW, 4 * loop_count)
        entries = (*self.entries, entry)[-window:]
        earlier_outcomes = {earlier.outcome for earlier in self.entries if earlier.action == entry.action}
        if entry.outcome in earlier_outcomes:
            return LoopHistory(entries, self.since_new + 1, self.since_change + 1)
        if earlier_outcomes:
            return LoopHistory(entries, since_new=0, since_change=0)
        return LoopHistory(entries, since_new=0, since_change=self.since_change + 1)

    def find_cycle(self, loop_count: int) -> list[LoopEntry]:
        """Return one round of the cycle, if the latest entry has occurred `loop_count` times with nothing new in
        between.
        """
        latest = self.entries[-1]
        repeated = self.entries[-self.since_new :] if self.since_new else ()
        occurrences = 1 + _count_repeats(latest, repeated)  # the first occurrence was new
        if occurrences < loop_count:
            return []
        in_between = list(itertools.takewhile(lambda entry: not latest.repeats(entry), reversed(self.entries[:-1])))
        return [latest, *reversed(in_between)]

    def has_constant_outcome(self, loop_count: int) -> bool:
        """Whether the latest action has occurred `loop_count` times, always with the same outcome, since any outcome
        last changed.
        """
        action = self.entries[-1].action
        outcomes = [entry.outcome for entry in self.entries[-self.since_change - 1 :] if entry.action == action]
        return len(outcomes) >= loop_count and len(set(outcomes)) == 1


class LatestResult(NamedTuple):
    """A tool result that has just arrived, and is the last entry of `history`."""

    history: LoopHistory
    conversation: str
    step: str
    time: datetime
    text: str
    loop_count: int

    @property
    def entry(self) -> LoopEntry:
        return self.history.entries[-1]


def check_for_loop(log: FindingLog, result: LatestResult) -> None:
    """Update the findings about loops after a tool result."""
    history = result.history
    entry = result.entry
    if not entry.error:
        if history.since_change == 0:  # the result has changed, so the agent was polling
            log.withdraw((KeyKind.POLLED_CALL, result.conversation, entry.action))
        if history.since_new == 0:
            log.recover((KeyKind.LOOP, result.conversation), result.step)

    if _is_repeated_error(result):
        _report_repeated_error(log, result)
    elif cycle := history.find_cycle(result.loop_count):
        _report_loop(log, result, cycle)
    elif not entry.error and history.has_constant_outcome(result.loop_count):
        _report_repeated_call(log, result)


def _is_repeated_error(result: LatestResult) -> bool:
    latest = result.entry
    if not latest.error:
        return False
    errors = [entry.error for entry in result.history.entries if entry.name == latest.name]
    return errors[-result.loop_count :].count(latest.error) == result.loop_count


def _report_repeated_error(log: FindingLog, result: LatestResult) -> None:
    entry = result.entry
    key = (KeyKind.TOOL_ERROR, entry.name, entry.error)
    if log.first_open(key):
        return
    is_of_one_tool = entry.success_key[0] is KeyKind.TOOL
    subject = entry.name if is_of_one_tool else entry.text
    finding = Finding(
        kind="repeated_error",
        class_="strategy",
        step=result.step,
        tool=entry.name or None,
        message=f"{subject} failed in the same way {result.loop_count} times in a row: {shorten(result.text, 200)}",
        evidence=shorten(result.text, 1000),
        signature=finding_signature("repeated_error", entry.name, entry.error or ""),
    )
    log.add(finding, result.time, [key, entry.success_key])


def _report_loop(log: FindingLog, result: LatestResult, cycle: list[LoopEntry]) -> None:
    key = (KeyKind.LOOP, result.conversation)
    is_polling = len(cycle) > 1 and _count_actions(cycle) == 1  # one call, whose result alternates
    if is_polling or log.first_open(key):
        return
    calls = list(dict.fromkeys(entry.text for entry in cycle))
    what = "returned the same result" if len(calls) == 1 else "took turns, with the same results,"
    finding = Finding(
        kind="loop",
        class_="strategy",
        step=result.step,
        tool=result.entry.name,
        message=f"{format_list(calls)} {what} {result.loop_count} times",
        evidence=shorten(result.text, 1000),
        signature=_cycle_signature(cycle),
    )
    log.withdraw((KeyKind.REPEATED_CALL, result.conversation, result.entry.action))  # the loop replaces this advice
    polling_keys = [(KeyKind.POLLED_CALL, result.conversation, entry.action) for entry in cycle]
    log.add(finding, result.time, [(KeyKind.ANY_LOOP,), key], withdraw_keys=polling_keys)


def _report_repeated_call(log: FindingLog, result: LatestResult) -> None:
    entry = result.entry
    key = (KeyKind.REPEATED_CALL, result.conversation, entry.action)
    if log.first_open(key, (KeyKind.LOOP, result.conversation)):
        return
    finding = Finding(
        kind="loop",
        class_="advice",
        step=result.step,
        tool=entry.name,
        guess=True,
        message=f"{entry.text} returned the same result {result.loop_count} times, with other work in between",
        evidence=shorten(result.text, 1000),
        signature=finding_signature("loop", None, "between"),
    )
    log.add(finding, result.time, [key], withdraw_keys=[key, (KeyKind.POLLED_CALL, result.conversation, entry.action)])


def _count_actions(cycle: list[LoopEntry]) -> int:
    return len({entry.action for entry in cycle})


def _cycle_signature(cycle: list[LoopEntry]) -> str:
    return finding_signature("loop", None, " ".join(sorted({entry.name for entry in cycle})))


class DialogueLoops:
    """Finds loops between modules that answer each other in text, whether or not they share a conversation."""

    def __init__(self, log: FindingLog) -> None:
        self._log = log
        self._history = LoopHistory()
        self._drafts: dict[str, LoopHistory] = {}  # by module, its long responses to another module

    def on_response(self, step: Step, facts: StepFacts) -> None:
        entry = _response_entry(step, facts)
        module = entry.action
        previous = self._history.entries[-1] if self._history.entries else None
        self._history = self._history.extended(entry, facts.loop_count)
        cycle = self._history.find_cycle(facts.loop_count)

        if previous and previous.action != module and facts.quotes_the_last and len(step.text) >= _MIN_DRAFT_CHARS:
            # A reviewer may reword its objection each time, while the writer goes back and forth between drafts.
            drafts = self._drafts.get(module, LoopHistory()).extended(entry, facts.loop_count)
            self._drafts[module] = drafts
            draft_cycle = drafts.find_cycle(facts.loop_count)
            if not cycle and len(draft_cycle) > 1:
                cycle = [*draft_cycle, previous]

        if _count_actions(cycle) > 1:
            self._report(step, cycle, facts.loop_count)
        elif self._history.since_new == 0:
            self._log.recover((KeyKind.MODULE_RESPONSE, module), step.id)

    def _report(self, step: Step, cycle: list[LoopEntry], loop_count: int) -> None:
        dialogue_keys = [(KeyKind.DIALOGUE, entry.action) for entry in cycle]
        if self._log.first_open(*dialogue_keys):
            return
        names = list(dict.fromkeys(entry.name for entry in cycle))
        finding = Finding(
            kind="loop",
            class_="strategy",
            step=step.id,
            guess=True,
            message=f"{format_list(names)} took turns, and came back to the same point {loop_count} times",
            evidence="\n".join(f"{entry.name}: {entry.text}" for entry in cycle[:6]),
            signature=_cycle_signature(cycle),
        )
        # Only a new response from a module that was repeating itself ends the loop.
        repeating = {entry.action for entry in cycle if _count_repeats(entry, self._history.entries) > 1}
        response_keys = [(KeyKind.MODULE_RESPONSE, module) for module in repeating]
        self._log.add(finding, step.started_at, [(KeyKind.ANY_LOOP,), *dialogue_keys, *response_keys])


def _response_entry(step: Step, facts: StepFacts) -> LoopEntry:
    outcome = short_hash("".join(step.text.split()))
    # The same response to a new input is not a repeat. An input that quotes the last response does not count as new.
    if not facts.quotes_the_last:
        outcome += facts.heard
    name = step.module or f"“{facts.title or 'no prompt'}”"
    return LoopEntry(step.module or step.version or "", outcome, name, shorten(step.text, 200))


def _count_repeats(entry: LoopEntry, entries: tuple[LoopEntry, ...]) -> int:
    return len([other for other in entries if entry.repeats(other)])
