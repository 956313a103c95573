"""Reads and writes suite files. A suite is a list of regression tests, each with a tape and checks for its replay."""

import io
import os
import re
import tempfile
import textwrap
import tomllib
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
import tomli_w
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.analysis.runs import step_numbers
from playhead.config.validate import check_shape
from playhead.formats.files import atomic_write, read_lines, read_toml
from playhead.formats.recording import Recording
from playhead.formats.tape import write_tape
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.mocks import load_function, mocks_from, resolve_function_name
from playhead.replay.options import allowed_hosts
from playhead.replay.recordings import Cleaned, check_playable, mark_as_cleaned, read_ended_run, remove_secrets
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.projects import project_of, without_project
from playhead.schemas.runs import Run
from playhead.schemas.settings import Config, Dollars, RedactSettings, Seconds, ShortText, as_tuple
from playhead.session.process import is_valid_variable
from playhead.session.terminal import to_system_text

if TYPE_CHECKING:
    import jsonschema_rs

_MAX_SCHEMA_DEPTH = 100
_COMMENT_WIDTH = 120

_Amount = Annotated[int, Meta(ge=0)]
_Text = Annotated[str, Meta(min_length=1)]


_TomlValue = str | int | list[str]

_ZIP_NAME = "playhead-test-{name}.zip"
_HOW_TO_RUN = """\
# Unzip this where you start your agent, and run: playhead test {name}.toml
# To add it to an existing suite, copy the [[case]] and the tape.
"""
_EXAMPLE_COMMAND = """
# Put your agent here. {input} stands for the run's first message.
command = ["python", "agent.py", "{input}"]
"""

NEEDS_COMMAND = 'Put your agent\'s command at the top of the suite: command = ["python", "agent.py", "{input}"]'


class CaseExtras(NamedTuple):
    """What a new case has besides what its run shows."""

    comments: Sequence[str] = ()
    keys: Mapping[str, _TomlValue] = {}


_NO_EXTRAS = CaseExtras()


class CallPattern(Struct, frozen=True, forbid_unknown_fields=True):
    """A tool call with certain arguments, as an entry of `calls`, `calls_in_order` or `never_calls`."""

    tool: ShortText
    """The tool's name."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Arguments that the call must have. It may have others too. If the tape has one of them redacted, the case is
    inconclusive."""


class _SharedSettings(Struct, frozen=True, kw_only=True):
    """The keys that can be set for one case, or at the top of the file for all of them."""

    command: tuple[str, ...] = ()
    """The command that starts the agent, as a list of words. `{input}` stands for the recording's first user message.
    It can be left out only with `--model`, where Playhead then plays the agent's part."""
    cwd: _Text | None = None
    """The folder that the command runs in. Unset, it is the suite's folder."""
    env: dict[str, str] = field(default_factory=dict)
    """More environment variables for the command."""
    ignore: tuple[_Text, ...] = ()
    """Regular expressions for text to ignore when requests are matched, like `--ignore` of `playhead replay`."""
    ignore_paths: tuple[_Text, ...] = ()
    """JSON paths of values to ignore when requests are matched, like `--ignore-path`."""
    allow_tools: tuple[ShortText, ...] = ()
    """Tools that may run although they have side effects, like `--allow-tool`."""
    sandbox: bool | None = None
    """Whether to run the command on a throwaway layer over its project, like `--sandbox`. Each case gets its own."""
    allow_network: bool | _Text | tuple[_Text, ...] = ()
    """The hosts that an offline case may reach, or `true` for any. `false` in a case overrides the suite's hosts."""
    allow_unverified: bool | None = None
    """Whether to accept steps that cannot be verified, like `--allow-unverified`. Unset, they are not accepted."""
    via: tuple[_Text, ...] = ()
    """Variables to point at a service on the tape, each as `VAR=NAME`, like `--via`."""
    timeout_seconds: Seconds | None = None
    """How long a case may take before it fails. Unset, it is 600 seconds."""
    evaluators: tuple[ShortText, ...] = ()
    """Evaluators from `playhead.toml` that the replay must pass, by name. If one gives no verdict, or is unsure of a
    pass, the case is inconclusive. A judge calls its model even though the replay is offline."""


