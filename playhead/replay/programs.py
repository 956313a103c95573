"""What the system lets a program be started with."""

from collections.abc import Sequence

from playhead.schemas.errors import PlayheadError
from playhead.schemas.jsontext import encodable

LONGEST_VARIABLE = 100_000  # bytes; the system refuses to start a program with a much longer one


def is_a_variable(name: str, value: str = "") -> bool:
    return bool(name) and "=" not in name and "\0" not in name + value


def passable(task: str, command: Sequence[str] = ()) -> str:
    """The task as a variable can hold it, or nothing if it is too long for one."""
    task = encodable(task).replace("\0", "")
    if len(task.encode()) <= LONGEST_VARIABLE:
        return task
    if any("{input}" in argument for argument in command):
        raise PlayheadError("the run's first message is too long to pass as {input}. Have the agent read a file.")
    return ""
