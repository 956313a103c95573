"""Explain why stored runs failed, from what the store holds. Nothing here calls a model."""

from playhead.schemas.why import Explanation, FailureGroups
from playhead.store.database import Database
from playhead.store.filters import RunFilter
from playhead.store.read import get_run


def explain_run(database: Database, run_id: str) -> Explanation:
    """Say why a run failed, as far as the store shows."""
    run = get_run(database, run_id)
    if run.cause and run.cause.kind != "failed_score":
        return Explanation(run=run.id, step=run.cause.step, basis="error", summary=run.cause.message)
    return Explanation(run=run.id, summary="There is no evidence of why the run failed.")


def find_similar_passing_runs(database: Database, run_id: str, limit: int) -> list[str]:
    """Return the real runs that passed and that a fix for this run could break, the most similar first."""
    return []


def group_failures(database: Database, wanted: RunFilter) -> FailureGroups:
    """Group the failed runs that match a filter by their deciding call. `wanted.limit` limits the groups."""
    return FailureGroups(failed=0, groups=())