class Case(_SharedSettings, frozen=True, kw_only=True):
    """One regression test. It passes if its replay is `same`, every check holds and every mock fired."""

    tape: _Text
    """The tape to replay."""
    name: ShortText | None = None
    """The case's name in reports and for `-k`. Unset, it is the name of the tape."""
    mocks: _Text | None = None
    """A mocks file to apply during the replay."""
    must_match: bool = True
    """With `false`, only the checks decide when the case runs on another model. Offline, the replay must still be
    `same`."""
    calls: tuple[ShortText | CallPattern, ...] = ()
    """Tools that must be called, in any order. Each entry is a name, or a table with `tool` and `arguments`."""
    calls_in_order: tuple[ShortText | CallPattern, ...] = ()
    """Tools that must be called in this order. Other calls may come between them."""
    never_calls: tuple[ShortText | CallPattern, ...] = ()
    """Tools that must not be called."""
    text_contains: _Text | tuple[_Text, ...] = ()
    """Text that the last answer must contain, or a list of such texts."""
    text_matches: _Text | tuple[_Text, ...] = ()
    """A Python regular expression that must match somewhere in the last answer, or a list of them."""
    text_schema: _Text | dict[str, Any] | None = None
    """A JSON Schema that the last answer must fit, as a table or as the name of a JSON file. It cannot refer to other
    files or to URLs."""
    max_steps: _Amount | None = None
    """The most model calls and tool calls that the run may make together."""
    max_tokens: _Amount | None = None
    """The most tokens that the run may use. If the count is unknown, the case is inconclusive."""
    max_cost_usd: Dollars | None = None
    """The most that the run may cost, in US dollars. A call from the tape counts at its originally recorded cost. If
    the cost is unknown, the case is inconclusive.
    """
    exit_code: int | None = None
    """The code that the command must exit with."""
    python: _Text | None = None
    """A check of your own, as `FILE.py:FUNCTION`. The function gets a `playhead.Replay`, and passes by returning
    `True` or nothing."""

    @property
    def has_checks(self) -> bool:
        lists = (self.calls, self.calls_in_order, self.never_calls, self.text_contains, self.text_matches)
        values = (self.text_schema, self.max_steps, self.max_tokens, self.max_cost_usd, self.exit_code, self.python)
        return bool(self.evaluators) or any(lists) or any(value is not None for value in values)


class SuiteFile(_SharedSettings, frozen=True, kw_only=True):
    """The file that `playhead test` runs. Paths start at its folder.

    A key at the top applies to every case. A case adds to the top-level lists and to `env`, and overrides the other
    keys.
    """

    case: tuple[Case, ...] = ()
    """The cases, each written as a `[[case]]` table. There must be at least one."""


def read_suite(path: Path) -> SuiteFile:
    """Read a suite file as it is written."""
    table = read_toml(path)
    check_shape(table, SuiteFile, path)
    return msgspec.convert(msgspec.to_builtins(table), SuiteFile)


def load_cases(path: Path) -> list[Case]:
    """Read a suite's cases and check them, so that a mistake is reported before any case runs.

    Each case comes back with a unique name, the suite's settings, its schema loaded, and the absolute path of its
    Python function.
    """
    suite = read_suite(path)
    if not suite.case:
        raise PlayheadError(
            f"{path} has no [[case]], so it would prove nothing. Add one: playhead export RUN --suite {path}"
        )
    cases = []
    name_counts = Counter[str]()
    for number, written in enumerate(suite.case, 1):
        name = written.name or Path(written.tape).name.partition(".")[0] or written.tape
        name_counts[name] += 1
        if name_counts[name] > 1:
            name = f"{name} ({name_counts[name]})"

        case = replace(_with_system_paths(_inherit_settings(written, suite)), name=name)
        if isinstance(case.text_schema, str):
            case = replace(case, text_schema=_read_schema(path.parent / case.text_schema))
        if case.python:
            case = replace(case, python=resolve_function_name(case.python, path))
        _validate(case, path.parent, f"{path}: case[{number}]")
        cases.append(case)
    return cases


