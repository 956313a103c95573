"""Reads an experiment's tasks from CSV, TSV or JSON Lines, and checks that each can be given to the agent.

CSV is read as spreadsheets and people save it: with any separator, and with titles or blank lines around the table.
Where a file could be read in two ways, it is refused or the guess is reported. No row is dropped silently.
"""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import shorten
from playhead.analysis.statistics import MAX_TASKS
from playhead.config.validate import suggest_name
from playhead.formats.files import UndecodableTextError, decode_text, guess_code_pages
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.session.process import MAX_VARIABLE_BYTES

STANDARD_COLUMNS = ("id", "tier", "expected", "input")

_SEPARATORS = (",", "\t", ";", "|")
_NO_SEPARATOR = "\x1f"  # for a table with one column, in which a comma is just text
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n')  # Excel's way to name the separator
_MAX_HEADER_ROW = 30


class TableRow(NamedTuple):
    """A row's values by column name, and the line of the file on which it starts."""

    line: int
    values: dict[str, object]


class Table(NamedTuple):
    """The rows of a task file."""

    rows: list[TableRow]
    warning: str | None = None  # a guess about the header, for the user to check


class _RawRow(NamedTuple):
    line: int
    cells: list[str]


class _Header(NamedTuple):
    separator: str
    position: int  # among the rows that are not blank
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [normalize_column(cell) for cell in self.cells]


class _QuoteError(Exception):
    """A quoted cell is malformed."""

    def __init__(self, line: int) -> None:
        self.line = line


def normalize_column(name: str) -> str:
    """Return a column's name in lower case, without invisible characters or extra spaces."""
    visible = name.replace("\u200b", "").replace("\ufeff", "")
    return " ".join(visible.split()).lower()


