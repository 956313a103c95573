"""The audit log, which tells admins who changed what."""

from typing import Annotated

from fastapi import Query

from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.schemas.audit import AuditPage
from playhead.schemas.callers import Permission
from playhead.store.audit import MAX_ENTRIES, AuditFilter, list_audit_entries

routes = RouteRegistry("Audit log")


@routes.page("/audit", "audit.html", stable=True, needs=Permission.MANAGE)
def audit_log(
    services: AppServices,
    by: Annotated[str, Query(description="Only the changes by this key or person.")] = "",
    action: Annotated[str, Query(description="Only this action, such as `score` or `delete`.")] = "",
    target: Annotated[
        str, Query(description="Only the changes to the run with this id, or the key of this name.")
    ] = "",
    project: Annotated[str, Query(description="Only the changes in this project.")] = "",
    since: Annotated[str, Query(description="Only the last `30m`, `12h` or `7d`, or after an ISO 8601 time.")] = "",
    limit: Annotated[int, Query(ge=1, le=MAX_ENTRIES, description="The most entries to return.")] = 100,
    cursor: Annotated[str, Query(description="The `next` of the previous page.")] = "",
) -> AuditPage:
    """List who scored, stopped, resolved or deleted runs, and who changed keys.

    Only admins may read the log, and an admin of one project sees only that project's entries.
    """
    wanted = AuditFilter(by=by, action=action, target=target, project=project, since=since, limit=limit, cursor=cursor)
    return list_audit_entries(services.database(), wanted)
