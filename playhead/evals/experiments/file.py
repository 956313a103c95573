"""The experiment file, and the `{column}` placeholders in its commands.

A task's text is data. It may become part of an argument, but a file that would run it as code is refused.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from playhead.config.validate import check_shape, format_key_path
from playhead.evals.experiments.tasks import Task
from playhead.evals.scorers import MatchMode
from playhead.formats.files import read_toml
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Seconds, ShortText
from playhead.session.process import is_valid_variable

_MAX_VARIANTS = 50
_MAX_JOBS = 256

_Text = Annotated[str, Meta(min_length=1)]


class Variant(Struct, frozen=True, kw_only=True):
    """One version of the agent, as a `[variants.NAME]` table. With no keys, it is the agent as it is.

    If a variant is named `no-PART`, the report says "keep PART" or "remove PART".
    """

    env: dict[str, str | int | float | bool] = field(default_factory=dict)
    """Environment variables for the agent and the reset, such as a switch that your agent reads. The check does not
    get them."""
    model: ShortText | None = None
    """The model for every call, as `UPSTREAM/MODEL` or a name under `[models]`. Requests are translated if its API
    differs. Unset, each call keeps the model that the agent asks for."""
    mocks: _Text | None = None
    """A mocks file, with results for tools and faults for the provider. A mock can answer for a function with
    `playhead.tool`, or for an MCP tool under the server's own name for it. Give its result in the type that the tool
    returns: a table, a number or a text. An instance of a class cannot be rebuilt without a tape. If a mocked tool is
    seen to run in some other way, the experiment stops."""
    system: _Text | None = None
    """A file with the system prompt to use instead of the agent's."""
    replace: dict[str, str] = field(default_factory=dict)
    """Text to replace in requests, as in `{ "old" = "new" }`."""
    set: dict[str, Any] = field(default_factory=dict)
    """Request parameters to set, as in `{ temperature = 0 }`."""
    only: tuple[ShortText, ...] = ()
    """The models or modules that `model`, `system`, `replace` and `set` apply to. If empty, they apply to all calls."""
    command: tuple[str, ...] = ()
    """A command to run instead of the experiment's."""

    @property
    def changes_requests(self) -> bool:
        return bool(self.model or self.system or self.replace or self.set)


class ExperimentFile(Struct, frozen=True, kw_only=True):
    """The file that `playhead experiment` runs. Paths start at its folder, and commands run there, with no shell."""

    command: tuple[str, ...]
    """The command that starts the agent, as a list of words. `{column}` is filled from the task, and `{{column}}`
    stands for the braces themselves. A placeholder is refused where a known program would run it as code, as after
    `sh -c`, `python -c` or `ssh`."""
    tasks: _Text
    """The task file: CSV, TSV or JSON Lines, with up to 100,000 tasks of 100,000 bytes each, and 64 MB in all.

    The columns `id`, `tier` and `expected` are optional. Without `id`, tasks are numbered. There may be 50 tiers, such
    as easy and hard.

    A table may be separated by commas, semicolons, tabs or bars, and may have a title, empty rows and any line
    endings. A line is refused if it has more cells than the header, or lacks a cell that a command needs. The header
    is the row with the names that the commands use, or with `id`, `tier`, `input` or `expected`. Otherwise it is the
    first line. If a title was skipped or no name was known, a warning shows the columns. A table's column names are
    read in lower case, also in `PLAYHEAD_TASK`.
    """
    encoding: ShortText | None = None
    """The encoding of the task file, such as `cp932`. A byte order mark overrides it.

    Unset, UTF-8 and UTF-16 are recognized. Any other file is read as GBK or Windows-1252 if it looks like one of them,
    with a warning that quotes a line, and is otherwise refused. Korean and Central European files can look like those
    two, so name their encoding.
    """
    check: tuple[str, ...] = ()
    """A command that judges each answer, in place of the column `expected`. It gets the agent's stdout on stdin, up to
    the last 16 MB, and exits with 0 for a success or 1 for a failure. Any other code, a crash, or five minutes without
    ending leaves the trial unjudged. Its last line of output becomes the trial's note. Its own model calls are not
    counted. `PLAYHEAD_RUN_FILE` names a file with the trial's whole run as JSON."""
    evaluators: tuple[ShortText, ...] = ()
    """Evaluators from `playhead.toml` that each trial must also pass, by name. Each writes its own score on the trial's
    run. A judge's cost counts towards the budget, but not towards the cost of a variant."""
    match: MatchMode = "exact"
    """How the agent's stdout is compared with the column `expected`:

    - `exact`: all of it must be equal, apart from space at the ends. In JSON Lines, an `expected` that is not a string
      is compared as JSON.
    - `last_line`: its last line must be equal.
    - `contains`: it must have the text as whole words, in any letter case. Note that "Not Paris" contains Paris.
    """
    reset: tuple[str, ...] = ()
    """A command to run before each trial, so that no state leaks between trials. Trials then run one at a time.
    If it fails, the experiment stops."""
    env: dict[str, str | int | float | bool] = field(default_factory=dict)
    """Environment variables for every command."""
    via: tuple[_Text, ...] = ()
    """Variables whose services are recorded too, like `--via` of `playhead run`."""
    tags: dict[str, str] = field(default_factory=dict)
    """Tags for the run of every trial."""
    repeat: Annotated[int, Meta(ge=1, le=1000)] = 1
    """How often each task runs on each variant. More tasks tell you more than more repeats."""
    seed: int = 0
    """Decides the order of the trials, and each one's `PLAYHEAD_SEED`."""
    jobs: Annotated[int, Meta(ge=1, le=_MAX_JOBS)] = 4
    """How many trials run at once. They slow each other down, so use 1 if time matters or the model is local."""
    timeout_seconds: Seconds = 600
    """How long an agent may take, and also a reset."""
    budget_usd: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """The most to spend, in US dollars. It needs a price for every model. Unset, there is no limit."""
    min_gain: Annotated[float, Meta(gt=0, lt=100)] = 5
    """The percentage points of success that a part must add to be worth keeping. A value below 1 is read as a
    fraction."""
    description: Annotated[str, Meta(max_length=1000)] = ""
    """Text to show with every report."""
    variants: dict[str, Variant] = field(default_factory=dict)
    """The variants, by name. The first is the baseline. There may be 50 of them, and 200,000 trials in all."""

    @property
    def min_gain_fraction(self) -> float:
        # No experiment can show less than one point, so a smaller value must already be a fraction.
        if self.min_gain < 1:
            return self.min_gain
        return self.min_gain / 100

    @property
    def commands(self) -> dict[str, tuple[str, ...]]:
        """Every command in the file, by its key."""
        commands = {"command": self.command, "check": self.check, "reset": self.reset}
        for name, variant in self.variants.items():
            commands[format_key_path("variants", name, "command")] = variant.command
        return commands

    def variables(self, variant: Variant | None = None) -> dict[str, str]:
        """Return the environment variables that all commands get, together with those of `variant`."""
        values = self.env | variant.env if variant else self.env
        return {name: _format_variable(value) for name, value in values.items()}


