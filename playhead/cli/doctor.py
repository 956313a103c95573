"""The `playhead doctor` command. The checks themselves are in `checks.py`."""

import os
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import get_server_url, open_store
from playhead.cli.options import ListenFlags, SettingsFlags
from playhead.render.terminal import print_json, print_result
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.cli.checks import Check


def doctor(
    listen: ListenFlags,
    settings: SettingsFlags,
    offline: Annotated[
        bool, typer.Option("--offline", help="Contact only the store: no upstream and no telemetry collector.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print `checks` as JSON, each with its `topic`, `state` and `message`.")
    ] = False,
) -> None:
    """Check your setup, and explain any problem.

    Give it the same flags as `playhead serve`. It checks the settings, both ports, the home, the journal, the store,
    each upstream, the telemetry collector, and the environment variables that would make an SDK bypass the proxy.

    It checks the store's version, and that the store can be migrated and written to. It migrates a server's database
    only if that has no tables yet. It sends each upstream's host one `GET /` with no API key, so it costs nothing and
    does not check your keys.

    With PLAYHEAD_SERVER, it checks only that server and your key.

    Exits with 1 if it finds a problem, and with 0 if it finds only warnings or nothing.
    """
    from playhead.analysis.formatting import format_count
    from playhead.cli.checks import run_checks

    settings.upstream_urls()  # a malformed flag is a usage error, not something to diagnose

    checks = []
    has_server = os.environ.get("PLAYHEAD_SERVER", "").strip()
    for check in [_check_server()] if has_server else run_checks(listen, settings, offline):
        checks.append(check)
        if not as_json:
            print_result(f"{check.state:<8} {check.topic:<10} {check.message}")

    counts = Counter(check.state for check in checks)
    if as_json:
        print_json({"checks": checks})
    else:
        print_result(f"\n{format_count(counts['problem'], 'problem')}, {format_count(counts['warning'], 'warning')}")
    if counts["problem"]:
        raise typer.Exit(1)


def _check_server() -> "Check":
    from playhead.cli.checks import Check
    from playhead.operations.actions import get_caller

    try:
        with open_store() as store:
            caller = store.perform(get_caller)
    except PlayheadError as error:
        return Check("server", "problem", str(error))
    reach = f"the project {caller.project}" if caller.project else "every project"
    return Check("server", "ok", f"{get_server_url()} knows you as {caller.name}: {caller.role} in {reach}")
