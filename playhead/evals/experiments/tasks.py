"""An experiment's tasks, from CSV, TSV or JSON Lines.

Reads a CSV file as spreadsheets save it: with any separator, and with titles or blank lines around the table.

The text of a task file. Excel saves "CSV" in its system's code page, and does not say which.
"""

import codecs
import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from playhead.analysis.digests import label
from playhead.analysis.formatting import clipped
from playhead.analysis.statistics import MOST_TASKS
from playhead.config.validate import nearest
from playhead.formats.files import unicode_encoding
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.session.process import LONGEST_VARIABLE

_LARGEST_FILE_MB = 64

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WAYS_OUT = 'Save it as "CSV UTF-8", or name its encoding in the experiment, as in encoding = "cp932".'


class Decoded(NamedTuple):
    text: str  # its lines end in \n
    guess: str | None = None  # for the user to check


def read_text(path: Path, encoding: str | None) -> Decoded:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE_MB * 2**20 + 1)
    except OSError as error:
        raise PlayheadError(f"cannot read {path}: {error.strerror}. Paths start at the experiment's folder.") from None
    if len(data) > _LARGEST_FILE_MB * 2**20:
        raise PlayheadError(f"{path} is over the limit of {_LARGEST_FILE_MB} MB. Use fewer tasks, or paths as tasks.")
    if data.startswith(_WORKBOOKS):
        raise PlayheadError(f'{path} is a workbook. Save its sheet as "CSV UTF-8", and name that file.')
    text, guess = Decoded(_as_named(data, encoding, path)) if encoding else _as_found(data, path)
    return Decoded(re.sub(r"\r+\n|\r", "\n", text).removeprefix("\ufeff").removesuffix("\x1a"), guess)


def _as_named(data: bytes, encoding: str, path: Path) -> str:
    """A byte order mark beats the name, since the file may have been saved again."""
    is_marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode(unicode_encoding(data) if is_marked else encoding)
    except LookupError:
        raise PlayheadError(f"'{encoding}' is no encoding. Use a name such as gbk, big5, cp932 or cp1251.") from None
    except UnicodeError:
        raise PlayheadError(f"{path} is not in {encoding}. Correct the experiment's encoding, or remove it.") from None


def _as_found(data: bytes, path: Path) -> Decoded:
    """By the shape of the bytes: chardet and charset-normalizer both misread GBK files with little Chinese in them."""
    try:
        return Decoded(data.decode(encoding := unicode_encoding(data)))
    except UnicodeDecodeError as error:
        place = f"{path}, line {error.object.count(b'%c' % 10, 0, error.start) + 1}"
    lenient = data.decode(encoding, "replace")
    damage = lenient.count("\ufffd")
    if encoding != "utf-8-sig" or data.startswith(codecs.BOM_UTF8) or len(_beyond_ascii(lenient)) > 3 * damage:
        raise PlayheadError(f"{place} is not in the encoding of the rest. Retype that line, and save it as UTF-8.")
    for name, text in (("GBK", _chinese(data)), ("Windows-1252", _western(data))):
        if text:
            sample = clipped(next(line for line in text.splitlines() if not line.isascii()), 80)
            return Decoded(text, f"{path} is not UTF-8, and is read as {name}: “{sample}”. If not, set `encoding`.")
    raise PlayheadError(f"{place} is not UTF-8, nor plainly GBK or Windows-1252. {_WAYS_OUT}")


def _beyond_ascii(text: str) -> str:
    return re.sub(r"[\x00-\x7f]+", "", text)


def _chinese(data: bytes) -> str | None:
    """Much else is valid GBK, but comes out as rare characters, or as single ones inside Latin words."""
    try:
        others = _beyond_ascii(text := data.decode("gb18030"))
    except UnicodeDecodeError:
        return None
    common = len(others.encode("gb2312", "ignore").decode("gb2312"))
    inside = len(re.findall(r"(?<=[a-z])[\u4e00-\u9fff](?=[a-z])", text))
    return text if common - inside >= 0.8 * len(others) else None


