"""Judges a command's replay that was allowed to go live."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.analysis.wording import error_text
from playhead.replay.cleaning import as_recorded_now
from playhead.replay.judging.agreement import RunComparator
from playhead.replay.judging.conversations import conversations_of, has_spoken, paired
from playhead.replay.judging.deeds import deeds_of, matched
from playhead.replay.judging.live import figures_of, with_agreement
from playhead.replay.live.rewriting import Rewriter
from playhead.replay.plan import RECORDED, ReplayOptions
from playhead.replay.recordings import ended_run, paid_run
from playhead.replay.report import Fate, ReplayReport
from playhead.schemas.config import Config, Rules
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run
from playhead.wire.apis import api_of, carries_a_prompt
from playhead.wire.errors import is_retryable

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
        pairs = paired(conversations_of(owed), conversations_of(replayed.steps))
        return with_agreement(report, yardstick, pairs, problem)

    def _by_deeds(self, report: ReplayReport, recorded: Run, source: Recording, recording: Recording) -> ReplayReport:
        yardstick = self._yardstick(recorded)
        played = {step.n for step in report.steps if step.source == "tape"}  # those are the recorded ones
        ours = [deed for deed in deeds_of(source, self.ignores) if deed.step.n not in played]
        theirs = [deed for deed in deeds_of(recording, self.ignores) if deed.step.mocked or not deed.step.replayed]
        pairs = matched(ours, theirs, yardstick)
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
            *(yardstick.changed(deed.name, deed.arguments, is_new) for deed, is_new in unpaired),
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
