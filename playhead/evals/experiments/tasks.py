"""Reads an experiment's tasks from CSV, TSV or JSON Lines, and checks that each can be given to the agent."""

import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import shorten
from playhead.analysis.statistics import MAX_TASKS
from playhead.config.shape import suggest_name
from playhead.evals.experiments.sheets import STANDARD_COLUMNS, Table, TableRow, normalize_column, read_csv
from playhead.formats.files import UndecodableTextError, decode_text, guess_code_pages
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.session.process import MAX_VARIABLE_BYTES

_MAX_FILE_MB = 64
_MAX_NAME_LENGTH = 200
_MAX_TIERS = 50
_MAX_JSON_DEPTH = 100

_NO_TIER = "(no tier)"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
_CODE_PAGE_NAMES = {"gb18030": "GBK", "cp1252": "Windows-1252"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TASK_LIST_KEYS = ("tasks", "data", "items", "rows", "cases", "examples")

_CODE_FENCE = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)  # around text that was copied from a chat
# Where the next JSON object starts, after any space, comments and punctuation of a list.
_NEXT_JSON_VALUE = re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//).*)*+(?=.)")


@dataclass(frozen=True)
class Task:
    """One row of the task file."""

    id: str
    tier: str | None
    row: dict[str, Any]
    line: int

    def value(self, column: str) -> Any:
        """Return the value in a column, in whatever letter case its name is written. None if there is none."""
        if column in self.row:
            return self.row[column]
        wanted = normalize_column(column)
        return next((value for name, value in self.row.items() if normalize_column(name) == wanted), None)

    def text(self, column: str) -> str:
        """Return the value in a column as text. A missing value is empty, and one that is not a string is JSON."""
        value = self.value(column)
        if value is None:
            return ""
        if isinstance(value, str):
            return jsontext.replace_surrogates(value)
        return _to_json(value)

    @property
    def as_json(self) -> str:
        return _to_json(self.row)

    @property
    def title(self) -> str:
        """The text to show for the task: its `input`, or else the first of the user's own columns that has any."""
        own_columns = [name for name in self.row if name not in STANDARD_COLUMNS]
        texts = map(self.text, ["input", *own_columns])
        return next(filter(None, texts), "")


def _to_json(value: object) -> str:
    return jsontext.replace_surrogates(json.dumps(value, ensure_ascii=False))


@dataclass(frozen=True)
class TaskSet:
    """The content of a task file."""

    tasks: list[Task]  # sorted by id, so that sorting the file changes nothing
    tiers: list[str]  # in the order of the file
    warnings: list[str]  # guesses about the file's encoding and header, for the user to check

    @property
    def hash(self) -> str:
        """A hash of what the tasks say, however the file is saved. Progress files store it."""
        return short_hash(*(jsontext.canonical([task.id, task.row]) for task in self.tasks))

    @property
    def has_expected(self) -> bool:
        return any(task.text("expected").strip() for task in self.tasks)


def read_tasks(path: Path, used_columns: Collection[str] = (), encoding: str | None = None) -> TaskSet:
    """Read a task file. Every task must have the `used_columns`, which are those that the commands refer to."""
    text, encoding_warning = _decode(_read_bytes(path), path, encoding)
    table = _parse_table(text, path, used_columns)
    tasks = _build_tasks(table.rows, path)
    if not tasks:
        raise PlayheadError(f"{path} has no task. It needs a line of column names, and a line for each task.")
    _validate_tasks(tasks, list(used_columns), path)

    tiers = list(dict.fromkeys(task.tier for task in tasks if task.tier))
    if len(tiers) > _MAX_TIERS:
        raise PlayheadError(f"{path} has {len(tiers)} tiers, and the limit is {_MAX_TIERS}. Rename that column.")
    if tiers and not all(task.tier for task in tasks):
        tasks = [replace(task, tier=task.tier or _NO_TIER) for task in tasks]
        tiers.append(_NO_TIER)

    tasks.sort(key=lambda task: (len(task.id), task.id))  # 9 comes before 10
    warnings = [warning for warning in (encoding_warning, table.warning) if warning]
    return TaskSet(tasks, tiers, warnings)


