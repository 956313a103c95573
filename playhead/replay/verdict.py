"""Judges a command's replay that was allowed to go live.

The last word on a command's replay: `same` stands only if nothing was blocked, swapped or left unchecked.

Judges an offline replay by the requests that the command made.

Judges a replay that went live: by its calls, or by its text.

Finds two tools with side effects that ran one after the other, and were asked for the other way round.
"""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import counted, error_text, listed
from playhead.formats.recording import Recording
from playhead.replay.comparator import (
    Conversation,
    ConversationPair,
    RunComparator,
    deeds_of,
    has_spoken,
    pair_conversations,
    pair_executed_calls,
)
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.misses import Miss, summarize_miss
from playhead.replay.options import RECORDED, ReplayOptions
from playhead.replay.player import Player
from playhead.replay.recordings import as_recorded_now, ended_run, paid_run
from playhead.replay.report import Divergence, Fate, PlayedStep, ReplayReport, RunFigures, Verdict
from playhead.replay.swap import Rewriter
from playhead.replay.unrecorded_tools import has_side_effects
from playhead.schemas import headers as own_headers
from playhead.schemas.apis import converses
from playhead.schemas.events import Exited
from playhead.schemas.exchange import HOOK, REDACTED, Exchange, header
from playhead.schemas.runs import Run, Step
from playhead.schemas.settings import Config, Rules
from playhead.session.session import SessionResult
from playhead.wire.errors import is_retryable
from playhead.wire.mcp import RpcKind
from playhead.wire.providers.registry import api_of, carries_a_prompt

_STARTED_TOGETHER = timedelta(seconds=0.2)
_MOST_COMPARED = 20  # for each call; a swap shows among its nearest neighbours


class ReorderedCalls(NamedTuple):
    first: RecordedCall  # in the recording
    second: RecordedCall
    is_certain: bool  # or they may have been parallel, and only happened not to overlap

    def __str__(self) -> str:
        first, second = (f"{min(take.names)} (step {take.n})" for take in (self.first, self.second))
        return f"{second} now comes before {first}, and both have side effects"


def swaps_in(
    played: Sequence[RecordedCall], recorded: Sequence[RecordedCall], rules: Rules
) -> Iterator[ReorderedCalls]:
    """`played` is in the order of the replay."""
    overlapping = _overlapping([take for take in recorded if take.is_work and not take.outer_call])
    earlier: list[RecordedCall] = []  # by their start in the recording
    for take in played:
        if not (take.is_work and any(has_side_effects(name, rules) for name in take.names)):
            continue
        after_it = bisect.bisect_left(earlier, take.ended_at, key=_start)
        for other in earlier[after_it : after_it + _MOST_COMPARED]:
            if swap := _swap(take, other, is_parallel=take in overlapping or other in overlapping):
                yield swap
        bisect.insort(earlier, take, key=_start)


def _swap(first: RecordedCall, second: RecordedCall, is_parallel: bool) -> ReorderedCalls | None:
    threads = {header(take.exchange.request.headers, own_headers.THREAD) for take in (first, second)}
    replayed_threads = {first.replayed_thread, second.replayed_thread}
    has_threads = None not in threads | replayed_threads
    if has_threads and len(threads) == len(replayed_threads) == 1:
        return ReorderedCalls(first, second, is_certain=True)
    askers = {take.step.parent if take.step else None for take in (first, second)}
    are_of_two_agents = len(askers) == 2 and None not in askers
    if is_parallel or are_of_two_agents:
        return None
    if not has_threads:
        return ReorderedCalls(first, second, is_certain=True)
    are_of_one_turn = None not in askers
    if are_of_one_turn and _start(second) - _start(first) < _STARTED_TOGETHER:  # a framework ran them side by side
        return None
    return ReorderedCalls(first, second, is_certain=False)


def _overlapping(takes: Sequence[RecordedCall]) -> set[RecordedCall]:
    """The calls during which another was in flight. A tool may begin before the stream that asks for it has closed."""
    found: set[RecordedCall] = set()
    longest: RecordedCall | None = None  # of those so far, the one that ends last
    for take in sorted(takes, key=_start):
        is_its_asker = longest and take.step and take.step.parent == longest.exchange.id
        if longest and _start(take) < longest.ended_at and not is_its_asker:
            found |= {take, longest}
        if not longest or is_its_asker or take.ended_at > longest.ended_at:
            longest = take
    return found


def _start(take: RecordedCall) -> datetime:
    return take.exchange.started_at


