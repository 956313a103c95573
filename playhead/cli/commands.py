"""The table of commands."""

import logging
import sys
from typing import Annotated

import typer

from playhead.cli import (
    compare,
    delete,
    demo,
    diff,
    doctor,
    experiment,
    export,
    import_,
    mcp,
    policies,
    reindex,
    replay,
    route,
    run,
    runs,
    score,
    serve,
    show,
    sql,
    stats,
    stop,
    suite,
    versions,
)
from playhead.cli.terminal import say
from playhead.schemas.errors import PlayheadError


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"playhead {version('playhead')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Record what an LLM agent says to its models, see it in the browser, and replay it offline."""


def build_app() -> typer.Typer:
    # Typer's own tracebacks can print local variables, and with them keys.
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.command("demo")(demo.demo)
    app.command("serve")(serve.serve)
    app.command("run", context_settings={"allow_interspersed_args": False})(run.run)
    app.command("replay")(replay.replay)
    app.command("diff")(diff.diff)
    app.command("compare")(compare.compare)
    app.command("test")(suite.run_suite)
    app.command("experiment")(experiment.experiment)
    app.command("mcp")(mcp.mcp)
    app.command("runs")(runs.runs)
    app.command("show")(show.show)
    app.command("score")(score.score)
    app.command("stop")(stop.stop)
    app.command("resolve")(stop.resolve)
    app.command("route")(route.route)
    app.command("policies")(policies.policies)
    app.command("stats")(stats.stats)
    app.command("versions")(versions.versions)
    app.command("reindex")(reindex.reindex)
    app.command("export")(export.export)
    app.command("import")(import_.import_)
    app.command("delete")(delete.delete)
    app.command("sql")(sql.sql)
    app.command("doctor")(doctor.doctor)
    return app


def run_command_line() -> None:
    logging.basicConfig(format="playhead: %(message)s")
    try:
        build_app()(prog_name="playhead")
    except PlayheadError as error:
        say(f"playhead: {error}")
        sys.exit(2)
