"""Tells which shell commands a result is about, and how each of them went.

One call may run several commands.
"""

from typing import NamedTuple

from playhead.analysis.digests import short_hash
from playhead.analysis.findings.log import Key, KeyKind
from playhead.analysis.formatting import format_call
from playhead.analysis.shell.commands import SCRIPT_PATCH, find_commands, find_program
from playhead.schemas.readings import CommandFact, ResultFact


class TrackedCommand(NamedTuple):
    """A command that a call of a shell tool runs."""

    digest: str
    program: str
    text: str  # for display
    is_patch: bool

    @property
    def key(self) -> Key:
        return (KeyKind.COMMAND, self.digest)


def track_commands(tool: str, arguments: object) -> tuple[TrackedCommand, ...]:
    return tuple(
        TrackedCommand(short_hash(command), find_program(command), format_call(tool, command), command == SCRIPT_PATCH)
        for command in find_commands(tool, arguments)
    )


def pair_commands(commands: tuple[TrackedCommand, ...], result: ResultFact) -> list[tuple[TrackedCommand, CommandFact]]:
    """Pair each command with its part of a result. An error that fits none goes to the last command."""
    if not commands:
        return []
    if commands[0].is_patch:  # A patch has no exit code. If it fails, so does its script.
        return [(commands[0], CommandFact(error=result.error))]
    shows_the_error = bool(result.error) == any(fact.error for fact in result.commands)
    if len(commands) == len(result.commands) and shows_the_error:
        return list(zip(commands, result.commands, strict=True))
    if result.error:
        return [(commands[-1], CommandFact(error=result.error))]
    running = [fact for fact in result.commands if fact.running_job is not None]
    shared = running[0] if running else CommandFact()
    return [(command, shared) for command in commands]
