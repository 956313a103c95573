"""Finds the runs that a person should review, and measures how often each evaluator agrees with people."""

from typing import Literal

from msgspec import Struct

from playhead.analysis.statistics import wilson_interval
from playhead.store.database import Database
from playhead.store.filters import RunFilter
from playhead.store.run_filters import finished_runs
from playhead.store.verdicts import EVALUATORS_VERDICT, PAIRED_VERDICTS, PERSONS_VERDICT, TERMS

Queue = Literal["open", "judged"]

_MAX_DISAGREEMENTS = 50

_IS_REVIEWED = f"id IN (SELECT run FROM scores_view WHERE {PERSONS_VERDICT})"
_IS_JUDGED = f"id IN (SELECT run FROM scores_view WHERE {EVALUATORS_VERDICT})"
_HAS_UNSURE_JUDGE = "id IN (SELECT run FROM scores_view WHERE source = 'evaluator' AND unsure)"


class QueuePosition(Struct, frozen=True):
    """One place in a review queue."""

    run: str | None
    """The run at that place, or None past the queue's end."""
    total: int


class Disagreement(Struct, frozen=True):
    """A run on which an evaluator and a person gave opposite verdicts."""

    run: str
    """The run's id."""
    evaluator_passed: bool
    """The evaluator's verdict."""


class EvaluatorAgreement(Struct, frozen=True):
    """How often one evaluator gives the same verdict as people."""

    name: str
    """The evaluator's name."""
    scored: int
    """The number of runs on which it gave a verdict."""
    unsure: int
    """How many of those verdicts it was unsure of."""
    compared: int
    """How many of those runs also have a person's verdict."""
    agreed: int
    """On how many of the compared runs the two verdicts are the same."""
    false_passes: int
    """The number of runs that it passed and a person failed."""
    false_failures: int
    """The number of runs that it failed and a person passed."""
    rate: float | None
    """`agreed` as a share of `compared`. Null if no run has both verdicts."""
    interval: tuple[float, float] | None
    """The 95% Wilson interval of `rate`."""
    disagreements: list[Disagreement]
    """The runs on which the verdicts differ, up to 50, most recently judged first."""


def find_run_to_review(database: Database, wanted: RunFilter, queue: Queue, position: int) -> QueuePosition:
    """Return the run at a position of a queue. Runs on which a judge is unsure come first, and then the newest.

    Both queues hold only finished runs on which no person has given a verdict. `open` has those with no verdict at
    all, or with an unsure one. `judged` has those that an evaluator has scored, for checking the evaluator.
    """
    where = finished_runs(wanted).add(f"NOT ({_IS_REVIEWED})")
    if queue == "judged":
        where.add(_IS_JUDGED)
    else:
        where.add(f"(passed IS NULL OR {_HAS_UNSURE_JUDGE})")

    offset = where.bind(position, "UInt64")
    sql = f"""
        SELECT id, count() OVER () FROM runs FINAL WHERE {where}
        ORDER BY {_HAS_UNSURE_JUDGE} DESC, ts DESC, id LIMIT 1 OFFSET {offset}
    """
    rows = database.query(sql, where.parameters)
    if rows:
        run, total = rows[0]
        return QueuePosition(run.decode(), total)
    [(total,)] = database.query(f"SELECT count() FROM runs FINAL WHERE {where}", where.parameters)
    return QueuePosition(None, total)


def measure_agreement(database: Database, wanted: RunFilter) -> list[EvaluatorAgreement]:
    """Compare each evaluator's verdicts on the matching runs with people's."""
    where = finished_runs(wanted)
    counts = ", ".join(f"countIf({term})" for term in TERMS.values())
    sql = f"""
        SELECT
            name, {counts},
            arraySlice(arrayReverseSort(groupArrayIf((scored_at, run, ok), ok != persons_ok)), 1, {_MAX_DISAGREEMENTS})
        FROM {PAIRED_VERDICTS} WHERE run IN (SELECT id FROM runs FINAL WHERE {where}) GROUP BY name ORDER BY name
    """
    agreements = []
    for name, scored, unsure, compared, agreed, false_passes, false_failures, differing in database.query(
        sql, where.parameters
    ):
        rate = None
        interval = None
        if compared:
            rate = agreed / compared
            interval = wilson_interval(rate, compared)
        agreement = EvaluatorAgreement(
            name=name.decode(),
            scored=scored,
            unsure=unsure,
            compared=compared,
            agreed=agreed,
            false_passes=false_passes,
            false_failures=false_failures,
            rate=rate,
            interval=interval,
            disagreements=[Disagreement(run.decode(), bool(ok)) for _, run, ok in differing],
        )
        agreements.append(agreement)
    return agreements