def _read_bytes(path: Path) -> bytes:
    max_bytes = _MAX_FILE_MB * 2**20
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise PlayheadError(f"cannot read {path}: {error.strerror}. Paths start at the experiment's folder.") from None
    if len(data) > max_bytes:
        raise PlayheadError(
            f"{path} is over the limit of {_MAX_FILE_MB} MB. Use fewer tasks, or keep long inputs in separate files."
        )
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise PlayheadError(f'{path} is a workbook. Save its sheet as "CSV UTF-8", and name that file.')
    return data


def _decode(data: bytes, path: Path, encoding: str | None) -> tuple[str, str | None]:
    """Return the file's text, and a warning if its encoding had to be guessed.

    Excel saves "CSV" in the code page of its system, and the file does not say which that is.
    """
    try:
        return decode_text(data, str(path), encoding), None
    except LookupError:
        raise PlayheadError(
            f"'{encoding}' is not an encoding. Use a name such as gbk, big5, cp932 or cp1251."
        ) from None
    except UndecodableTextError as error:
        cause = error.cause
    if encoding:
        raise PlayheadError(f"{cause}. Correct `encoding` in the experiment, or remove it.")

    code_page = next((guess for guess in guess_code_pages(data) if _is_plausible(guess, data)), None)
    if code_page is None:
        raise PlayheadError(
            f'{cause}. Save the file as "CSV UTF-8", or name its encoding in the experiment, as in encoding = "cp932".'
        )
    text = decode_text(data, str(path), code_page)
    sample = shorten(next(line for line in text.splitlines() if not line.isascii()), 80)
    guess = f"{path} is not UTF-8, so Playhead reads it as {_CODE_PAGE_NAMES[code_page]}"
    return text, f"{guess}: “{sample}”. If that looks wrong, set `encoding` in the experiment."


def _is_plausible(code_page: str, data: bytes) -> bool:
    """Rule out the two wrong guesses that short Western files invite."""
    if code_page == "gb18030":
        # Pairs such as "°C", or a curly apostrophe and "s", are also rare Chinese characters.
        # Text that is really Chinese has common ones too.
        return not data.decode(code_page).encode("gb2312", "ignore").isascii()
    # A UTF-8 file with one damaged line is valid Windows-1252, but all its other accents would be garbled.
    return data.decode("utf-8", "ignore").isascii()


def _parse_table(text: str, path: Path, used_columns: Collection[str]) -> Table:
    text = re.sub(r"\r+\n|\r", "\n", text)
    text = text.removeprefix("\ufeff").removesuffix("\x1a")  # a byte order mark, and the end-of-file mark of DOS
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced[1]

    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        table = Table(list(itertools.islice(_parse_json_rows(text, path), MAX_TASKS + 1)))
    else:
        table = read_csv(text, path, used_columns)
    if len(table.rows) > MAX_TASKS:
        raise PlayheadError(f"{path} has more than {MAX_TASKS:,} tasks. Take a sample of them.")
    if len(table.rows) == 1:
        _refuse_wrapped_list(table.rows[0], path)
    return table


def _parse_json_rows(text: str, path: Path) -> Iterator[TableRow]:
    """Yield one JSON object after another, however they are laid out. They may also be the items of a list."""
    decoder = json.JSONDecoder()
    line = 1
    end = 0
    while gap := _NEXT_JSON_VALUE.match(text, end):
        line += gap[0].count("\n")
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise PlayheadError(f"{path}, line {line} is not JSON: {error.msg}. Write one object per line.") from None
        except (RecursionError, ValueError):  # it is nested too deeply, or has a number that is too long
            value = None
        if not isinstance(value, dict) or not jsontext.is_shallow(value, _MAX_JSON_DEPTH):
            raise PlayheadError(f'{path}, line {line} is not a plain JSON object. Write it like {{"input": "…"}}.')
        yield TableRow(line, value)
        line += text.count("\n", gap.end(), end)


def _refuse_wrapped_list(only_row: TableRow, path: Path) -> None:
    """Refuse a file like `{"tasks": [...]}`, which would otherwise run as a single task."""
    for name, value in only_row.values.items():
        if name.lower() in _TASK_LIST_KEYS and isinstance(value, list):
            raise PlayheadError(f"{path} is one object, with a list under '{name}'. Make that list the whole file.")


