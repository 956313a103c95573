"""`playhead audit`: prints who changed what."""

from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import open_store
from playhead.cli.options import AsJsonOption
from playhead.render.terminal import format_local_time, format_table, print_json, print_message, print_result

if TYPE_CHECKING:
    from playhead.schemas.audit import AuditPage


def audit(
    by: Annotated[str, typer.Option(metavar="NAME", help="Only the changes by this key or person.")] = "",
    action: Annotated[str, typer.Option(metavar="WORD", help="Only this action, such as score or delete.")] = "",
    target: Annotated[str, typer.Option(metavar="ID|NAME", help="Only the changes to this run or key.")] = "",
    project: Annotated[str, typer.Option(metavar="NAME", help="Only the changes in this project.")] = "",
    since: Annotated[str, typer.Option(metavar="TIME", help="Only the last 30m, 12h or 7d, or after a time.")] = "",
    limit: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="The most entries to list.")] = 50,
    cursor: Annotated[str, typer.Option(metavar="TEXT", help="Continue after an earlier page.")] = "",
    as_json: AsJsonOption = False,
) -> None:
    """List who scored, stopped or deleted runs, or changed keys.

    The newest change comes first. The log outlasts the runs that it names, and `keep_days` does not shorten it.
    """
    from playhead.store.audit import AuditFilter, list_audit_entries

    wanted = AuditFilter(by=by, action=action, target=target, project=project, since=since, limit=limit, cursor=cursor)
    with open_store() as store:
        page = store.read(list_audit_entries, wanted)

    if as_json:
        print_json(page)
    elif page.entries:
        _print_page(page)
    else:
        print_message("The audit log has no such entry.")


def _print_page(page: "AuditPage") -> None:
    rows = [("TIME", "BY", "ACTION", "TARGET", "PROJECT", "DETAIL")]
    for entry in page.entries:
        rows.append((format_local_time(entry.time), entry.by, entry.action, entry.target, entry.project, entry.detail))
    print_result(format_table(rows))
    if page.next:
        print_message(f"For older entries, add --cursor {page.next}")
