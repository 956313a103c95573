"""The table of commands.

Lets a command take a group of flags as one dataclass, so that commands which share the group spell it once.
"""

import dataclasses
import functools
import inspect
import logging
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from playhead.cli import compare, demo, doctor, experiment, mcp, replay, route, run, runs, serve, stats, suite
from playhead.cli import data as delete
from playhead.cli import data as export
from playhead.cli import data as import_
from playhead.cli import data as reindex
from playhead.cli import replay as diff
from playhead.cli import route as policies
from playhead.cli import runs as score
from playhead.cli import runs as show
from playhead.cli import runs as stop
from playhead.cli import stats as sql
from playhead.cli import stats as versions
from playhead.render.terminal import say
from playhead.schemas.errors import PlayheadError


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a function's signature, so this one has each group's fields in the group's place."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(kind := parameter.annotation) and isinstance(kind, type):
            groups[parameter.name] = kind
            flags += inspect.signature(kind).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, kind in groups.items():
            given[name] = kind(**{field.name: given.pop(field.name) for field in dataclasses.fields(kind)})
        command(**given)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    call.__dict__["__signature__"] = signature
    call.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call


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
