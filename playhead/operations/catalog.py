"""Lists the functions that a command may have a server call, with the permission that each needs.

A query takes the `Database` first, and an action takes the `LocalStore`. Their other parameters and their results must
be types that `messages` can carry. Their arguments come from other machines, so they must bind them as values in SQL.
"""

from collections.abc import Callable
from typing import Any

from playhead.operations import actions, evaluations, keys, transfer
from playhead.recorder import deletion, reindex
from playhead.schemas.callers import Permission
from playhead.store import audit, read, runs, stats, tool_examples, user_sql, versions, why

Operation = Callable[..., Any]

_READING: tuple[Operation, ...] = (
    actions.get_caller,
    actions.get_stored_label,
    actions.remove_score,  # It checks for itself whose score the caller may remove.
    evaluations.get_attempts,
    evaluations.get_spending,
    keys.get_keys_for_backup,
    read.get_events,
    read.get_policy,
    read.get_recording,
    read.get_recordings,
    read.get_run,
    read.list_policies,
    reindex.iter_run_groups,
    runs.add_total,
    runs.find_finished_runs,
    runs.get_summaries,
    runs.get_summary,
    runs.list_runs,
    runs.resolve_run,
    stats.get_stats,
    tool_examples.find_tool_examples,
    transfer.get_exportable,
    transfer.get_other_events,
    transfer.read_intact_runs,
    user_sql.run_query,
    versions.get_playable,
    versions.get_version,
    versions.get_version_page,
    why.explain_run,
    why.find_similar_passing_runs,
    why.group_failures,
)
_MANAGING: tuple[Operation, ...] = (
    actions.delete_runs,
    actions.select_runs_to_delete,
    actions.reindex_runs,
    actions.resolve_by_person,
    actions.stop_run,
    audit.list_audit_entries,
    deletion.plan_deletion,
    keys.create_key,
    keys.list_keys,
    keys.restore_keys,
    keys.revoke_key,
    runs.get_verdicts,
    transfer.import_batch,
    transfer.import_run,
)

PERMISSIONS: dict[Operation, Permission] = {
    **dict.fromkeys(_READING, Permission.READ),
    actions.score_run: Permission.SCORE,
    **dict.fromkeys(_MANAGING, Permission.MANAGE),
}


def find_operation(name: str, permission: Permission) -> Operation | None:
    """Return the function with this name, if it needs exactly this permission."""
    for function, needed in PERMISSIONS.items():
        if function.__name__ == name and needed is permission:
            return function
    return None
