"""An experiment's file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from playhead.replay.experiments.placeholders import code_among
from playhead.replay.programs import is_a_variable
from playhead.schemas.config_shape import check_shape, dotted
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import read_toml
from playhead.schemas.policy import Seconds, Word

_MOST_VARIANTS = 50
_MOST_JOBS = 256

_Text = Annotated[str, Meta(min_length=1)]
Match = Literal["exact", "last_line", "contains"]


class Variant(Struct, frozen=True, kw_only=True):
    env: dict[str, str | int | float | bool] = field(default_factory=dict)
    model: Word | None = None
    mocks: _Text | None = None
    system: _Text | None = None
    replace: dict[str, str] = field(default_factory=dict)
    set: dict[str, Any] = field(default_factory=dict)
    only: tuple[Word, ...] = ()
    command: tuple[str, ...] = ()


class ExperimentFile(Struct, frozen=True, kw_only=True):
    command: tuple[str, ...]
    tasks: _Text
    encoding: Word | None = None
    check: tuple[str, ...] = ()
    match: Match = "exact"
    reset: tuple[str, ...] = ()
    env: dict[str, str | int | float | bool] = field(default_factory=dict)
    via: tuple[_Text, ...] = ()
    tags: dict[str, str] = field(default_factory=dict)
    repeat: Annotated[int, Meta(ge=1, le=1000)] = 1
    seed: int = 0
    jobs: Annotated[int, Meta(ge=1, le=_MOST_JOBS)] = 4
    timeout_seconds: Seconds = 600
    budget_usd: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    min_gain: Annotated[float, Meta(gt=0, lt=100)] = 5
    description: Annotated[str, Meta(max_length=1000)] = ""
    variants: dict[str, Variant] = field(default_factory=dict)

    @property
    def least_gain(self) -> float:
        """As a fraction. No experiment can show less than one point, so a smaller `min_gain` is a fraction already."""
        return self.min_gain if self.min_gain < 1 else self.min_gain / 100

    @property
    def commands(self) -> dict[str, tuple[str, ...]]:
        """All that take a task's columns, by their key."""
        own = {dotted("variants", name, "command"): one.command for name, one in self.variants.items()}
        return {"command": self.command, "check": self.check, "reset": self.reset} | own

    @property
    def shared_variables(self) -> dict[str, str]:
        return self.variables_of(Variant())

    def variables_of(self, variant: Variant) -> dict[str, str]:
        given = self.env | variant.env
        return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in given.items()}


def read_experiment(path: Path) -> ExperimentFile:
    table = read_toml(path)
    for key in ("command", "check", "reset"):
        if isinstance(table.get(key), str):
            raise PlayheadError(f'{path}: {key} is run with no shell, so it is a list, such as ["python", "x.py"].')
    check_shape(table, ExperimentFile, path)
    file = msgspec.convert(msgspec.to_builtins(table), ExperimentFile)
    for problem in _problems(file):
        raise PlayheadError(f"{path}: {problem}")
    return file


def _problems(file: ExperimentFile) -> Iterator[str]:
    if not file.command:
        yield 'command is empty. Name the agent, as in ["python", "agent.py", "{input}"].'
    if not file.variants:
        yield "there is no variant. Add [variants.NAME] for the baseline, and one more for each change."
    if len(file.variants) > _MOST_VARIANTS:
        yield f"an experiment may have {_MOST_VARIANTS} variants. Split it."
    for key, command in file.commands.items():
        if "\0" in "".join(command):
            yield f"{key} has a NUL, which no program can be given. Correct it."
        if word := code_among(command):
            yield (
                f"{key} puts a task's text where it would be run, in '{word[:80]}'. Give it as a word of its own, "
                """as in ["sh", "-c", 'agent "$1"', "sh", "{input}"], or read PLAYHEAD_TASK."""
            )
    for name, variant in file.variants.items():
        if not (0 < len(name) <= 100 and name.isprintable()):
            yield "a variant's name is 1 to 100 printable characters. Rename it."
        if not all(is_a_variable(key, value) for key, value in file.variables_of(variant).items()):
            yield f"{dotted('variants', name)} has a variable that no program can be given. Correct it."
        if "" in variant.replace:
            yield f"{dotted('variants', name, 'replace')} has an empty key. Give the text to be replaced."
        if variant.only and not (variant.model or variant.system or variant.replace or variant.set):
            yield f"{dotted('variants', name, 'only')} says which calls a change is for. Add model, or leave it out."
