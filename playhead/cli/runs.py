"""`playhead runs`."""

from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJson
from playhead.cli.terminal import harmless, out, out_json, say

if TYPE_CHECKING:
    from playhead.schemas.runs import RunSummary

_SHORTEST_TITLE = 30


def runs(
    status: Annotated[str, typer.Option(metavar="S", help="Only runs with this status.")] = "",
    tag: Annotated[list[str] | None, typer.Option(metavar="K=V", help="Only runs with this tag.")] = None,
    q: Annotated[str, typer.Option("--search", "-q", metavar="TEXT", help="Only runs in which this was said.")] = "",
    since: Annotated[str, typer.Option(metavar="WHEN", help="Such as 30m, 7d or 2026-12-24T18:00Z.")] = "",
    limit: Annotated[int, typer.Option(metavar="N", help="At most this many.")] = 50,
    cursor: Annotated[str, typer.Option(metavar="NEXT", help="Go on from an earlier page.")] = "",
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    from playhead.cli.stored import open_store
    from playhead.store.listing import RunFilter, list_runs

    with open_store() as database:
        page = list_runs(database, RunFilter(status, tag or (), q, since, limit, cursor))
    if as_json:
        out_json(page)
    elif page.runs:
        _print_table(page.runs)
        if page.next:
            say(f"There are older ones: add --cursor {page.next}")
    elif status or tag or q or since or cursor:
        say("No run matches.")
    else:
        say("No run has been recorded yet. Record one with `playhead run -- python agent.py`.")


def _print_table(listed: "list[RunSummary]") -> None:
    import shutil

    from rich.cells import cell_len, set_cell_size

    from playhead.analysis import wording

    rows = [("RUN", "STARTED", "STATUS", "STEPS", "TIME", "COST", "TASK")]
    for run in listed:
        started, title = run.started_at.astimezone().strftime("%m-%d %H:%M"), harmless(" ".join(run.title.split()))
        figures = (str(run.step_count), wording.duration(run.duration_ms), wording.run_cost(run))
        rows.append((run.id, started, run.status, *figures, "(replay) " * bool(run.replay_of) + title))
    widths = [max(cell_len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    room = max(_SHORTEST_TITLE, shutil.get_terminal_size((140, 0)).columns - sum(widths) - 2 * len(widths))
    for *cells, title in rows:
        fitted = title if cell_len(title) <= room else set_cell_size(title, room - 1) + "…"
        out("  ".join([*map(set_cell_size, cells, widths), fitted]))