def _western(data: bytes) -> str | None:
    """Its letters with accents stand among plain ones, where other scripts make whole words of such bytes."""
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    in_words = sum(map(len, re.findall(rb"[\x80-\xff]{3,}|(?:[\x81-\xfe][\x40-\xfe]){3,}(?<![A-Za-z])", data)))
    return text if in_words <= 0.2 * len(_beyond_ascii(text)) else None


OWN_COLUMNS = ("id", "tier", "expected", "input")

_SEPARATORS = (",", "\t", ";", "|")
_NONE = "\x1f"  # the separator of a single column, in which a comma is text
_HEAD_ROWS = 30


class CsvRow(NamedTuple):
    line: int
    cells: dict[str, object]


class Sheet(NamedTuple):
    rows: list[CsvRow]  # each has all columns, in lower case
    guess: str | None = None  # for the user to check


class _Header(NamedTuple):
    separator: str
    place: int  # among the rows that have something in them
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [column_name(cell) for cell in self.cells]


def column_name(cell: str) -> str:
    return " ".join(cell.replace("\u200b", "").replace("\ufeff", "").split()).lower()


def read_sheet(text: str, path: Path, used: Collection[str]) -> Sheet:
    """`used` are the columns that it should have."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    told = re.match(r'"?sep=(.)"?[,;\t]*\n', text)
    text = "\n" + text[told.end() :] if told else text
    if not (header := _header(text, (told[1],) if told else _SEPARATORS, {*map(column_name, used)})):
        return Sheet([])
    names, known = header.names, {*OWN_COLUMNS, *map(column_name, used)}
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise PlayheadError(f"{path} has two columns named '{clipped(twice[0], 60)}'. Rename one.")
    is_spaced = any(cell.startswith(" ") for cell in header.cells[1:])  # as in "id, input"
    is_single = len(names) == 1 and names[0] in known  # otherwise it may be a title
    rows = _rows(text, _NONE if is_single else header.separator, is_spaced, path)
    header_line, body = rows[header.place][0], rows[header.place + 1 :]
    body = [(line, cells) for line, cells in body if [*map(column_name, cells)] != names]  # where files were joined
    _check_widths(body, header, path)
    found = [
        CsvRow(line, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name})
        for line, cells in body
    ]
    if not header.place and not known.isdisjoint(names):
        return Sheet(found)
    above = ", and what is above it for a title" if header.place else ""
    return Sheet(found, f"{path}: line {header_line} is taken for the header{above}: {clipped(', '.join(names), 200)}")


def _header(text: str, separators: Collection[str], used: set[str]) -> _Header | None:
    """The row with all the used names, or else with Playhead's own: one of those alone may be a cell like any other.

    Of several, the one with the most of those names. Without any, the first row.
    """
    named, firsts = [], []
    for separator in separators:
        rows = [cells for _, cells in itertools.islice(_read(text, separator, False, strict=False), _HEAD_ROWS)]
        widths = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
        for place, cells in enumerate(rows):
            header = _Header(separator, place, cells)
            names = {*header.names} - {""}
            known = len(names & {*used, *OWN_COLUMNS})
            is_likely = known > 1 or known == len(names) or max(widths[:place], default=0) < widths[place]
            if known and (used <= names if used else is_likely):
                named.append((known, -place, header))
        firsts += [_Header(separator, 0, rows[0])] if rows else []
    if named:
        return max(named, key=lambda one: one[:2])[2]
    return max(firsts, key=lambda one: len(one.cells), default=None)


def _check_widths(body: list[tuple[int, list[str]]], header: _Header, path: Path) -> None:
    """A separator inside a text moves the rest of its row. An unnamed first column is an index, as from pandas."""
    names, is_even = header.names, len({len(cells) for _, cells in body}) == 1
    for line, cells in body:
        unnamed = (cell for place, cell in enumerate(cells) if place and not any(names[place : place + 1]))
        if any(cell.strip() for cell in unnamed) or (len(cells) > len(names) and not is_even):
            raise PlayheadError(
                f"{path}, line {line} has more cells than the header has names ({clipped(', '.join(names), 100)}). "
                f"Put a text that holds {header.separator!r} in double quotes, name the column, or remove a title."
            )


def _rows(text: str, separator: str, is_spaced: bool, path: Path) -> list[tuple[int, list[str]]]:
    """Tabs that no spreadsheet wrote may have a quote as a character like any other."""
    plain = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    may_be_plain = separator == "\t" and len({len(cells) for _, cells in plain}) == 1
    try:
        rows = list(_read(text, separator, is_spaced, strict=True))
    except csv.Error as error:
        if may_be_plain:
            return plain
        line, what = error.args[0], "does not end with one"
    else:
        merged = [line for line, cells in rows if may_be_plain and "\n" in "".join(cells)]
        if not merged:
            return rows
        line, what = merged[0], "takes in the next lines"
    raise PlayheadError(
        f"{path}, line {line}: a cell starts with a double quote, and {what}. "
        'Put the whole cell in quotes, and write each quote inside it twice, as "". Or use JSON Lines.'
    )


def _read(text: str, separator: str, is_spaced: bool, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that have something in them, each with its first line. Its csv.Error holds the line at fault."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=is_spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


_NO_TIER = "(no tier)"

_LONGEST_NAME = 200
_MOST_TIERS = 50
_DEEPEST = 100


@dataclass(frozen=True)
class Task:
    id: str
    tier: str | None
    row: dict[str, Any]
    line: int

    def value(self, column: str) -> Any:
        wanted = column_name(column)
        return self.row.get(column, next((one for name, one in self.row.items() if column_name(name) == wanted), None))

    def text(self, column: str) -> str:
        value = self.value(column)
        return jsontext.encodable(value if isinstance(value, str) else "" if value is None else _as_json(value))

    @property
    def as_json(self) -> str:
        return jsontext.encodable(_as_json(self.row))

    @property
    def title(self) -> str:
        others = (self.text(name) for name in self.row if name not in OWN_COLUMNS)
        return self.text("input") or next(filter(None, others), "")


@dataclass(frozen=True)
class TaskSet:
    tasks: list[Task]  # by id, so that sorting the file changes nothing
    tiers: list[str]  # as they first appear
    guesses: list[str]  # for the user to check

    @property
    def hash(self) -> str:
        """Of what the tasks say, however the file is saved."""
        return label(*(jsontext.canonical([task.id, task.row]) for task in self.tasks))

    @property
    def has_expected(self) -> bool:
        return any(task.text("expected").strip() for task in self.tasks)


def read_tasks(path: Path, used: Collection[str] = (), encoding: str | None = None) -> TaskSet:
    """`used` are the columns that a command names."""
    text, guess = read_text(path, encoding)
    if fenced := re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL):  # as copied from a chat
        text = fenced[1]
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text)
    rows, layout = (
        Sheet(list(itertools.islice(_json_rows(text, path), MOST_TASKS + 1)))
        if is_json
        else read_sheet(text, path, used)
    )
    if len(rows) == 1 and (lists := [name for name, one in rows[0].cells.items() if _is_a_list_of_tasks(name, one)]):
        raise PlayheadError(
            f"{path} is one object, with a list under '{lists[0][:60]}'. Make that list the whole file."
        )
    tasks, tiers = _tasks(rows, path)
    if not tasks:
        raise PlayheadError(f"{path} has no task. It needs a line of column names, and a line for each task.")
    for problem in _problems(tasks, list(dict.fromkeys(used))):
        raise PlayheadError(f"{path}{problem}")
    if len(tiers) > _MOST_TIERS:
        raise PlayheadError(f"{path} has {len(tiers)} tiers, and may have {_MOST_TIERS}. Rename that column.")
    if tiers and any(task.tier is None for task in tasks):
        tasks, tiers = [Task(one.id, one.tier or _NO_TIER, one.row, one.line) for one in tasks], [*tiers, _NO_TIER]
    return TaskSet(sorted(tasks, key=lambda task: (len(task.id), task.id)), tiers, list(filter(None, (guess, layout))))


def _is_a_list_of_tasks(name: str, value: object) -> bool:
    return name.lower() in ("tasks", "data", "items", "rows", "cases", "examples") and isinstance(value, list)


def _tasks(rows: Iterable[CsvRow], path: Path) -> tuple[list[Task], list[str]]:
    tasks: list[Task] = []
    tiers: dict[str, str] = {}
    for number, (line, cells) in enumerate(rows, 1):
        if number > MOST_TASKS:
            raise PlayheadError(f"{path} has more than {MOST_TASKS:,} tasks. Take a sample of them.")
        row: dict[str, Any] = {_own(name) or name: value for name, value in cells.items()}
        if len(row) < len(cells):
            raise PlayheadError(f"{path}, line {line} has a key twice, in different letter case. Keep one.")
        row |= {name: row[name].strip() for name in ("id", "tier", "expected") if isinstance(row.get(name), str)}
        task = Task("", None, row, line)
        tier = tiers.setdefault(_folded(task.text("tier")), task.text("tier")) if task.text("tier") else None
        row |= {"tier": tier} if tier and isinstance(row["tier"], str) else {}
        tasks.append(Task(task.text("id") or str(number), tier, row, line))
    return tasks, list(tiers.values())


def _folded(tier: str) -> str:
    return unicodedata.normalize("NFKC", tier).casefold().rstrip(".。")


def _own(name: str) -> str | None:
    return own if (own := column_name(name)) in OWN_COLUMNS else None


def _problems(tasks: list[Task], used: list[str]) -> Iterator[str]:
    columns = list(dict.fromkeys(column_name(name) for task in tasks for name in task.row))
    for name in (name for name in used if column_name(name) not in columns):
        near = nearest(name, [clipped(one, 40) for one in columns[:20]], "columns")
        yield f" has no column for {{{name}}}. {near} For the braces themselves, write {{{{{name}}}}}."
    lines: dict[str, int] = {}
    has_ids = any(task.text("id") for task in tasks)
    for task in tasks:
        place = f", line {task.line}"
        if missing := [name for name in used if task.value(name) is None]:
            yield f"{place} has no {missing[0]}, which a command needs. Add it."
        if used and not any(task.text(name).strip() for name in used):
            yield f"{place} has nothing under {used[0]}. Fill it in, or remove the line if it is no task."
        if has_ids and not task.text("id"):
            yield f"{place} has no id, and other tasks have one. Add it, or remove the line if it is no task."
        if task.id in lines:
            yield f"{place} has the id '{clipped(task.id, 60)}', as line {lines[task.id]} has. Give each task its own."
        lines[task.id] = task.line
        if max(len(task.id), len(task.tier or "")) > _LONGEST_NAME:
            yield f"{place} has an id or a tier of over {_LONGEST_NAME} characters. Shorten it."
        if len(task.as_json.encode()) > LONGEST_VARIABLE:
            yield (
                f"{place} is over {LONGEST_VARIABLE:,} bytes, too long to hand to a program. "
                "Have the agent read a file."
            )
        if any("\0" in task.text(name) for name in used):
            yield f"{place} has a NUL, which no argument can hold. Have the agent read PLAYHEAD_TASK."


def _json_rows(text: str, path: Path) -> Iterator[CsvRow]:
    """One object after another, however they are laid out, or a list of them."""
    decoder, between, at, line = json.JSONDecoder(), re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//).*)*+"), 0, 1
    while (start := _end_of(between, text, at)) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise PlayheadError(f"{path}, line {line} is not JSON: {error.msg}. Write one object a line.") from None
        except (RecursionError, ValueError):
            value = None
        if not isinstance(value, dict) or not jsontext.is_shallow(value, _DEEPEST):
            raise PlayheadError(f'{path}, line {line} is no plain JSON object. Write it like {{"input": "…"}}.')
        yield CsvRow(line, value)
        line += text.count("\n", start, at)


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
