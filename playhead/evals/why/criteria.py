"""Decides whether a replay of a failed run passes, by the same standard that failed the run."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from playhead.analysis.findings.scores import RunScores
from playhead.analysis.formatting import format_list, shorten
from playhead.evals.compare_checks import RunChecker
from playhead.evals.scorers import Sample, ScoreResult
from playhead.formats.recording import Recording
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Exited, Started
from playhead.schemas.runs import Score
from playhead.schemas.settings import Config

_HOW_TO_SCORE = (
    "Add --check CMD, a command that reads the answer on stdin and exits with 0 for a pass or 1 for a failure, "
    "or name an evaluator from the settings with --evaluator NAME."
)


@dataclass(frozen=True)
class PassCriteria:
    """What a replay must do to pass. It must meet all of the criteria."""

    check: Sequence[str] = ()
    evaluators: Sequence[str] = ()
    needs_clean_exit: bool = False
    """Whether the agent's command must exit with 0."""

    def describe(self) -> str:
        """Name the criteria, as in `the check and the evaluator polite`."""
        names = [f"the evaluator {name}" for name in self.evaluators]
        if self.check:
            names.insert(0, "the check")
        if self.needs_clean_exit:
            names.append("the command's exit code")
        return format_list(names)

    async def score(self, checker: RunChecker, sample: Sample, source: Recording, replay_id: str | None) -> ScoreResult:
        """Score `source` or a replay of it. The scores are stored with the run `replay_id`, if it is given."""
        exit_code = sample.run.exit_code if sample.run else None
        if self.needs_clean_exit and exit_code:
            result = ScoreResult.failed(f"the command exited with {exit_code}")
        else:
            result = await checker.check(_with_trial_task(sample, source), source.run, replay_id)
        if self.check or self.needs_clean_exit:  # the evaluators have stored their own scores
            checker.record_score(replay_id, result.as_scored("check", "check"))
        return result


def _with_trial_task(sample: Sample, source: Recording) -> Sample:
    """Give a sample the task of an experiment's trial, which is what the experiment's check expects."""
    started = Started.find_latest(source.events)
    if not started or "PLAYHEAD_TASK" not in started.trial:
        return sample
    return dataclasses.replace(sample, task=started.trial["PLAYHEAD_TASK"])


def choose_criteria(
    failed: Recording, config: Config, check: Sequence[str], evaluators: Sequence[str], has_command: bool
) -> PassCriteria:
    """Return the criteria that the user named, or else the evaluators that failed the run.

    If the run's command failed and the replays run a command too, its exit code also counts. Raises PlayheadError if
    there is nothing to score a replay with.
    """
    exited = Exited.find_latest(failed.events)
    has_crashed = bool(exited and exited.code)
    failures = _failing_scores(failed)
    if not check and not evaluators:
        evaluators = list(dict.fromkeys(score.name for score in failures if score.name in config.evaluators))

    criteria = PassCriteria(tuple(check), tuple(evaluators), needs_clean_exit=has_crashed and has_command)
    if criteria == PassCriteria():
        raise PlayheadError(f"there is nothing to score the replays with: {_explain_lack(failures, has_crashed)}")
    return criteria


def _failing_scores(recording: Recording) -> list[Score]:
    scores = RunScores()
    for event in recording.events:
        scores.on_event(event)
    return scores.failures


def _explain_lack(failures: Sequence[Score], has_crashed: bool) -> str:
    """Say why what failed the run cannot score its replays, and what to do."""
    if has_crashed:
        return f"the run's command failed. To score by its exit code, give the command after --. Or: {_HOW_TO_SCORE}"
    if not failures:
        return f"no evaluator has failed this run. {_HOW_TO_SCORE}"
    score = failures[-1]
    if score.source == "check":
        return "a check failed this run, and the run does not keep its command. Give that command with --check CMD."
    if score.source == "evaluator":
        return (
            f"the evaluator '{shorten(score.name, 100)}' failed this run, but is not in the settings. {_HOW_TO_SCORE}"
        )
    return f"a person failed this run, and no evaluator did. {_HOW_TO_SCORE}"