def read_csv(text: str, path: Path, used_columns: Collection[str]) -> Table:
    """Parse a table whose lines end in `\\n`.

    `used_columns` are the expected column names, which identify the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separators: Sequence[str] = _SEPARATORS
    if declared := _SEPARATOR_LINE.match(text):
        separators = [declared[1]]
        text = "\n" + text[declared.end() :]  # the blank line keeps the line numbers right

    used = set(map(normalize_column, used_columns))
    header = _find_header(text, separators, used)
    if header is None:
        return Table([])
    names = header.names
    _check_unique(names, path)
    has_known_name = not used.union(STANDARD_COLUMNS).isdisjoint(names)

    # A lone name that Playhead does not know may be a title, so that table is still split.
    is_single_column = len(names) == 1 and has_known_name
    separator = _NO_SEPARATOR if is_single_column else header.separator
    skip_spaces = any(cell.startswith(" ") for cell in header.cells[1:])  # as in "id, input"
    raw_rows = _parse_strictly(text, separator, skip_spaces, path)

    # Skip repeats of the header, which appear where two files were concatenated.
    body = [row for row in raw_rows[header.position + 1 :] if list(map(normalize_column, row.cells)) != names]
    _check_widths(body, header, path)
    rows = [_name_cells(row, names) for row in body]
    if header.position == 0 and has_known_name:
        return Table(rows)

    guess = f"line {raw_rows[header.position].line} is read as the header"
    if header.position > 0:
        guess += ", and what is above it as a title"
    return Table(rows, f"{path}: {guess}: {shorten(', '.join(names), 200)}")


def _name_cells(row: _RawRow, names: Sequence[str]) -> TableRow:
    pairs = itertools.zip_longest(names, row.cells, fillvalue="")
    return TableRow(row.line, {name: cell for name, cell in pairs if name})


def _find_header(text: str, separators: Sequence[str], used: set[str]) -> _Header | None:
    """Try each separator on the first rows, and choose the earliest row that has the most known column names.

    If no row looks like a header, choose the first one, with the separator that gives it the most cells.
    """
    known = used.union(STANDARD_COLUMNS)
    candidates = []
    first_rows = []
    for separator in separators:
        rows = [row.cells for row in itertools.islice(_parse(text, separator), _MAX_HEADER_ROW)]
        for position, cells in enumerate(rows):
            header = _Header(separator, position, cells)
            if _may_be_header(header, rows[:position], used):
                candidates.append(header)
        if rows:
            first_rows.append(_Header(separator, 0, rows[0]))

    if candidates:
        return max(candidates, key=lambda header: (len(known.intersection(header.names)), -header.position))
    return max(first_rows, key=lambda header: len(header.cells), default=None)


def _may_be_header(header: _Header, rows_above: Sequence[list[str]], used: set[str]) -> bool:
    names = set(header.names) - {""}
    if used:
        return used <= names
    standard = names.intersection(STANDARD_COLUMNS)
    if not standard:
        return False
    # A single word such as "input" could also be a task's text, so it needs more evidence.
    is_widest_so_far = all(_count_filled(cells) < _count_filled(header.cells) for cells in rows_above)
    return len(standard) > 1 or standard == names or is_widest_so_far


def _count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _check_unique(names: Sequence[str], path: Path) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise PlayheadError(f"{path} has two columns named '{shorten(name, 60)}'. Rename one.")


def _check_widths(body: Sequence[_RawRow], header: _Header, path: Path) -> None:
    """Refuse a row with too many cells, because an unquoted separator has probably shifted its columns."""
    names = header.names
    # The first column may lack a name, as the index that pandas writes does.
    named_columns = {0} | {index for index, name in enumerate(names) if name}
    is_ragged = len({len(row.cells) for row in body}) > 1
    for row in body:
        has_unnamed_text = any(cell.strip() for index, cell in enumerate(row.cells) if index not in named_columns)
        if has_unnamed_text or (is_ragged and len(row.cells) > len(names)):
            raise PlayheadError(
                f"{path}, line {row.line} has more cells than the header has names ({shorten(', '.join(names), 100)}). "
                f"Put double quotes around text that contains {header.separator!r}, name the column, or remove a title."
            )


def _parse_strictly(text: str, separator: str, skip_spaces: bool, path: Path) -> list[_RawRow]:
    """Parse all rows, and refuse a quote that would silently change them."""
    # In a TSV file that no spreadsheet wrote, a quote may be a character like any other.
    unquoted_rows = _split_at_tabs(text) if separator == "\t" else None
    try:
        rows = list(_parse(text, separator, skip_spaces, strict=True))
    except _QuoteError as error:
        if unquoted_rows:
            return unquoted_rows
        raise _explain_quote(path, error.line, "does not end with one") from None
    if unquoted_rows:
        for row in rows:
            if any("\n" in cell for cell in row.cells):
                raise _explain_quote(path, row.line, "continues over the next lines")
    return rows


def _split_at_tabs(text: str) -> list[_RawRow] | None:
    """Split each line at its tabs, ignoring quotes. Return None unless all rows come out equally wide."""
    rows = [_RawRow(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    widths = {len(row.cells) for row in rows}
    return rows if len(widths) == 1 else None


def _explain_quote(path: Path, line: int, problem: str) -> PlayheadError:
    return PlayheadError(
        f"{path}, line {line}: a cell starts with a double quote, and {problem}. "
        'Put the whole cell in quotes, and write each quote inside it twice, as "". Or use JSON Lines.'
    )


def _parse(text: str, separator: str, skip_spaces: bool = False, strict: bool = False) -> Iterator[_RawRow]:
    """Yield the rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=skip_spaces, strict=strict)
    line = 1
    try:
        for cells in reader:
            if _count_filled(cells):
                yield _RawRow(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise _QuoteError(line) from None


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
        """Return the value in a column as text. A missing value is empty, and a non-string value is written as JSON."""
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
        """The text to show for the task: its `input`, or else the first of the user's own columns that has text."""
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
    """Return whether a guessed code page is plausible. This rules out two common misreadings of short Western files."""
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