def with_agreement(
    report: ReplayReport,
    yardstick: RunComparator,
    pairs: Sequence[tuple[Conversation, Conversation]],
    problem: str | None,
) -> ReplayReport:
    """`report` has both texts. `problem` is why nothing can be concluded, if that is so."""
    agreement = yardstick.measure([ConversationPair(old[: len(new)] if problem else old, new) for old, new in pairs])
    is_changed = not yardstick.texts_match(report.recorded_text, report.text)
    verdict: Verdict = "inconclusive" if problem else "different" if agreement.divergence else "same"
    what = "same calls, answer changed" if is_changed else "same calls, same answer"
    what = "the same answer" if yardstick.basis == "text" else what
    reason = (
        _parting(agreement.divergence) if agreement.divergence else f"{what} ({counted(agreement.turns, 'live turn')})"
    )
    return replace(
        report,
        verdict=verdict,
        basis=yardstick.basis,
        reason=problem or reason,
        answer_changed=is_changed,
        turns=agreement.turns,
        turns_agreed=agreement.agreed,
        divergence=agreement.divergence,
        changed_calls=agreement.changed_calls,
    )


def _parting(divergence: Divergence) -> str:
    place = f"at step {divergence.step}" if divergence.step else "past the recorded turns"
    return f"{place} the replay has {divergence.received}, and the recording {divergence.recorded}"


def figures_of(steps: Iterable[Step]) -> RunFigures:
    """The calls and their time are those of the conversations. Tokens and cost count all that is billed."""
    answered = [step for step in steps if not step.error]
    calls = [step for step in answered if converses(step.api)]
    billed = [step for step in answered if step.is_billed]

    def total(values: Iterable[Any]) -> Any:
        return None if None in (known := list(values)) else sum(known)

    return RunFigures(
        len(calls),
        total(step.usage.input_tokens for step in billed),
        total(step.usage.output_tokens for step in billed if step.api != "openai-embeddings"),
        total(step.cost_usd for step in billed),
        total(step.latency_ms for step in calls),
    )


def judge(
    recording: Recording,
    player: Player,
    yardstick: RunComparator,
    outcome: SessionResult,
    run: str | None,
    is_in_touch: bool,
) -> ReplayReport:
    """`is_in_touch` is whether a model call came. What is past the recorded end, as a test's teardown, is not owed."""
    takes, played, misses = player.takes, player.played, player.misses
    exited = Exited.among(recording.events)
    end = max((event.time for event in recording.events if Exited.of(event)), default=None)
    takes = [take for take in takes if not end or take.exchange.started_at <= end]
    recorded_code = exited.code if exited else None
    is_bare = not any(take.is_work for take in takes)  # all that the command did was to look at a server
    takes = [
        one for one in takes if one.is_work or (is_bare and one.step and one.rpc and one.rpc.role is RpcKind.SETUP)
    ]
    spared = {take: None for take in takes if not take.used and take.is_spared}
    owed, takes = set(takes), [take for take in takes if take not in spared]
    played = [take for take in played if take in owed]
    unused = [take.n for take in takes if not take.used]
    is_around = (has_model_calls(takes) or len(unused) == len(takes)) and not is_in_touch
    problem = upset(misses, outcome) or _problem(len(takes), unused, outcome, recorded_code, is_around)
    ending = "" if recorded_code is None else f", and the command exited with {outcome.exit_code} as recorded"
    if recorded_code is None and outcome.exit_code:
        ending = f"; the command exited with {outcome.exit_code}, and the recording has no exit code to compare"
    text, recorded_text = (yardstick.final_answer(one.step for one in side if one.step) for side in (played, takes))
    return ReplayReport(
        verdict="different" if problem else "same",
        reason=problem or f"{len(takes)} of {len(takes)} recorded calls were asked for again{ending}",
        run=run,
        replay_of=recording.run,
        exit_code=outcome.exit_code,
        recorded_exit_code=recorded_code,
        text=text,
        recorded_text=recorded_text,
        answer_changed=text != recorded_text,
        recorded=len(takes),
        unused=len(unused),
        unused_steps=unused,
        spared_steps=[take.n for take in spared],
        redacted_steps=sorted(take.n for take in played if _is_redacted(take.exchange)),
        uncompared_steps=sorted(take.n for take in played if take.doubt and take.exchange.request.method == HOOK),
        misses=misses,
        steps=[PlayedStep.of(take.step) for take in played if take.step],
    )


def _is_redacted(exchange: Exchange) -> bool:
    """A model call's ?key= is beyond doubt a credential. Another service's may have been what was asked for."""
    return exchange.redacted or (REDACTED in exchange.request.path and not api_of(exchange.request))


def upset(misses: list[Miss], outcome: SessionResult) -> str | None:
    """What Playhead itself had to refuse, if anything."""
    if misses:
        return summarize_miss(misses[0]) + (f" ({len(misses)} misses in all)" if len(misses) > 1 else "")
    if outcome.complaints:
        return outcome.complaints[0]
    if outcome.refused:
        return f"the proxy refused {outcome.refused} of the command's calls, which the tape cannot have"
    return None