def _inherit_settings(case: Case, suite: SuiteFile) -> Case:
    hosts = (*allowed_hosts(suite.allow_network), *allowed_hosts(case.allow_network))
    if case.allow_network is False:
        hosts = ()
    return replace(
        case,
        command=case.command or suite.command,
        cwd=case.cwd or suite.cwd,
        env=suite.env | case.env,
        ignore=(*suite.ignore, *case.ignore),
        ignore_paths=(*suite.ignore_paths, *case.ignore_paths),
        allow_tools=(*suite.allow_tools, *case.allow_tools),
        sandbox=suite.sandbox if case.sandbox is None else case.sandbox,
        allow_network=hosts,
        allow_unverified=suite.allow_unverified if case.allow_unverified is None else case.allow_unverified,
        via=(*suite.via, *case.via),
        evaluators=tuple(dict.fromkeys((*suite.evaluators, *case.evaluators))),
        timeout_seconds=case.timeout_seconds or suite.timeout_seconds,
    )


def _with_system_paths(case: Case) -> Case:
    """Make a case's paths usable in any locale. A suite is UTF-8, even where the locale is ASCII."""
    paths = {key: getattr(case, key) for key in ("tape", "cwd", "mocks", "python", "text_schema")}
    return replace(case, **{key: to_system_text(path) for key, path in paths.items() if isinstance(path, str)})


def _read_schema(path: Path) -> dict[str, Any]:
    schema = jsontext.loads_or_none("".join(read_lines(path)))
    if not isinstance(schema, dict):
        raise PlayheadError(f"{path} is not a JSON object. Save the schema there as JSON.")
    if not jsontext.is_shallow(schema, _MAX_SCHEMA_DEPTH):
        raise PlayheadError(f"{path} is nested more than {_MAX_SCHEMA_DEPTH} levels deep. Flatten it with $defs.")
    return schema


def _validate(case: Case, folder: Path, place: str) -> None:
    # These three raise errors of their own.
    compile_ignores(case.ignore, case.ignore_paths)
    mocks_from(case.mocks, folder)
    if case.python:
        load_function(case.python)

    try:
        for pattern in as_tuple(case.text_matches):
            re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise PlayheadError(f"{place} has a text_matches that is not a valid regular expression: {error}.") from None
    try:
        compile_schema(case.text_schema or {})
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise PlayheadError(f"{place} has a text_schema that cannot be used: {reason}. Correct it.") from None

    if not (case.must_match or case.has_checks):
        raise PlayheadError(f"{place} has must_match = false and no check, so it could never fail. Add a check.")
    has_valid_env = all(is_valid_variable(name, value) for name, value in case.env.items())
    if not has_valid_env or "\0" in "".join(case.command):
        raise PlayheadError(
            f"{place} cannot be passed to a program. Remove any NUL character from command and env, "
            "and give each variable a name without '='."
        )


def compile_schema(schema: Any) -> "jsonschema_rs.Validator":
    """Build a JSON Schema validator. Raises ValueError if the schema is invalid.

    A reference to a URL is invalid too, because a test must stay offline.
    """
    import jsonschema_rs

    def refuse(address: str) -> Any:
        raise ValueError(f"it refers to {address}, and Playhead follows only references within the schema")

    return jsonschema_rs.validator_for(schema, retriever=refuse)


