"""Folds a run's score events into its current scores and its verdict. The events may arrive in any order."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import asdict, replace

from playhead.analysis.digests import finding_signature
from playhead.analysis.findings.summary import is_stop
from playhead.analysis.formatting import format_score, format_score_name
from playhead.schemas.events import Scored, ScoreRemoved, get_author
from playhead.schemas.exchange import Event
from playhead.schemas.runs import Finding, Score


class _ScoreKey(NamedTuple):
    """What identifies a score. An evaluator has one score for a run, whichever step it points to."""

    name: str
    source: str
    step: str | None


class _LatestEvent(NamedTuple):
    """The last word on one score."""

    order: tuple[datetime, str]  # the event's time and id
    score: Score | None  # None if it was removed


class RunScores:
    """The scores of one run."""

    def __init__(self) -> None:
        self._latest: dict[_ScoreKey, _LatestEvent] = {}

    def on_event(self, event: Event) -> None:
        """Take an event. Only a score, or the removal of one, changes anything."""
        if scored := Scored.from_event(event):
            self._update(scored, event, Score(**asdict(scored), time=event.time, by=get_author(event)))
        elif removed := ScoreRemoved.from_event(event):
            self._update(removed, event, None)

    def _update(self, subject: Scored | ScoreRemoved, event: Event, score: Score | None) -> None:
        step = subject.step if subject.source == "person" else None
        key = _ScoreKey(subject.name, subject.source, step)
        order = (event.time, event.id)
        if key not in self._latest or self._latest[key].order < order:
            self._latest[key] = _LatestEvent(order, score)

    def current(self) -> list[Score]:
        """List the scores in the order in which they were given, and mark those that a person has overruled."""
        events = sorted(self._latest.values(), key=lambda latest: latest.order)
        scores = [latest.score for latest in events if latest.score]
        decided_by_person = {
            score.name for score in scores if score.source == "person" and not score.step and score.ok is not None
        }
        for position, score in enumerate(scores):
            if score.source != "person" and score.name in decided_by_person:
                scores[position] = replace(score, overruled=True)
        return scores

    @property
    def passed(self) -> bool | None:
        """Whether the run passed, or None if no score says. One step that passed says nothing about the run."""
        scores = self.current()
        if _failures(scores):
            return False
        if any(score.ok and not score.overruled and not score.is_of_one_step for score in scores):
            return True
        return None

    @property
    def failures(self) -> list[Score]:
        """The failing scores that count."""
        return _failures(self.current())


def _failures(scores: Iterable[Score]) -> list[Score]:
    return [score for score in scores if score.ok is False and not score.overruled]


def failed_score_finding(score: Score, step: str | None) -> Finding:
    """Describe a failing score. `step` is the step of the run that the score names, if there is one."""
    subject = "the step" if step and score.is_of_one_step else "the run"
    return Finding(
        kind="failed_score",
        class_="strategy",
        step=step,
        score=score.name,
        guess=score.unsure,
        message=f"{subject} was scored as {format_score(score)}",
        evidence="\n".join(filter(None, (score.note, *score.quotes))),
        signature=finding_signature("failed_score", score.name, ""),
    )


def quotes_a_note(cause: Finding) -> bool:
    """Whether a cause's message may quote a person or a judge, and so says nothing of other runs with its signature."""
    return cause.kind == "failed_score" or is_stop(cause)


def format_group_title(cause: Finding) -> str:
    """Name the group of runs that have this cause's signature, without quoting the note of any one of them."""
    if not quotes_a_note(cause):
        return cause.message
    if is_stop(cause):
        return "stopped by a person"
    if cause.tool and cause.step:
        return f"scored as failed, at a call of {cause.tool}"
    if cause.tool:
        return f"scored as failed, for lack of a call of {cause.tool}"
    if cause.score and cause.signature == finding_signature("failed_score", cause.score, ""):
        return "scored as failed" + format_score_name(cause.score)
    return "scored as failed"
