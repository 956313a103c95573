"""An experiment's tasks, from CSV, TSV or JSON Lines."""

import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playhead.analysis.digests import label
from playhead.analysis.paired import MOST_TASKS
from playhead.analysis.wording import clipped
from playhead.replay.experiments.encodings import read_text
from playhead.replay.experiments.sheets import OWN_COLUMNS, CsvRow, Sheet, column_name, read_sheet
from playhead.replay.programs import LONGEST_VARIABLE
from playhead.schemas import jsontext
from playhead.schemas.config_shape import nearest
from playhead.schemas.errors import PlayheadError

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
