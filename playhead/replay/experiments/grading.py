"""Whether a trial succeeded: by the user's check, or by the task's `expected`."""

import re
import unicodedata
from typing import NamedTuple

from playhead.analysis.wording import clipped
from playhead.journal.scrub import Scrubber
from playhead.replay.checker import PATIENCE_SECONDS, verdict_of
from playhead.replay.experiments.file import Match
from playhead.replay.experiments.processes import ProcessResult
from playhead.replay.experiments.tasks import Task
from playhead.schemas import jsontext

_LONGEST_SCRUBBED = 100_000


class ScoreResult(NamedTuple):
    passed: bool | None
    note: str = ""
    is_near: bool = False  # it failed, but `contains` would have passed it


def by_check(check: ProcessResult, scrubber: Scrubber) -> ScoreResult:
    if check.is_overdue:
        return ScoreResult(None, f"the check had not ended after {PATIENCE_SECONDS} s")
    passed = verdict_of(check.code, check.stderr.decode("utf-8", "replace"))
    said = check.last_words(scrubber)
    if passed is None:
        return ScoreResult(None, f"the check exited with {check.code}: {said}".removesuffix(": "))
    last_line = check.stdout.decode("utf-8", "replace").strip().rpartition("\n")[2]
    return ScoreResult(passed, _quoted(last_line, scrubber) or said)


def by_expected(task: Task, stdout: bytes, match: Match, scrubber: Scrubber) -> ScoreResult:
    answer, expected = _plain(stdout.decode("utf-8-sig", "replace")), _plain(task.text("expected"))
    is_inside = _is_inside(expected, answer)
    if match == "last_line":
        answer = answer.rpartition("\n")[2].strip()
    if match == "contains":
        passed = is_inside
    elif isinstance(task.value("expected"), str):
        passed = answer == expected
    else:
        passed = jsontext.canonical(jsontext.loads_or_none(answer)) == jsontext.canonical(task.value("expected"))
    note = "" if passed else f"expected “{_quoted(expected, scrubber)}”, and got “{_quoted(answer, scrubber)}”"
    return ScoreResult(passed, note, is_inside and not passed)


def _quoted(text: str, scrubber: Scrubber) -> str:
    """Scrubbed before it is shortened, so that no key is cut in two."""
    return clipped(scrubber.text(text[:_LONGEST_SCRUBBED], is_error=True), 200)


def _plain(text: str) -> str:
    return "\n".join(line.rstrip() for line in unicodedata.normalize("NFC", text).strip().splitlines())


def _is_inside(expected: str, answer: str) -> bool:
    """As a whole: 42 is not in 142, 42.5 or -42, nor "no" in "know". Chinese and the like have no edges to words."""
    wanted, said = (" ".join(text.casefold().split()) for text in (expected, answer))
    letter = r"[^\W\u0e00-\u0eff\u3040-\u9fff]"
    before = rf"(?<!{letter})" * bool(re.match(letter, wanted)) + r"(?<!\d[.,])(?<![-−])" * wanted[:1].isdecimal()
    after = rf"(?!{letter})" * bool(re.match(letter, wanted[-1:])) + r"(?![.,]\d)" * wanted[-1:].isdecimal()
    return re.search(before + re.escape(wanted) + after, said) is not None
