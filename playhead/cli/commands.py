"""Builds the command line from the table of commands, and turns errors into messages and exit codes."""

import dataclasses
import functools
import inspect
import logging
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

import typer

from playhead.cli import (
    audit,
    compare,
    data,
    demo,
    doctor,
    evaluate,
    experiment,
    keys,
    mcp,
    replay,
    route,
    run,
    runs,
    serve,
    stats,
    suite,
    versions,
    why,
)
from playhead.render.terminal import print_message
from playhead.schemas.errors import PlayheadError

# In the order in which `playhead --help` lists them.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "serve": serve.serve,
    "run": run.run,
    "replay": replay.replay,
    "diff": replay.diff,
    "compare": compare.compare,
    "test": suite.run_suite,
    "experiment": experiment.experiment,
    "mcp": mcp.mcp,
    "runs": runs.runs,
    "show": runs.show,
    "why": why.why,
    "score": runs.score,
    "evaluate": evaluate.evaluate,
    "stop": runs.stop,
    "resolve": runs.resolve,
    "route": route.route,
    "policies": route.policies,
    "stats": stats.stats,
    "versions": versions.versions,
    "reindex": data.reindex,
    "export": data.export,
    "import": data.import_,
    "delete": data.delete,
    "audit": audit.audit,
    "sql": stats.sql,
    "doctor": doctor.doctor,
}
_KEY_COMMANDS: dict[str, Callable[..., None]] = {"create": keys.create, "list": keys.list_, "revoke": keys.revoke}


def run_command_line() -> None:
    """Run one command and exit. Every error exits with 2, because 1 and 3 are verdicts."""
    logging.basicConfig(format="playhead: %(message)s")
    try:
        arguments = sys.argv[1:]
        if arguments[:1] == ["replay"]:
            arguments = replay.with_optional_host(arguments)
        app = build_app()
        app(arguments, prog_name="playhead")  # exits by itself, unless the command raises
    except PlayheadError as error:
        print_message(f"playhead: {error}")
    except MemoryError:
        print_message("playhead: the input does not fit in memory. Use a smaller file, or allow more memory.")
    except Exception:
        traceback.print_exc()
        print_message("playhead: this is a bug in Playhead. Please report it, with the traceback above.")
    sys.exit(2)


def build_app() -> typer.Typer:
    """Build the Typer application with all commands."""
    app = typer.Typer(
        callback=_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # Typer's tracebacks can print local variables, which may hold keys
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in _COMMANDS.items():
        # In `playhead run python -u agent.py`, the -u belongs to python even though there is no `--`.
        settings = {"allow_interspersed_args": name != "run"}
        app.command(name, context_settings=settings)(expand_flag_groups(command))

    key_commands = typer.Typer(help=keys.HELP, no_args_is_help=True, rich_markup_mode=None)
    for name, command in _KEY_COMMANDS.items():
        key_commands.command(name)(command)
    app.add_typer(key_commands, name="keys")
    return app


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees each field of a dataclass parameter as a flag of its own.

    The command still receives the dataclass. So commands that share a group of flags need not repeat it.
    """
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        annotation = parameter.annotation
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            groups[parameter.name] = annotation
            flags.extend(inspect.signature(annotation).parameters.values())
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name, group in groups.items():
            values = {field.name: arguments.pop(field.name) for field in dataclasses.fields(group)}
            arguments[name] = group(**values)
        command(**arguments)

    # Only among keyword-only parameters may a required one follow one that has a default.
    keyword_flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    wrapper.__dict__["__signature__"] = inspect.Signature(keyword_flags)
    wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return wrapper


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"playhead {version('playhead')}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Record an LLM agent's model and tool calls, inspect them in the browser, and replay them offline.

    To try it with no API key, run `playhead demo`. To record your own agent, run `playhead run -- python agent.py`.

    Commands that read the store work with or without a running `playhead serve`, and see everything that was recorded
    before they started. Output files are replaced atomically. A tape only replaces another tape or an empty file, and
    a report never replaces a tape.

    Every command exits with 2 on bad usage or input, when it refuses to start, and if Playhead itself crashes.
    """
