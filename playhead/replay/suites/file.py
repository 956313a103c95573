"""A suite file."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from playhead.replay.functions import load_function, located
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.mocks.file import mocks_from
from playhead.replay.plan import allowed_hosts
from playhead.replay.programs import is_a_variable
from playhead.replay.suites.text_schemas import schema_from, validator_of
from playhead.schemas.config import Dollars
from playhead.schemas.config_shape import check_shape
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import read_toml
from playhead.schemas.policy import Seconds, Word, each

_Amount = Annotated[int, Meta(ge=0)]
_Text = Annotated[str, Meta(min_length=1)]


class WantedCall(Struct, frozen=True, forbid_unknown_fields=True):
    tool: Word
    arguments: dict[str, Any] = field(default_factory=dict)  # among the call's


class _Shared(Struct, frozen=True, kw_only=True):
    """What a suite may set for all of its cases."""

    command: tuple[str, ...] = ()
    cwd: _Text | None = None
    env: dict[str, str] = field(default_factory=dict)
    ignore: tuple[_Text, ...] = ()
    allow_tools: tuple[Word, ...] = ()
    allow_network: bool | _Text | tuple[_Text, ...] = ()
    allow_unverified: bool | None = None
    via: tuple[_Text, ...] = ()
    timeout_seconds: Seconds | None = None


class Case(_Shared, frozen=True, kw_only=True):
    tape: _Text
    name: Word | None = None
    mocks: _Text | None = None
    must_match: bool = True
    calls: tuple[Word | WantedCall, ...] = ()
    calls_in_order: tuple[Word | WantedCall, ...] = ()
    never_calls: tuple[Word | WantedCall, ...] = ()
    text_contains: _Text | tuple[_Text, ...] = ()
    text_matches: _Text | tuple[_Text, ...] = ()
    text_schema: _Text | dict[str, Any] | None = None
    max_steps: _Amount | None = None
    max_tokens: _Amount | None = None
    max_cost_usd: Dollars | None = None
    exit_code: int | None = None
    python: _Text | None = None

    @property
    def has_checks(self) -> bool:
        """The checks are the fields from `calls` on."""
        names = self.__struct_fields__
        return any(getattr(self, name) not in (None, ()) for name in names[names.index("calls") :])


class SuiteFile(_Shared, frozen=True, kw_only=True):
    case: tuple[Case, ...] = ()


def read_suite(path: Path) -> SuiteFile:
    check_shape(table := read_toml(path), SuiteFile, path)
    return msgspec.convert(msgspec.to_builtins(table), SuiteFile)


def load_cases(path: Path) -> list[Case]:
    """Each with a name of its own, the suite's settings, its schema read and the absolute path of its function."""
    suite, cases, seen = read_suite(path), [], Counter[str]()
    if not suite.case:
        raise PlayheadError(
            f"{path} has no [[case]], so it would prove nothing. Add one: playhead export RUN --suite {path}"
        )
    for number, case in enumerate(suite.case, 1):
        seen[name := case.name or Path(case.tape).name.partition(".")[0] or case.tape] += 1
        case = replace(
            case,
            name=name if seen[name] == 1 else f"{name} ({seen[name]})",
            command=case.command or suite.command,
            cwd=case.cwd or suite.cwd,
            env=suite.env | case.env,
            ignore=(*suite.ignore, *case.ignore),
            allow_tools=(*suite.allow_tools, *case.allow_tools),
            allow_network=_allowed_hosts(suite, case),
            allow_unverified=suite.allow_unverified if case.allow_unverified is None else case.allow_unverified,
            via=(*suite.via, *case.via),
            timeout_seconds=case.timeout_seconds or suite.timeout_seconds,
            text_schema=schema_from(case.text_schema, path.parent),
            python=case.python and located(case.python, path),
        )
        for problem in _problems(case, path.parent):
            raise PlayheadError(f"{path}: case[{number}] {problem}")
        cases.append(case)
    return cases


def _allowed_hosts(suite: SuiteFile, case: Case) -> tuple[str, ...]:
    if case.allow_network is False:
        return ()
    return (*allowed_hosts(suite.allow_network), *allowed_hosts(case.allow_network))


def _problems(case: Case, folder: Path) -> Iterator[str]:
    compile_ignores(case.ignore)
    mocks_from(case.mocks, folder)
    if case.python:
        load_function(case.python)
    for pattern in each(case.text_matches):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            yield f"has a text_matches that is no regular expression: {error}. Correct it."
    try:
        validator_of(case.text_schema or {})
    except ValueError as error:
        yield f"has a text_schema that cannot be used: {str(error).splitlines()[0]}. Correct it."
    if not (case.must_match or case.has_checks):
        yield "has must_match = false and no check, so it could never fail. Add a check."
    if not all(is_a_variable(name, value) for name, value in case.env.items()) or "\0" in "".join(case.command):
        yield "has a variable or a word that no program can be given. Correct it."