def _build_tasks(rows: Sequence[TableRow], path: Path) -> list[Task]:
    """Give each row an id and a tier. Tiers that differ only in spelling, such as "Hard" and "hard", are merged."""
    tasks = []
    tier_spellings: dict[str, str] = {}
    for number, row in enumerate(rows, 1):
        values = _normalize_standard_columns(row, path)
        task = Task("", None, values, row.line)
        tier = task.text("tier")
        if tier:
            folded = unicodedata.normalize("NFKC", tier).casefold().rstrip(".。")
            tier = tier_spellings.setdefault(folded, tier)
            if isinstance(values["tier"], str):
                values["tier"] = tier
        tasks.append(replace(task, id=task.text("id") or str(number), tier=tier or None))
    return tasks


def _normalize_standard_columns(row: TableRow, path: Path) -> dict[str, Any]:
    """Put the names of Playhead's own columns in lower case, and strip the values that it compares."""
    values: dict[str, Any] = {}
    for name, value in row.values.items():
        key = normalize_column(name)
        if key not in STANDARD_COLUMNS:
            key = name
        if key in values:
            raise PlayheadError(f"{path}, line {row.line} has a key twice, in different letter case. Keep one.")
        values[key] = value
        if key in ("id", "tier", "expected") and isinstance(value, str):
            values[key] = value.strip()
    return values


def _validate_tasks(tasks: Sequence[Task], used_columns: Sequence[str], path: Path) -> None:
    _check_columns_exist(tasks, used_columns, path)
    has_ids = any(task.text("id") for task in tasks)
    lines_by_id: dict[str, int] = {}
    for task in tasks:
        problem = (
            _find_missing_value(task, used_columns)
            or _find_id_problem(task, has_ids, lines_by_id)
            or _find_unpassable_text(task, used_columns)
        )
        if problem:
            raise PlayheadError(f"{path}, line {task.line} {problem}")
        lines_by_id[task.id] = task.line


def _check_columns_exist(tasks: Sequence[Task], used_columns: Sequence[str], path: Path) -> None:
    names = itertools.chain.from_iterable(task.row for task in tasks)
    columns = list(dict.fromkeys(map(normalize_column, names)))
    for name in used_columns:
        if normalize_column(name) not in columns:
            suggestion = suggest_name(name, [shorten(column, 40) for column in columns[:20]], "columns")
            placeholder = "{" + name + "}"
            raise PlayheadError(
                f"{path} has no column for {placeholder}. {suggestion} "
                f"For the braces themselves, write {{{placeholder}}}."
            )


def _find_missing_value(task: Task, used_columns: Sequence[str]) -> str | None:
    for name in used_columns:
        if task.value(name) is None:
            return f"has no {name}, which a command needs. Add it."
    if used_columns and not any(task.text(name).strip() for name in used_columns):
        return f"has nothing under {used_columns[0]}. Fill it in, or remove the line if it is not a task."
    return None


def _find_id_problem(task: Task, has_ids: bool, lines_by_id: dict[str, int]) -> str | None:
    if has_ids and not task.text("id"):
        return "has no id, but other tasks have one. Add it, or remove the line if it is not a task."
    if task.id in lines_by_id:
        return f"has the id '{shorten(task.id, 60)}', as line {lines_by_id[task.id]} has. Give each task its own."
    if max(len(task.id), len(task.tier or "")) > _MAX_NAME_LENGTH:
        return f"has an id or a tier of over {_MAX_NAME_LENGTH} characters. Shorten it."
    return None


def _find_unpassable_text(task: Task, used_columns: Sequence[str]) -> str | None:
    if len(task.as_json.encode()) > MAX_VARIABLE_BYTES:
        return (
            f"is over {MAX_VARIABLE_BYTES:,} bytes, which is too long to pass to a program. Have the agent read a file."
        )
    if any("\0" in task.text(name) for name in used_columns):
        return "has a NUL character, which an argument cannot hold. Have the agent read PLAYHEAD_TASK."
    return None
