"""Tells which shell commands a result is about, and how each of them went.

One call may run several commands. A command may also outlive its call, and then ends in a later call about it.
"""

from typing import NamedTuple

from playhead.analysis.digests import short_hash
from playhead.analysis.findings.log import Key, KeyKind
from playhead.analysis.formatting import format_call
from playhead.analysis.shell.commands import find_commands, find_program
from playhead.schemas.readings import CommandFact, ResultFact


class TrackedCommand(NamedTuple):
    """A command that a call of a shell tool runs."""

    digest: str
    program: str
    text: str  # for display

    @property
    def key(self) -> Key:
        return (KeyKind.COMMAND, self.digest)


def track_commands(tool: str, arguments: object) -> tuple[TrackedCommand, ...]:
    return tuple(
        TrackedCommand(short_hash(command), find_program(command), format_call(tool, command))
        for command in find_commands(tool, arguments)
    )


def pair_commands(commands: tuple[TrackedCommand, ...], result: ResultFact) -> list[tuple[TrackedCommand, CommandFact]]:
    """Pair each command with its part of a result. An error that fits none goes to the last command."""
    if not commands:
        return []
    shows_the_error = bool(result.error) == any(fact.error for fact in result.commands)
    if len(commands) == len(result.commands) and shows_the_error:
        return list(zip(commands, result.commands, strict=True))
    if result.error:
        return [(commands[-1], CommandFact(error=result.error))]
    running = [fact for fact in result.commands if fact.running_job is not None]
    shared = running[0] if running else CommandFact()
    return [(command, shared) for command in commands]


class RunningCommands:
    """The commands of a run that have outlived their calls."""

    def __init__(self) -> None:
        self._by_job: dict[str, list[TrackedCommand]] = {}

    def add(self, commands: tuple[TrackedCommand, ...], result: ResultFact) -> None:
        """Remember those of a call's commands that its result shows as still running."""
        started: dict[str, list[TrackedCommand]] = {}
        for command, fact in pair_commands(commands, result):
            if fact.running_job:
                started.setdefault(fact.running_job, []).append(command)
        self._by_job |= started

    def take_ended(self, job: str, result: ResultFact) -> tuple[TrackedCommand, ...]:
        """Return the commands of a job, if this result shows how they ended."""
        if all(fact.running_job is not None for fact in result.commands):
            return ()
        return tuple(self._by_job.pop(job, ()))
