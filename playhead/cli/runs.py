"""`playhead runs`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption, LimitOption, SinceOption, StatusOption, TagsOption
from playhead.cli.terminal import out, out_json, say

if TYPE_CHECKING:
    from playhead.schemas.runs import RunSummary


def runs(
    status: StatusOption = "",
    tag: TagsOption = None,
    cause: Annotated[str, typer.Option(metavar="SIGNATURE", help="Only runs with this cause, from `stats`.")] = "",
    attention: Annotated[bool, typer.Option("--attention", help="Only runs that need a person.")] = False,
    q: Annotated[str, typer.Option("--search", "-q", metavar="TEXT", help="Only runs in which this was said.")] = "",
    since: SinceOption = "",
    limit: LimitOption = 50,
    cursor: Annotated[str, typer.Option(metavar="NEXT", help="Go on from an earlier page.")] = "",
    as_json: AsJsonOption = False,
) -> None:
    """List runs, newest first."""
    from playhead.cli.stored import open_store
    from playhead.schemas.runs import TRIAL_TAG
    from playhead.store.listing import RunFilter, list_runs

    with open_store() as database:
        page = list_runs(database, wanted := RunFilter(status, tag or (), q, since, limit, cursor, cause, attention))
        if hides := not (as_json or tag) and any(TRIAL_TAG in run.tags for run in page.runs):
            page = list_runs(database, dataclasses.replace(wanted, batches=False))
    if hides:
        say("Trials and the replays of comparisons are left out. --tag experiment or --tag comparison lists them.")
    if as_json:
        out_json(page)
    elif page.runs:
        _print_table(page.runs)
        if page.next:
            say(f"There are older ones: add --cursor {page.next}")
    elif hides or status or tag or q or since or cursor or cause or attention:
        say("No run matches.")
    else:
        say("No run has been recorded yet. Record one with `playhead run -- python agent.py`.")


def _print_table(listed: "list[RunSummary]") -> None:
    from playhead.analysis import wording
    from playhead.cli.tables import local_time, table

    rows = [("RUN", "STARTED", "STATUS", "STEPS", "TIME", "COST", "TASK")]
    for run in listed:
        figures = (str(run.step_count), wording.duration(run.duration_ms), wording.run_cost(run))
        marks = "".join(f"({mark}) " for mark in wording.run_marks(run))
        rows.append((run.id, local_time(run.started_at), run.status, *figures, marks + run.title))
    out(table(rows))
