"""Finds the agent's command for a test that is saved from the dashboard."""

from playhead.schemas.errors import NotFoundError
from playhead.store.database import Database
from playhead.store.runs import get_summary

_MAX_REPLAY_ANCESTORS = 20


def find_agent_command(database: Database, run_id: str) -> list[str]:
    """Return the command that made a run. For a replay that ran no command, return its original's command."""
    summary = get_summary(database, run_id)
    for _ in range(_MAX_REPLAY_ANCESTORS):
        if summary.command or not summary.replay_of:
            break
        try:
            summary = get_summary(database, summary.replay_of)
        except NotFoundError:
            break
    return summary.command or []
