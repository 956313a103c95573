"""Whether a trial succeeded: by the user's check, or by the task's `expected`.

Holds a replay to the checks of its case.

Runs the command with which a user judges an answer, and tells a failed answer from a check that broke.
"""

import logging
import re
import subprocess
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from playhead.analysis.formatting import call_text, clipped, dollars
from playhead.analysis.reading.tool_results import last_words
from playhead.evals.experiments.experiment import Match
from playhead.evals.experiments.tasks import Task
from playhead.evals.suites.file import Case, WantedCall, misfit
from playhead.journal.scrub import Scrubber
from playhead.replay.api import Replay, ToolCall
from playhead.replay.mocks import call, is_within, load_function
from playhead.schemas import jsontext
from playhead.schemas.exchange import REDACTED
from playhead.schemas.jsontext import encodable
from playhead.schemas.settings import each
from playhead.session.process import ProcessResult
from playhead.wire.values import as_text, obj

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 300

# Python, Node.js and Ruby exit with 1 when they crash, and also when they cannot even start the program.
_CRASH = re.compile(
    r"Traceback \(most recent call last\)|^(?:Syntax|Indentation|Tab)Error: |: No module named |^Node\.js v\d"
    r"|^\S+\.rb:\d+:in .*Error\)$",
    re.MULTILINE,
)


def verdict_of(code: int, stderr: str) -> bool | None:
    """None if the checker broke, which is no verdict. A failed assertion is one."""
    has_crashed = _CRASH.search(stderr) and "AssertionError" not in stderr
    return code == 0 if code == 0 or (code == 1 and not has_crashed) else None


def judged(command: Sequence[str], answer: str, environment: Mapping[str, str]) -> bool | None:
    try:
        done = subprocess.run(
            command, input=encodable(answer).encode(), env=environment, capture_output=True, timeout=PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("the check gave no verdict: %s", error)
        return None
    said = done.stderr.decode("utf-8", "replace")
    if (verdict := verdict_of(done.returncode, said)) is not None:
        return verdict
    log.warning("the check gave no verdict: it exited with %d: %r", done.returncode, (last_words(said) or "")[:200])
    return None


class CheckFailure(NamedTuple):
    text: str
    is_certain: bool = True  # otherwise the check could not be made


def flaws_of(case: Case, replay: Replay) -> Iterator[CheckFailure]:
    wanted = (one for one in (*case.calls, *case.calls_in_order, *case.never_calls) if not isinstance(one, str))
    if hidden := next((one for one in wanted if any(_is_hidden(one, call) for call in replay.calls)), None):
        yield CheckFailure(
            f"{_text(hidden)} cannot be checked, since the tape has that argument redacted", is_certain=False
        )
    else:
        yield from map(CheckFailure, _of_the_calls(case, replay.calls))
    yield from (
        CheckFailure(f'{flaw}; it is "{clipped(replay.text, 300)}"') for flaw in _of_the_text(case, replay.text)
    )
    steps = sum(step.kind != "http" for step in replay.steps)
    for name, used in (("max_steps", steps), ("max_tokens", replay.tokens), ("max_cost_usd", replay.cost_usd)):
        if (most := getattr(case, name)) is not None and used is None:
            yield CheckFailure(f"{name} cannot be checked, since a call has no usage or no price", is_certain=False)
        elif most is not None and used is not None and round(used, 12) > most:
            yield CheckFailure(
                f"{name} is {most:g}, and the run took {dollars(used) if name == 'max_cost_usd' else used}"
            )
    if case.exit_code and replay.exit_code is None:
        yield CheckFailure("exit_code cannot be checked without a command", is_certain=False)
    elif None not in (case.exit_code, replay.exit_code) and replay.exit_code != case.exit_code:
        yield CheckFailure(f"the command exited with {replay.exit_code}, and exit_code is {case.exit_code}")
    if case.python:
        yield from _by_function(case.python, replay)


def _of_the_calls(case: Case, calls: Sequence[ToolCall]) -> Iterator[str]:
    made = clipped(", ".join(call_text(one.name, one.arguments) for one in calls), 500) or "none"
    for wanted in case.calls:
        if not any(_fits(wanted, one) for one in calls):
            yield f"{_text(wanted)} was not called; the calls were: {made}"
    rest = iter(calls)
    if late := next((wanted for wanted in case.calls_in_order if not any(_fits(wanted, one) for one in rest)), None):
        yield f"{_text(late)} was not called in its turn; the calls were: {made}"
    for wanted in case.never_calls:
        if found := next((one for one in calls if _fits(wanted, one)), None):
            yield f"{call_text(found.name, found.arguments)} was called, and never_calls has it"


def _fits(wanted: str | WantedCall, call: ToolCall) -> bool:
    if isinstance(wanted, str):
        return call.name == wanted
    return call.name == wanted.tool and (not wanted.arguments or is_within(wanted.arguments, call.arguments))


def _is_hidden(wanted: WantedCall, call: ToolCall) -> bool:
    given = {name: value for name, value in obj(call.arguments).items() if name in wanted.arguments}
    return call.name == wanted.tool and REDACTED in as_text(given) and not _fits(wanted, call)


def _text(wanted: str | WantedCall) -> str:
    return wanted if isinstance(wanted, str) else call_text(wanted.tool, wanted.arguments)


def _of_the_text(case: Case, text: str) -> Iterator[str]:
    yield from (f"the answer does not contain '{part}'" for part in each(case.text_contains) if part not in text)
    yield from (f"the answer does not match '{one}'" for one in each(case.text_matches) if not re.search(one, text))
    if case.text_schema is not None and (problem := misfit(case.text_schema, text)):
        yield f"the answer {problem}"


def _by_function(name: str, replay: Replay) -> Iterator[CheckFailure]:
    function = name.rpartition(":")[2]
    try:
        said = call(load_function(name), replay)
    except AssertionError as error:
        yield CheckFailure(f"{function} failed: {clipped(str(error), 500) or 'an assertion did not hold'}")
    except (Exception, SystemExit) as error:
        yield CheckFailure(f"{function} raised {type(error).__name__}: {clipped(str(error), 500)}")
    else:
        if said is not None and said is not True:
            yield CheckFailure(f"{function} returned {clipped(repr(said), 500)}, and only True or nothing passes")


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
