"""The table of commands."""

import logging
import sys
import traceback
from collections.abc import Callable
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
from playhead.cli.groups import with_groups
from playhead.cli.terminal import say
from playhead.schemas.errors import PlayheadError

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "serve": serve.serve,
    "run": run.run,
    "replay": replay.replay,
    "diff": diff.diff,
    "compare": compare.compare,
    "test": suite.run_suite,
    "experiment": experiment.experiment,
    "mcp": mcp.mcp,
    "runs": runs.runs,
    "show": show.show,
    "score": score.score,
    "stop": stop.stop,
    "resolve": stop.resolve,
    "route": route.route,
    "policies": policies.policies,
    "stats": stats.stats,
    "versions": versions.versions,
    "reindex": reindex.reindex,
    "export": export.export,
    "import": import_.import_,
    "delete": delete.delete,
    "sql": sql.sql,
    "doctor": doctor.doctor,
}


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
    for name, command in _COMMANDS.items():
        # Whatever follows the first word of run's command is the command's, with or without `--`.
        app.command(name, context_settings={"allow_interspersed_args": name != "run"})(with_groups(command))
    return app


def run_command_line() -> None:
    """Whatever ends a command early exits with 2, since 1 and 3 are verdicts."""
    logging.basicConfig(format="playhead: %(message)s")
    try:
        arguments = sys.argv[1:]
        if arguments[:1] == ["replay"]:
            arguments = replay.with_optional_host(arguments)
        build_app()(arguments, prog_name="playhead")
    except PlayheadError as error:
        say(f"playhead: {error}")
    except MemoryError:
        say("playhead: the input does not fit in memory. Use a smaller file, or give the process more memory.")
    except Exception:
        traceback.print_exc()
        say("playhead: this is a fault in Playhead. Please report it, with the lines above.")
    sys.exit(2)