class SuiteEditor:
    """Adds cases to a suite file, which may not exist yet. The file's text and comments stay as they are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = SuiteFile()
        self._text = ""
        if path.exists():
            self._file = read_suite(path)
            self._text = "".join(read_lines(path))
        self._tapes = {(path.parent / case.tape).resolve() for case in self._file.case}
        self._new_cases: list[str] = []

    def uses_tape(self, tape: Path) -> bool:
        return tape.resolve() in self._tapes

    @property
    def allowed_tools(self) -> tuple[str, ...]:
        """The tools that the suite allows for all of its cases."""
        return self._file.allow_tools

    @property
    def has_command(self) -> bool:
        """Whether the suite sets a command for all of its cases."""
        return bool(self._file.command)

    def add_case(
        self, run: Run, tape: Path, command: Sequence[str], is_explicit: bool, extras: CaseExtras = _NO_EXTRAS
    ) -> None:
        """Add a case for the run. `save` writes it.

        `is_explicit` says that the user has just typed `command`. Otherwise `command` is the recorded command, which
        the case gets only if the suite has no command.
        """
        uses_suite_command = self.has_command and (tuple(command) == self._file.command or not is_explicit)
        if uses_suite_command:
            command = ()

        # The paths in the command start at the current folder, while a case runs in the suite's folder.
        folder = self.path.parent.resolve()
        cwd = None if folder == Path.cwd() else _relative_path(Path.cwd(), folder)

        self._new_cases.append(_format_case(run, _relative_path(tape.resolve(), folder), command, extras, cwd))
        self._tapes.add(tape.resolve())

    def save(self) -> None:
        """Append the new cases to the file."""
        cases = "\n".join(self._new_cases)
        text = f"{self._text.rstrip()}\n\n{cases}".lstrip()
        try:
            tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            raise PlayheadError(
                f"{self.path} has its cases in one list, so Playhead cannot add one. Write each as [[case]]."
            ) from None
        with atomic_write(self.path) as file:
            file.write(text.encode())


def build_test_zip(
    recording: Recording,
    command: Sequence[str],
    redact: RedactSettings,
    environment: Mapping[str, str],
    extras: CaseExtras = _NO_EXTRAS,
) -> tuple[str, bytes]:
    """Return the name and content of a zip with a run's tape and a suite that tests it.

    API keys are removed from the tape, as when a run is exported to a suite.
    """
    check_playable(recording)
    numbers = step_numbers(recording)
    name = tape_name(recording.run)
    tape = f"tapes/{name}.jsonl"

    recording = clean_for_suite(recording, redact, environment)
    suite = _format_suite(read_ended_run(recording, Config()), name, tape, command, extras)

    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        tape_file = Path(folder, "tape.jsonl")
        write_tape(recording, numbers, tape_file)
        archive.write(tape_file, tape)
        archive.writestr(f"{name}.toml", suite)
    return _ZIP_NAME.format(name=name), content.getvalue()


def format_test_command(run_id: str) -> str:
    """Return the shell command that unpacks a run's zip and runs its test."""
    name = tape_name(run_id)
    return f"unzip -o {_ZIP_NAME.format(name=name)} && playhead test {name}.toml"


def clean_for_suite(recording: Recording, redact: RedactSettings, environment: Mapping[str, str]) -> Recording:
    """Return a redacted copy that has no API keys either, since a suite's tapes end up in version control."""
    redact = replace(redact, keys=True)
    recording, _ = remove_secrets(recording, redact, environment)
    return mark_as_cleaned(recording, Cleaned(redact.active_presets))


def tape_name(run_id: str) -> str:
    """Return a safe file name for a run's tape, without a suffix: the run's label, or else a hash of its id.

    A project's run is named like `shop.ticket-1`. No label of that form gets a name of its own, so none can clash.
    """
    label = without_project(run_id)
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,60}", label):
        return short_hash(run_id)
    if label == run_id:
        return label
    return f"{project_of(run_id)}.{label}"


def _format_suite(run: Run, name: str, tape: str, command: Sequence[str], extras: CaseExtras) -> str:
    text = _HOW_TO_RUN.format(name=name)
    if not command:
        text += _EXAMPLE_COMMAND
    return f"{text}\n{_format_case(run, tape, command, extras)}"


def _format_case(run: Run, tape: str, command: Sequence[str], extras: CaseExtras, cwd: str | None = None) -> str:
    """Write a `[[case]]` that expects the tools which the run called."""
    title = " ".join(run.title.split())[:60]
    case: dict[str, _TomlValue] = {"name": title or run.id, "tape": tape}
    if command:
        case["command"] = list(command)
    if command and cwd:
        case["cwd"] = cwd

    tools = [step.tool.name for step in run.steps if step.tool and step.tool.name]
    if tools:
        case["calls"] = list(dict.fromkeys(tools))

    # If no exit code was recorded, the replay has nothing to compare with, so a crash after the last call would pass.
    went_well = run.status != "failed" and not run.cause
    if went_well and run.exit_code is None:
        case["exit_code"] = 0

    lines = [f"{key} = {_format_toml(value)}\n" for key, value in (case | dict(extras.keys)).items()]
    return "".join([*map(_format_comment, extras.comments), "[[case]]\n", *lines])


def _format_comment(text: str) -> str:
    """Wrap a text as comment lines. TOML allows no control character in them."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# ") + "\n"


def _format_toml(value: _TomlValue) -> str:
    """Format a value on one line. tomli_w alone would give each item of a list its own line."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_toml, value))}]"
    if isinstance(value, str):
        value = jsontext.replace_surrogates(value)
    return tomli_w.dumps({"key": value}).removeprefix("key = ").rstrip("\n")


def _relative_path(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path, start)).as_posix()
