"""What `playhead evaluate` reads about its evaluators' earlier work."""

from datetime import datetime

from playhead.schemas.evaluations import Evaluated
from playhead.store.database import Database
from playhead.store.evaluations import EvaluationQueries


def get_attempts(database: Database, evaluator: str, runs: list[str]) -> dict[str, list[Evaluated]]:
    """Return an evaluator's attempts at each of these runs, oldest first."""
    return EvaluationQueries(database).get_attempts(evaluator, runs)


def get_spending(database: Database, evaluator: str, since: datetime) -> float:
    """Return what an evaluator has spent since a time, in US dollars."""
    return EvaluationQueries(database).get_spending(evaluator, since)
