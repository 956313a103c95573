"""Turns the facts of a replay into its report. It does no I/O.

A false `same` is the worst mistake that Playhead can make. So each check here looks for an objection, and a replay is
`same` only if no check finds one.

An offline replay is judged by the requests that its command made. A replay that went live is judged by what the model
did in each turn and, under a command, by the calls that the agent really made.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from playhead.analysis.formatting import format_count, format_list
from playhead.replay.advice import TEST_RUNNERS, ReplayCaller, spell_allow_unverified, spell_option
from playhead.replay.answers import Dialogues, find_changed_answers, split_user_turns
from playhead.replay.comparator import (
    Agreement,
    ConversationPair,
    RunComparator,
    pair_conversations,
    pair_executed_calls,
    side_effects_first,
    sum_figures,
)
from playhead.replay.failures import CauseChange, find_cause, find_upstream_failure
from playhead.replay.matching.misses import abbreviate, distinct_misses, summarize_miss
from playhead.replay.matching.unmatched_paths import describe_unmatched_path
from playhead.replay.report import (
    VERDICTS,
    Basis,
    ChangedAnswer,
    Divergence,
    PlayedStep,
    ReplayReport,
    RunFigures,
)
from playhead.replay.result import CommandReplayResult, EngineReplayResult, ForkFacts, OriginalRun, ReplayResult
from playhead.replay.usage import TapeUsage
from playhead.schemas.outcome import Outcome
from playhead.wire.providers.registry import is_conversational

_MAX_LISTED_HOSTS = 3
_MAX_LISTED_STEPS = 10
_NOTHING_WENT_LIVE = "the tape answered every call, so nothing went live"


class _Objection(NamedTuple):
    """A reason why a replay is not the same."""

    outcome: Outcome
    reason: str


def _different(reason: str) -> _Objection:
    return _Objection(Outcome.FAILED, reason)


def _inconclusive(reason: str) -> _Objection:
    return _Objection(Outcome.INCONCLUSIVE, reason)


@dataclass(frozen=True, kw_only=True)
class _Comparison:
    """How a replay compares with its recording."""

    objection: _Objection | None
    summary: str
    """The reason to give if there is no objection."""
    basis: Basis
    text: str
    recorded_text: str
    answer_changed: bool
    agreement: Agreement
    changed_answers: list[ChangedAnswer] = field(default_factory=list)
    before: RunFigures | None = None
    after: RunFigures | None = None


class _CommandJudgement(NamedTuple):
    """The comparison for a replay under a command, with the notes and the cause that only a fork has."""

    comparison: _Comparison
    notes: Sequence[str] = ()
    cause: CauseChange = CauseChange()


def verdict(result: ReplayResult) -> ReplayReport:
    """Decide whether a replay did the same as its recording, and write its report."""
    report = _judge_engine(result) if isinstance(result, EngineReplayResult) else _judge_command(result)
    if result.simulation and result.simulation.failure:  # whatever the agent did after that was no fair test
        reason = result.simulation.failure
        return msgspec.structs.replace(report, verdict="inconclusive", reason=reason, cause=None, cause_message=None)
    return report


def _build_report(
    result: ReplayResult,
    comparison: _Comparison,
    objection: _Objection | None,
    notes: list[str],
    recorded_count: int,
) -> ReplayReport:
    """Fill in the fields that every replay has."""
    outcome, reason = objection or (Outcome.PASSED, comparison.summary)
    return ReplayReport(
        verdict=VERDICTS[outcome],
        basis=comparison.basis,
        reason=reason,
        run=result.recording.run if result.is_stored else None,
        replay_of=result.replay_of,
        model=result.options.model,
        text=comparison.text,
        recorded_text=comparison.recorded_text,
        answer_changed=comparison.answer_changed,
        answers=result.dialogues.received.answers,
        changed_answers=comparison.changed_answers,
        recorded=recorded_count,
        steps=result.steps,
        turns=comparison.agreement.turns,
        turns_agreed=comparison.agreement.agreed,
        divergence=comparison.agreement.divergence,
        changed_calls=comparison.agreement.changed_calls,
        before=comparison.before,
        after=comparison.after,
        changes=result.changes,
        unfired_mocks=result.unfired_mocks,
        ignored_by_default=result.ignored_by_default,
        notes=[*notes, *map(describe_unmatched_path, result.unmatched_paths)],
        simulated=result.is_simulated,
        simulation=result.simulation,
        lacks_tool_result=result.lacks_tool_result,
    )


def _judge_engine(result: EngineReplayResult) -> ReplayReport:
    obstacle = result.stop_reason
    if not obstacle and not result.went_live:
        obstacle = "no model was called, because no mock changed a result"

    taped = {step.n for step in result.steps if step.kind == "model" and step.source == "tape"}
    comparison = _compare_turns(
        result.comparator,
        result.conversations,
        answering_steps=result.final_conversation,
        dialogues=result.dialogues,
        obstacle=obstacle,
        before=sum_figures(
            step for step in result.recorded_steps if is_conversational(step.api) and step.n not in taped
        ),
        after=sum_figures(step for step in result.replayed_steps if not step.replayed),
    )

    notes = []
    if result.separate_conversations > 1:
        notes.append(
            f"the run has {result.separate_conversations} separate conversations, and each was judged on its recorded "
            "input, so a change in one did not reach the next. To see a change carry through, replay the run with "
            "your agent's command"
        )
    return _build_report(result, comparison, comparison.objection, notes + result.notes, result.recorded_turns)


def _compare_turns(
    comparator: RunComparator,
    conversations: Sequence[ConversationPair],
    *,
    answering_steps: ConversationPair,
    dialogues: Dialogues,
    obstacle: str | None,
    before: RunFigures,
    after: RunFigures,
) -> _Comparison:
    """Compare what the model did in each turn. `obstacle` is what kept the replay from being a fair test."""
    if obstacle:  # the turns that the replay never reached are not held against it
        conversations = [ConversationPair(recorded[: len(received)], received) for recorded, received in conversations]
    agreement = comparator.measure(conversations)

    objection = None
    if obstacle:
        objection = _inconclusive(obstacle)
    elif agreement.divergence:
        objection = _different(_describe_divergence(agreement.divergence))

    text = comparator.final_answer(answering_steps.received)
    recorded_text = comparator.final_answer(answering_steps.recorded)
    changed_answers = find_changed_answers(dialogues, comparator.texts_match, was_stopped=bool(obstacle))
    answer_changed = bool(changed_answers) or not comparator.texts_match(recorded_text, text)
    user_turns = max(len(split_user_turns(dialogue)) for dialogue in dialogues)
    summary = _describe_agreement(comparator.basis, answer_changed, len(changed_answers), user_turns)
    turn_count = format_count(agreement.turns, "live turn")
    return _Comparison(
        objection=objection,
        summary=f"{summary} ({turn_count})",
        basis=comparator.basis,
        text=text,
        recorded_text=recorded_text,
        answer_changed=answer_changed,
        agreement=agreement,
        changed_answers=changed_answers,
        before=before,
        after=after,
    )


def _describe_agreement(basis: Basis, answer_changed: bool, changed_count: int, user_turns: int) -> str:
    if not answer_changed:
        gave = "gave the same answers" if user_turns > 1 else "gave the same answer"
        return f"the model {gave}" if basis == "text" else f"the model made the same tool calls and {gave}"
    changed = "its answer changed"
    if user_turns > 1 and changed_count:
        changed = f"{changed_count} of its {user_turns} answers changed"
    return f"the model made the same tool calls, but {changed}"


def _describe_divergence(divergence: Divergence) -> str:
    where = f"at step {divergence.step}" if divergence.step else "after the last recorded turn"
    return f"{where}, the replay has {divergence.received} where the recording has {divergence.recorded}"


def _judge_command(result: CommandReplayResult) -> ReplayReport:
    usage = result.usage
    judgement = _judge_fork(result, result.fork) if result.fork else _CommandJudgement(_compare_requests(result))
    comparison = judgement.comparison
    notes = [*result.notes, *judgement.notes]

    objection = comparison.objection or _find_reordering(usage)
    if not objection and usage.doubts:
        if result.options.allow_unverified:
            notes.append(_describe_first_doubt(usage))
        else:
            option = spell_allow_unverified(result.options.caller)
            objection = _inconclusive(f"{_describe_first_doubt(usage)}. To accept that, add {option}")

    # A blocked connection is the first thing to fix, since a miss or a crash may only follow from it.
    if result.blocked_hosts:
        blocked = describe_blocked_hosts(result.blocked_hosts, result.options.caller)
        if objection and objection.outcome is Outcome.FAILED:
            notes.insert(0, objection.reason)
            objection = _different(blocked)
        else:
            objection = _inconclusive(blocked)

    # Once a replay is judged by its turns, it need not repeat the recorded calls.
    unused_steps = usage.unused_steps if comparison.basis == "requests" else []
    return msgspec.structs.replace(
        _build_report(result, comparison, objection, notes, usage.expected_count),
        cause=judgement.cause.status,
        cause_message=judgement.cause.message,
        exit_code=result.exit_code,
        recorded_exit_code=result.recorded_exit_code,
        unused=len(unused_steps),
        unused_steps=unused_steps,
        spared_steps=usage.spared_steps,
        redacted_steps=usage.redacted_steps,
        uncompared_steps=usage.uncompared_steps,
        unverified_steps=sorted(usage.doubts),
        blocked_hosts=result.blocked_hosts,
        misses=distinct_misses(result.misses),
        sandbox=result.sandbox,
        steps=_listed_steps(result),
    )


def _find_reordering(usage: TapeUsage) -> _Objection | None:
    return _different(usage.reordering) if usage.reordering else None


def _describe_first_doubt(usage: TapeUsage) -> str:
    step = min(usage.doubts)
    return f"step {step} could not be verified: {usage.doubts[step]}"


def _listed_steps(result: CommandReplayResult) -> list[PlayedStep]:
    """If the tape answered every call, list those that count for the verdict. Otherwise list all."""
    if all(step.source == "tape" for step in result.steps):
        return [PlayedStep.from_tape(step) for step in result.usage.played]
    return result.steps


def describe_blocked_hosts(hosts: Sequence[str], caller: ReplayCaller) -> str:
    """Say which hosts an offline replay kept its agent from reaching, and what to do."""
    agent = "the test" if caller in TEST_RUNNERS else "the command"
    return (
        f"{agent} tried to reach {format_list(hosts[:_MAX_LISTED_HOSTS])}, which an offline replay blocks. "
        f"Record the tool or the client that connects there, or add {spell_option(caller, 'allow_network', hosts[:1])}"
    )


def _compare_requests(result: CommandReplayResult) -> _Comparison:
    """Check that the command made every recorded call and no other, and that it exited as it had."""
    difference = _find_refusal(result) or _find_bypass(result) or _find_unused(result) or _find_other_exit(result)
    text = result.comparator.final_answer(result.usage.played)
    recorded_text = result.comparator.final_answer(result.usage.expected)
    return _Comparison(
        objection=_different(difference) if difference else None,
        summary=_summarize_requests(result),
        basis="requests",
        text=text,
        recorded_text=recorded_text,
        answer_changed=text != recorded_text,
        agreement=Agreement(turns=0, agreed=0, divergence=None, changed_calls=[]),
    )


def _summarize_requests(result: CommandReplayResult) -> str:
    count = result.usage.expected_count
    calls = "the one recorded call" if count == 1 else f"all {count} recorded calls"
    if result.recorded_exit_code is not None:
        return f"the agent made {calls} again, and exited with {result.exit_code} as before"
    if result.exit_code:
        return f"the agent made {calls} again. It exited with {result.exit_code}, and the recording has no exit code"
    return f"the agent made {calls} again"


def _find_refusal(result: CommandReplayResult) -> str | None:
    """Describe the first call that Playhead itself had to refuse."""
    misses = distinct_misses(result.misses)
    if len(misses) > 1:
        return f"{summarize_miss(misses[0])} ({len(misses)} misses in all)"
    if misses:
        return summarize_miss(misses[0])
    if result.complaints:
        return result.complaints[0]
    if result.refused_calls:
        return f"the proxy refused {result.refused_calls} of the command's calls, so the tape could not answer them"
    return None


def _find_bypass(result: CommandReplayResult) -> str | None:
    """Notice a command whose model calls never reached the proxy."""
    usage = result.usage
    made_no_call = len(usage.unused_steps) == usage.expected_count
    if _saw_model_call(result) or not (usage.expects_model_calls or made_no_call):
        return None
    missing = "call" if made_no_call else "model call"
    problem = f"the replay saw no {missing} of the {usage.expected_count} recorded"
    bypass = "may have bypassed the proxy with a hard-coded base_url"
    if result.exit_code:
        return f"{problem}. The command exited with {result.exit_code} before its first call, or it {bypass}"
    return f"{problem}. The command {bypass}"


def _saw_model_call(result: CommandReplayResult) -> bool:
    return any(step.kind == "model" for step in result.steps)


def _find_unused(result: CommandReplayResult) -> str | None:
    unused = result.usage.unused_steps
    if not unused:
        return None
    total = format_count(result.usage.expected_count, "recorded call")
    return f"the agent did not make {len(unused)} of {total} ({name_steps(unused)})"


def name_steps(numbers: Sequence[int]) -> str:
    """Name some steps, as in `step 2` or `steps 2, 5`."""
    noun = "step" if len(numbers) == 1 else "steps"
    return f"{noun} {', '.join(abbreviate(numbers, _MAX_LISTED_STEPS))}"


def _find_other_exit(result: CommandReplayResult) -> str | None:
    if result.recorded_exit_code in (None, result.exit_code):
        return None
    return f"the command exited with {result.exit_code}, but with {result.recorded_exit_code} in the recording"


def _judge_fork(result: CommandReplayResult, fork: ForkFacts) -> _CommandJudgement:
    """Judge a command's replay that was allowed to go live."""
    # An agent that was refused, or that never reached the proxy, has not tested the change.
    bypassed_proxy = result.usage.has_model_calls and not _saw_model_call(result)
    if _find_refusal(result) or bypassed_proxy or not result.steps:
        return _CommandJudgement(_compare_requests(result))

    obstacle = find_upstream_failure(result, fork)
    if not fork.original:
        return _CommandJudgement(_compare_requests_unless(obstacle, result))
    obstacle = obstacle or _find_untried_edit(result, fork)

    notes = []
    if result.went_live:
        comparison = _compare_live_fork(result, fork, fork.original, obstacle)
    else:
        comparison = _compare_requests_unless(obstacle, result)
        if result.options.swaps_model and not comparison.objection:
            never_asked = f"{_NOTHING_WENT_LIVE} and {result.options.model} was never asked"
            if result.options.caller == "command":
                never_asked += ". Add --live-from 1"
            comparison = replace(comparison, objection=_inconclusive(never_asked))
        elif not obstacle:
            notes.append(_NOTHING_WENT_LIVE)

    unswapped = fork.unswapped_call
    if result.options.model and unswapped:
        notes.append(f"{unswapped.request.path[:100]} is not swapped, so its text went to '{unswapped.upstream}'")
    cause = CauseChange() if obstacle else find_cause(fork.original.run, fork.replayed)
    return _CommandJudgement(comparison, notes, cause)


