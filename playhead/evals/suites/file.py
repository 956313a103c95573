"""A run as a test to download: a zip of its tape and a suite that has its case.

Adds a run to a suite, as a tape that is fit to be committed.

A suite file.

A JSON Schema that an answer must fit.
"""

import io
import os
import re
import tempfile
import tomllib
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import tomli_w
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from playhead.analysis.digests import label
from playhead.analysis.runs import numbers_of
from playhead.config.validate import check_shape
from playhead.formats.files import read_lines, read_toml, replacing
from playhead.formats.recording import Recording
from playhead.formats.tape import write_tape
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.mocks import load_function, located, mocks_from
from playhead.replay.options import allowed_hosts
from playhead.replay.recordings import Cleaned, check_playable, cleaned, ended_run, marked
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Run
from playhead.schemas.settings import Config, Dollars, RedactSettings, Seconds, Word, each
from playhead.session.process import is_a_variable

if TYPE_CHECKING:
    import jsonschema_rs

_DEEPEST = 100


def schema_from(given: str | dict[str, Any] | None, folder: Path) -> dict[str, Any] | None:
    """A table as it is, and a name as that file's content."""
    if not isinstance(given, str):
        return given
    if not isinstance(schema := jsontext.loads_or_none("".join(read_lines(folder / given))), dict):
        raise PlayheadError(f"{folder / given} is not a JSON object. Save the schema there as JSON.")
    if not jsontext.is_shallow(schema, _DEEPEST):
        raise PlayheadError(f"{folder / given} is nested more than {_DEEPEST} levels deep. Flatten it with $defs.")
    return schema


def validator_of(schema: Any) -> "jsonschema_rs.Validator":
    """Raises ValueError for what is no schema. One that names a URL is refused, since a test is offline."""
    import jsonschema_rs

    def refuse(address: str) -> Any:
        raise ValueError(f"it refers to {address}, and only references within it are followed")

    return jsonschema_rs.validator_for(schema, retriever=refuse)


def misfit(schema: Any, text: str) -> str | None:
    try:
        value = jsontext.loads(jsontext.encodable(text))
    except ValueError:
        return "is not JSON"
    for error in validator_of(schema).iter_errors(value):
        place = "".join(f"/{part}" for part in error.instance_path)
        return f"does not fit its schema{f' at {place}' * bool(place)}: {error.message[:300]}"
    return None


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


class Suite:
    """A suite file that may not exist yet. Its text is kept, comments and all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = read_suite(path) if path.exists() else SuiteFile()
        self._text = "".join(read_lines(path)) if path.exists() else ""

    def has(self, tape: Path) -> bool:
        return any((self.path.parent / case.tape).resolve() == tape.resolve() for case in self._file.case)

    @property
    def has_a_command(self) -> bool:
        return bool(self._file.command)

    def add(self, run: Run, tape: Path, command: Sequence[str], is_given: bool) -> None:
        """A recorded command is the case's only if the suite has none, or if it was given now."""
        folder = self.path.parent.resolve()
        is_its_own = tuple(command) != self._file.command and (is_given or not self._file.command)
        cwd = _relative(Path.cwd(), folder) if folder != Path.cwd() else None  # the command's paths start there
        case = case_text(run, _relative(tape.resolve(), folder), command if is_its_own else (), cwd)
        text = f"{self._text.rstrip()}\n\n{case}".lstrip()
        try:
            tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            raise PlayheadError(
                f"{self.path} has its cases in one list, so none can be added. Write each as [[case]]."
            ) from None
        with replacing(self.path) as file:
            file.write(text.encode())


def tape_name(run: str) -> str:
    return run if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,60}", run) else label(run)


def case_text(run: Run, tape: str, command: Sequence[str], cwd: str | None = None) -> str:
    names = dict.fromkeys(step.tool.name for step in run.steps if step.tool and step.tool.name)
    case: dict[str, Any] = {"name": " ".join(run.title.split())[:60] or run.id, "tape": tape}
    if command:
        case |= {"command": list(command)} | ({"cwd": cwd} if cwd else {})
    case |= {"calls": list(names)} if names else {}
    if run.exit_code is None and run.status != "failed" and not run.cause:  # or a crash at the end would pass
        case["exit_code"] = 0
    return "[[case]]\n" + "".join(f"{key} = {_in_toml(value)}\n" for key, value in case.items())


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix()


def _in_toml(value: str | int | list[str]) -> str:
    """tomli_w would give each word of a list a line."""
    if isinstance(value, list):
        return f"[{', '.join(map(_in_toml, value))}]"
    return (
        tomli_w.dumps({"": jsontext.encodable(value) if isinstance(value, str) else value})
        .partition(" = ")[2]
        .rstrip("\n")
    )


_HEAD = """\
# Unzip this where you start your agent, and run: playhead test {name}.toml
# To add it to a suite that you have, copy the [[case]] and the tape.
"""
_NO_COMMAND = """
# Put your agent here. {input} stands for the run's first message.
command = ["python", "agent.py", "{input}"]
"""
_EDITED = "# This is a replay's tape. If it has edited prompts or results, the test passes once your agent has them.\n"
_FAILING = """\
# This run has a failure, and a faithful replay of that passes. Fix the agent, and then fork:
#   playhead replay {tape} --live-from miss --save {tape} -- CMD
"""


def bundle_of(
    recording: Recording, command: Sequence[str], redact: RedactSettings, environment: Mapping[str, str]
) -> tuple[str, bytes]:
    """Its file name and its bytes. The tape loses its keys, as one that is exported to a suite does."""
    check_playable(recording)
    numbers, name = numbers_of(recording), tape_name(recording.run)
    redact = replace(redact, keys=True)
    recording = marked(cleaned(recording, redact, environment)[0], Cleaned(redact.presets_in_force))
    run, tape = ended_run(recording, Config()), f"tapes/{name}.jsonl"
    suite = _HEAD.format(name=name) + _EDITED * bool(run.replay_of) + _FAILING.format(tape=tape) * bool(run.cause)
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        write_tape(recording, numbers, path := Path(folder, "tape.jsonl"))
        archive.write(path, tape)
        archive.writestr(f"{name}.toml", f"{suite}{_NO_COMMAND * (not command)}\n{case_text(run, tape, command)}")
    return f"playhead-test-{name}.zip", packed.getvalue()