def has_model_calls(takes: Sequence[RecordedCall]) -> bool:
    return any(take.step and take.step.api and not take.is_spared for take in takes)


def _problem(
    total: int, unused: list[int], outcome: SessionResult, recorded_code: int | None, is_around: bool
) -> str | None:
    if is_around:
        failed = f"exited with {outcome.exit_code} before its first call, or " if outcome.exit_code else ""
        return (
            f"the replay saw no {'model ' * (len(unused) < total)}call of the {total} recorded: "
            f"the command {failed}may have gone around the proxy, with a hard-coded base_url"
        )
    if unused:
        steps = ", ".join(map(str, unused[:10])) + ", …" * (len(unused) > 10)
        return f"{len(unused)} of {total} recorded calls were never asked for (step {steps})"
    if recorded_code is not None and outcome.exit_code != recorded_code:
        return f"the command exited with {outcome.exit_code}, but with {recorded_code} in the recording"
    return None


_MOST_HOSTS = 3
_GUESSED = "it was not asked for, and only its timing says that it came from inside a tool which the tape answered for"
_ACCEPT = "To accept that, add --allow-unverified, or allow_unverified in a suite or a mark"


def with_doubts(report: ReplayReport, player: Player, rules: Rules, accepts_them: bool) -> ReplayReport:
    doubts = {take.n: take.doubt for take in player.played if take.doubt}
    spared = set(report.spared_steps)
    doubts |= {
        take.n: _GUESSED for take in player.takes if take.n in spared and not take.used and not take.is_certainly_spared
    }
    swaps = list(swaps_in(player.played, player.takes, rules))
    doubts |= {swap.first.n: f"{swap}, but they ran in different threads" for swap in swaps if not swap.is_certain}
    report = replace(report, unverified_steps=sorted(doubts))
    if report.verdict != "same":
        return report
    if swap := next((swap for swap in swaps if swap.is_certain), None):
        return replace(report, verdict="different", reason=str(swap))
    if not doubts:
        return report
    step = min(doubts)
    reason = f"step {step} could not be verified: {doubts[step]}"
    if accepts_them:
        return replace(report, notes=[*report.notes, reason])
    return replace(report, verdict="inconclusive", reason=f"{reason}. {_ACCEPT}")


def with_blocked_hosts(report: ReplayReport, hosts: Sequence[str]) -> ReplayReport:
    """What follows from a blocked connection, such as a miss, comes second."""
    if not hosts:
        return report
    reason = (
        f"the command tried to reach {listed(hosts[:_MOST_HOSTS])}, which an offline replay blocks. Record the tool or "
        f"the client that does so, or add --allow-network {hosts[0]} (allow_network in a suite or a mark)"
    )
    if report.verdict == "different":
        return replace(report, reason=reason, blocked_hosts=list(hosts), notes=[report.reason, *report.notes])
    return replace(report, verdict="inconclusive", reason=reason, blocked_hosts=list(hosts))


_NOT_THE_AGENTS = (401, 402, 403, 404)
_NOT_LIVE = "the tape could answer every call, and nothing went live"
_UNTRIED = "no call that the change is for went live, so it was not tried. Add --live-from 1."