def _format_variable(value: str | float | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def read_experiment(path: Path) -> ExperimentFile:
    """Read an experiment file. Raises PlayheadError at its first mistake."""
    table = read_toml(path)
    for key in ("command", "check", "reset"):
        if isinstance(table.get(key), str):
            raise PlayheadError(
                f'{path}: {key} is run with no shell, so it is a list of words, such as ["python", "x.py"].'
            )
    check_shape(table, ExperimentFile, path)
    file = msgspec.convert(msgspec.to_builtins(table), ExperimentFile)
    try:
        _validate(file)
    except PlayheadError as error:
        raise PlayheadError(f"{path}: {error}") from None
    return file


def _validate(file: ExperimentFile) -> None:
    if not file.command:
        raise PlayheadError('command is empty. Name the agent, as in ["python", "agent.py", "{input}"].')
    if not file.variants:
        raise PlayheadError("there is no variant. Add [variants.NAME] for the baseline, and one more for each change.")
    if len(file.variants) > _MAX_VARIANTS:
        raise PlayheadError(f"an experiment may have at most {_MAX_VARIANTS} variants. Split it.")
    for key, command in file.commands.items():
        _validate_command(key, command)
    for name, variant in file.variants.items():
        _validate_variant(name, variant, file.variables(variant))


def _validate_command(key: str, command: Sequence[str]) -> None:
    if "\0" in "".join(command):
        raise PlayheadError(f"{key} has a NUL character, which cannot be passed to a program. Remove it.")
    if word := find_placeholder_in_code(command):
        raise PlayheadError(
            f"{key} puts a task's text where it would be run as code, in '{word[:80]}'. Pass it as a separate word, "
            """as in ["sh", "-c", 'agent "$1"', "sh", "{input}"], or read PLAYHEAD_TASK."""
        )


def _validate_variant(name: str, variant: Variant, variables: dict[str, str]) -> None:
    key = format_key_path("variants", name)
    if not (0 < len(name) <= 100 and name.isprintable()):
        raise PlayheadError("a variant's name must be 1 to 100 printable characters. Rename it.")
    if not all(is_valid_variable(variable, value) for variable, value in variables.items()):
        raise PlayheadError(
            f"{key} has a variable that cannot be passed to a program. Give it a name without '=', and remove any NUL."
        )
    if "" in variant.replace:
        raise PlayheadError(f"{key}.replace has an empty key. Give the text to be replaced.")
    if variant.only and not variant.changes_requests:
        raise PlayheadError(f"{key}.only chooses the calls to change, but nothing is changed. Add model, or remove it.")


# `{input}` is a placeholder, and `{{input}}` is the literal `{input}`. `${HOME}` and the `{3}` of a regular
# expression are left alone.
_COLUMN_NAME = r"[^\W\d][\w .-]*"
_PLACEHOLDER = re.compile(rf"\{{(?P<literal>\{{{_COLUMN_NAME}\}})\}}|(?<!\$)\{{(?P<column>{_COLUMN_NAME})\}}")

# Interpreters, each with the flags that are followed by code.
_CODE_FLAGS = {
    r"(?:ba|da|z|k|c|tc|a|fi)?sh": r"-[a-z]*c[a-z]*|--command",
    r"(?:python|pypy|py)[\d.]*": r"-[a-zA-Z]*c",
    r"node|bun|deno|perl|ruby|php|lua|rscript|osascript": r"-[a-z]*[eEpr]|--eval|--print|eval",
}
# Flags of those interpreters that take a value, as in `bash -o pipefail`.
_FLAG_WITH_VALUE = r"[-+][a-z]*[oO]|-[XW]"
# Programs that hand the word after their -c to a shell, wherever that flag stands.
_RUNS_WORD_IN_SHELL = r"su|runuser|flock|script|npx"
# Programs that join all their arguments and hand them to a shell.
_RUNS_ALL_IN_SHELL = r"ssh|cmd|powershell|watch|.*\.bat|.*\.cmd"
# Programs whose arguments name another program to start.
_LAUNCHER = r"env|sudo|timeout|nice|nohup|setsid|sshpass|exec|run|docker|podman|uv|poetry"


def placeholder_columns(word: str) -> list[str]:
    """Return the columns that the placeholders in a word refer to."""
    return [match["column"] for match in _PLACEHOLDER.finditer(word) if match["column"]]


def fill_placeholders(command: Sequence[str], task: Task) -> list[str]:
    """Replace each placeholder with the task's text. Placeholders inside the task's text are not expanded."""

    def fill(match: re.Match[str]) -> str:
        return match["literal"] or task.text(match["column"])

    return [_PLACEHOLDER.sub(fill, word) for word in command]


def find_placeholder_in_code(command: Sequence[str]) -> str | None:
    """Return the first word that has a placeholder and would be run, as code or as the program itself."""
    return next((word for word in _words_that_run(command) if placeholder_columns(word)), None)


def _words_that_run(command: Sequence[str]) -> Iterator[str]:
    if not command:
        return
    yield command[0]
    has_launcher = re.fullmatch(_LAUNCHER, _program_name(command[0]))
    for index, word in enumerate(command):
        program = _program_name(word)
        arguments = command[index + 1 :]
        # Names such as "watch" and "script" are also ordinary words, so they count only where a program can stand.
        if index == 0 or (has_launcher and not command[index - 1].startswith("--")):
            yield from _words_for_a_shell(program, arguments)
        yield from _words_for_an_interpreter(program, arguments)


def _program_name(word: str) -> str:
    return PureWindowsPath(word).name.lower().removesuffix(".exe")


def _words_for_a_shell(program: str, arguments: Sequence[str]) -> Iterator[str]:
    if re.fullmatch(_RUNS_ALL_IN_SHELL, program):
        yield from arguments
    if re.fullmatch(_RUNS_WORD_IN_SHELL, program):
        yield from (word for flag, word in itertools.pairwise(arguments) if re.fullmatch(r"-[a-z]*c|--command", flag))
        yield from (word for word in arguments if word.startswith("--command="))


def _words_for_an_interpreter(program: str, arguments: Sequence[str]) -> Sequence[str]:
    if program == "pwsh" and any(word.lower() in ("-c", "-command") for word in arguments):
        return arguments
    for interpreter, code_flag in _CODE_FLAGS.items():
        if re.fullmatch(interpreter, program):
            return _code_argument(code_flag, arguments)
    return []


def _code_argument(code_flag: str, arguments: Sequence[str]) -> list[str]:
    """Return the argument that an interpreter runs as code, if there is one.

    That is the first argument that is not an option, if a code flag came before it. Otherwise that argument names a
    script, and any later flags are the script's own.
    """
    has_code_flag = False
    for previous, word in itertools.pairwise(["", *arguments]):
        flag, equals, _ = word.partition("=")
        if re.fullmatch(code_flag, flag):
            if equals:
                return [word]
            has_code_flag = True
            continue
        is_option = word.startswith(("-", "+")) or re.fullmatch(_FLAG_WITH_VALUE, previous)
        if not is_option:
            return [word] if has_code_flag else []
    return []