def _compare_requests_unless(obstacle: str | None, result: CommandReplayResult) -> _Comparison:
    """Compare the requests. An obstacle makes the replay inconclusive, even if they differ."""
    comparison = _compare_requests(result)
    if obstacle:
        return replace(comparison, objection=_inconclusive(obstacle))
    return comparison


def _compare_live_fork(
    result: CommandReplayResult, fork: ForkFacts, original: OriginalRun, obstacle: str | None
) -> _Comparison:
    """Compare the model's turns, and then the calls that the agent really made."""
    taped = {step.n for step in result.steps if step.source == "tape"}
    spared = set(result.usage.spared_steps)
    expected = [step for step in original.run.steps if step.n not in spared]
    replayed = list(fork.replayed.steps)
    comparison = _compare_turns(
        original.comparator,
        pair_conversations(expected, replayed),
        answering_steps=ConversationPair(expected, replayed),
        dialogues=result.dialogues,
        obstacle=obstacle,
        before=sum_figures(step for step in expected if step.n not in taped),
        after=sum_figures(step for step in replayed if not step.replayed),
    )
    if obstacle:
        return comparison

    # Calls that the tape answered are the recorded ones, so only the others need comparing.
    pairs = pair_executed_calls(
        [call for call in original.executed_calls if call.step.n not in taped],
        [call for call in fork.executed_calls if call.step.mocked or not call.step.replayed],
        original.comparator,
    )
    changed_calls = list(comparison.agreement.changed_calls)
    reported_tools = {call.tool for call in changed_calls}
    removed = [call for call in pairs.removed if call.name not in reported_tools]
    added = [call for call in pairs.added if call.name not in reported_tools]
    changed_calls += [original.comparator.describe_change("removed", call.name, call.arguments) for call in removed]
    changed_calls += [original.comparator.describe_change("added", call.name, call.arguments) for call in added]

    objection = comparison.objection
    if not objection and added:
        objection = _different(f"the agent called {added[0]}, which is not in the recording")
    if not objection and removed:
        objection = _different(f"the agent never called {removed[0]}")
    agreement = comparison.agreement._replace(changed_calls=side_effects_first(changed_calls))
    return replace(comparison, objection=objection, agreement=agreement)


def _find_untried_edit(result: CommandReplayResult, fork: ForkFacts) -> str | None:
    """Notice a `--system`, `--replace` or `--set` that changed no live request."""
    if not result.options.has_edits:
        return None
    if not fork.has_edited:
        return "the change was not tried, because no call that it applies to went live. Add --live-from 1"
    if fork.unfound_texts:
        return f"--replace found '{fork.unfound_texts[0]}' in no live request"
    return None