@dataclass(frozen=True)
class ForkJudge:
    source: Recording
    plan: ReplayOptions
    config: Config
    ignores: Sequence[re.Pattern[str]]

    def judge(self, report: ReplayReport, recording: Recording, rewriter: Rewriter) -> ReplayReport:
        """`report` is the offline one, with each step's source."""
        replayed = ended_run(recording, self.config)
        if not len(self.source):
            problem = self._failed_upstream(replayed, None)
            return replace(report, verdict="inconclusive", reason=problem) if problem else report
        source = as_recorded_now(self.source, self.config.redact)
        recorded, live = paid_run(source, self.config), {step.kind for step in report.steps if step.source == "live"}
        problem = self._failed_upstream(replayed, recorded)
        if self.plan.edits and not problem:
            unfound = (f"--replace found '{old}' in no live request" for old in rewriter.unfound())
            problem = next(unfound, None) if rewriter.has_edited else _UNTRIED
        if live:
            report = self._by_calls(report, recorded, replayed, problem)
            report = report if problem else self._by_deeds(report, recorded, source, recording)
        elif problem:
            report = replace(report, verdict="inconclusive", reason=problem)
        elif self.plan.model not in (None, RECORDED) and report.verdict == "same":
            reason = f"{_NOT_LIVE}, so {self.plan.model} was never asked. Add --live-from 1."
            report = replace(report, verdict="inconclusive", reason=reason)
        else:
            report = replace(report, notes=[*report.notes, _NOT_LIVE])
        others = (call for call, _ in recording.calls() if not call.replayed and not api_of(call.request))
        if self.plan.model and (other := next((call for call in others if carries_a_prompt(call.request)), None)):
            note = f"{other.request.path[:100]} is not swapped, so its text went to '{other.upstream}'"
            report = replace(report, notes=[*report.notes, note])
        cause, message = (None, None) if problem else _fate_of(recorded, replayed)
        return replace(report, cause=cause, cause_message=message)

    def _yardstick(self, recorded: Run) -> RunComparator:
        return RunComparator(recorded.steps, self.ignores, self.config.rules or Rules())

    def _by_calls(self, report: ReplayReport, recorded: Run, replayed: Run, problem: str | None) -> ReplayReport:
        yardstick, played = self._yardstick(recorded), {step.n for step in report.steps if step.source == "tape"}
        spared = set(report.spared_steps)
        owed = [step for step in recorded.steps if step.n not in spared]
        report = replace(
            report,
            text=yardstick.final_answer(replayed.steps),
            recorded_text=yardstick.final_answer(owed),
            before=figures_of(step for step in owed if step.n not in played),
            after=figures_of(step for step in replayed.steps if not step.replayed),
            unused=0,
            unused_steps=[],
        )
        pairs = pair_conversations(owed, replayed.steps)
        return with_agreement(report, yardstick, pairs, problem)

    def _by_deeds(self, report: ReplayReport, recorded: Run, source: Recording, recording: Recording) -> ReplayReport:
        yardstick = self._yardstick(recorded)
        played = {step.n for step in report.steps if step.source == "tape"}  # those are the recorded ones
        ours = [deed for deed in deeds_of(source, self.ignores) if deed.step.n not in played]
        theirs = [deed for deed in deeds_of(recording, self.ignores) if deed.step.mocked or not deed.step.replayed]
        found = pair_executed_calls(ours, theirs, yardstick)
        pairs = [*((one, None) for one in found.removed), *((None, one) for one in found.added)]
        told = {call.tool for call in report.changed_calls}
        unpaired = [
            (deed, deed is new)
            for old, new in pairs
            if not (old and new) and (deed := old or new) and deed.name not in told
        ]
        if not unpaired:
            return report
        changed = [
            *report.changed_calls,
            *(
                yardstick.describe_change("added" if is_new else "removed", deed.name, deed.arguments)
                for deed, is_new in unpaired
            ),
        ]
        deed, is_new = max(unpaired, key=lambda one: one[1])
        reason = f"the agent called {deed}, which the recording has not" if is_new else f"the agent never called {deed}"
        return replace(
            report,
            verdict="different",
            reason=report.reason if report.divergence else reason,
            changed_calls=sorted(changed, key=lambda call: not call.side_effects),
        )

    def _failed_upstream(self, run: Run, recorded: Run | None) -> str | None:
        """A live upstream that failed for good, in a way that says nothing of the agent."""
        known = {finding.signature for finding in recorded.findings} if recorded else set()
        over = {step.retry_of for step in run.steps} | {finding.step for finding in run.findings if finding.recovered}
        again = {finding.step for finding in run.findings if finding.signature in known}
        for step in run.steps:
            if step.replayed or not step.error or step.cancelled or step.id in over:
                continue
            status, is_swapped = step.status or 0, self.plan.model not in (None, RECORDED)
            is_lasting = status >= 400 and not is_retryable(status)
            is_outside = not is_lasting or (step.id not in again and (is_swapped or status in _NOT_THE_AGENTS))
            if (step.api and is_outside) or (status == 502 and "has no live address" in step.error.message):
                return f"the live call to '{step.upstream}' failed: {error_text(step.status, step.error.message)}"
        return None


def _fate_of(recorded: Run, replayed: Run) -> tuple[Fate | None, str | None]:
    """With the message of the failure in question. A score is a person's, which no replay can give again."""
    old, new = recorded.cause, replayed.cause
    standing = [finding for finding in replayed.findings if not finding.recovered]
    is_back = old is not None and any((one.signature, one.kind) == (old.signature, old.kind) for one in standing)
    # A run that came through `serve` has no exit code, so it may have died of its failure too.
    if replayed.status == "failed" != recorded.status and not (is_back and recorded.exit_code is None):
        fresh = (
            one.message for one in standing if one.class_ != "advice" and not (old and one.signature == old.signature)
        )
        return "new", next(fresh, f"it exited with {replayed.exit_code}")
    if old and is_back:
        return "reproduced", old.message
    if new:
        return "new", new.message
    last = max(filter(has_spoken, replayed.steps), key=lambda step: step.ended_at, default=None)
    is_mute = last is not None and not (last.text.strip() or last.tool_calls)  # it only never got as far
    return ("gone", old.message) if old and old.kind != "failed_score" and not is_mute else (None, None)
