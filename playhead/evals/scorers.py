"""Scorers decide whether an agent succeeded. Comparisons, experiments and suites all judge through `Scorer`.

Three are here: the user's check command, a task's expected answer, and the checks of a suite's case. The evaluators of
the settings are in `evaluators/`.
"""

import asyncio
import copy
import json
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import msgspec

from playhead.analysis.conversation import read_conversation
from playhead.analysis.formatting import format_call, format_cost, shorten
from playhead.evals.batch import BatchProcesses
from playhead.evals.experiments.tasks import Task
from playhead.evals.suites.file import CallPattern, Case, compile_schema
from playhead.formats.recording import Recording
from playhead.journal.scrub import Scrubber
from playhead.replay.api import Replay, ToolCall
from playhead.replay.mocks import call_function, is_subset, load_function
from playhead.replay.recordings import find_task, read_run_as_paid
from playhead.schemas import jsontext
from playhead.schemas.events import MAX_NOTE_LENGTH, Scored, ScoreRemoved, ScoreSource
from playhead.schemas.marks import REDACTED
from playhead.schemas.outcome import Outcome
from playhead.schemas.runs import Run
from playhead.schemas.settings import Config, as_tuple
from playhead.session.process import ProcessResult, task_as_variable
from playhead.wire.values import as_dict, to_text

MatchMode = Literal["exact", "last_line", "contains"]

_CHECK_TIMEOUT_SECONDS = 300
_MAX_QUOTED_CHARACTERS = 500
_MAX_SCRUBBED_CHARACTERS = 100_000

# Python, Node.js and Ruby exit with 1 when they crash or cannot load the program, just as a check does for a failure.
_CRASH = re.compile(
    r"Traceback \(most recent call last\)|^(?:Syntax|Indentation|Tab)Error: |: No module named |^Node\.js v\d"
    r"|^\S+\.rb:\d+:in .*Error\)$",
    re.MULTILINE,
)
# A letter or digit of a script that puts spaces between its words, which Thai, Lao, Japanese and Chinese do not.
_WORD_CHARACTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff]"


@dataclass(frozen=True, kw_only=True)
class Sample:
    """What an agent did, for a scorer to judge."""

    answer: bytes
    """The agent's stdout in an experiment. Otherwise all of its answers to the user, as UTF-8."""

    is_stdout: bool = False
    """Whether `answer` is the agent's stdout."""

    task: str = ""
    """What the agent was asked: a task's row as JSON in an experiment, and otherwise the run's first message."""

    replay: Replay | None = None
    """How the replay went. Only a suite provides it."""

    run: Run | None = None
    recording: Recording | None = None

    source: Recording | None = None
    """The recording that this run replays. A route's `require` that held for it also holds for a judge."""

    @classmethod
    def of(cls, recording: Recording, config: Config, *, source: Recording | None = None) -> Self:
        """Read a whole run. Its scores are left out, so that no scorer is swayed by an earlier verdict."""
        unscored = copy.copy(recording)
        unscored.events = [event for event in recording.events if event.kind not in (Scored.KIND, ScoreRemoved.KIND)]
        run = read_run_as_paid(unscored, config)
        answers = "\n\n".join(read_conversation(run, unscored).answers)
        return cls(
            answer=jsontext.replace_surrogates(answers).encode(),
            task=task_as_variable(find_task(unscored)),
            run=run,
            recording=unscored,
            source=source,
        )

    def step_id(self, number: int | None) -> str | None:
        """Return the id of the step with this number, or None if the run has no such step."""
        steps = self.run.steps if self.run else ()
        return next((step.id for step in steps if step.n == number), None)


@dataclass(frozen=True)
class ScoreResult:
    """A scorer's judgement of one sample."""

    outcome: Outcome
    reasons: tuple[str, ...] = ()
    """Explanations for the user."""

    is_near_miss: bool = False
    """The answer failed, but has the expected text among other words."""

    value: float | None = None
    step: str | None = None
    """The id of the step that the result points to."""

    quotes: tuple[str, ...] = ()
    unsure: bool = False
    cost_usd: float | None = 0.0
    """What the scorer's own model calls cost, or None if that is unknown."""

    may_retry: bool = False
    """There is no verdict for a reason that may pass, such as a provider's outage."""

    @classmethod
    def failed(cls, reason: str) -> Self:
        return cls(Outcome.FAILED, (reason,))

    @classmethod
    def inconclusive(cls, reason: str) -> Self:
        return cls(Outcome.INCONCLUSIVE, (reason,))

    @classmethod
    def error(cls, reason: str) -> Self:
        return cls(Outcome.ERROR, (reason,))

    @classmethod
    def combine(cls, results: Iterable[Self]) -> Self:
        """Merge several results into one that has the worst outcome and all the reasons. An empty list counts as a
        pass.
        """
        outcomes = {Outcome.PASSED}
        reasons: list[str] = []
        for result in results:
            outcomes.add(result.outcome)
            reasons += result.reasons
        worst_first = (Outcome.ERROR, Outcome.FAILED, Outcome.INCONCLUSIVE, Outcome.PASSED)
        return cls(min(outcomes, key=worst_first.index), tuple(reasons))

    @property
    def passed(self) -> bool | None:
        """The outcome as reports store it: true, false, or None if there is no verdict."""
        return {Outcome.PASSED: True, Outcome.FAILED: False}.get(self.outcome)

    @property
    def note(self) -> str:
        return "; ".join(self.reasons)

    def explain_no_verdict(self, name: str) -> str:
        """Say why the evaluator `name`, whose result this is, neither passed nor failed the run."""
        if self.value is not None:
            return f"{name} gave the value {self.value:g} but no verdict. Set its pass_mark"
        return f"{name} gave no verdict: {self.note}"

    def as_scored(self, name: str, source: ScoreSource = "evaluator") -> Scored | None:
        """Return the score to record, or None if there is neither a verdict nor a value."""
        if self.passed is None and self.value is None:
            return None
        note = self.note[:MAX_NOTE_LENGTH]
        return Scored(self.passed, name, note, self.value, self.step, source, self.quotes, self.unsure)


class Scorer(Protocol):
    """Judges what an agent did. Many samples are scored at once, so blocking work belongs in a thread."""

    async def score(self, sample: Sample) -> ScoreResult: ...


@dataclass(frozen=True)
class CommandScorer:
    """Asks the user's check command, which gets the answer on stdin and the task in `PLAYHEAD_TASK`.

    `PLAYHEAD_RUN_FILE` names a private file with the whole run as JSON, which lasts as long as the command.
    The command exits with 0 for a pass and with 1 for a failure. Any other code, a crash or a timeout means that the
    check is broken, which is never a pass. Its last line of output becomes the reason.
    `score` raises PlayheadError if the command cannot start.
    """

    command: Sequence[str]
    environment: Mapping[str, str]
    processes: BatchProcesses
    scrubber: Scrubber
    may_leave_children: bool = False
    """Whether processes that the check starts may outlive it."""
    timeout_seconds: float = _CHECK_TIMEOUT_SECONDS

    async def score(self, sample: Sample) -> ScoreResult:
        result = await asyncio.to_thread(self._run, sample)
        if result.timed_out:
            return ScoreResult.error(f"the check had not ended after {self.timeout_seconds:g} s")

        outcome = check_outcome(result.exit_code, result.stderr.decode("utf-8", "replace"))
        error_line = result.error_line(self.scrubber)
        if outcome is Outcome.ERROR:
            return ScoreResult.error(f"the check exited with {result.exit_code}: {error_line}".removesuffix(": "))
        output_line = _last_line(result.stdout.decode("utf-8", "replace").strip())
        return ScoreResult(outcome, (_excerpt(output_line, self.scrubber) or error_line,))

    def _run(self, sample: Sample) -> ProcessResult:
        environment = {**self.environment, "PLAYHEAD_TASK": sample.task}
        with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
            if sample.run and sample.recording is not None:
                run_file = Path(folder, "run.json")
                run_file.touch(mode=0o600)
                run_file.write_bytes(_run_as_json(sample.run, sample.recording))
                environment["PLAYHEAD_RUN_FILE"] = str(run_file)
            return self.processes.run(
                self.command, environment, self.timeout_seconds, sample.answer, self.may_leave_children
            )


def _run_as_json(run: Run, recording: Recording) -> bytes:
    """Write a run as the JSON API does, and add its conversation."""
    conversation = read_conversation(run, recording)
    document = msgspec.structs.asdict(run) | {
        "conversation": conversation.entries,
        "user_turns": conversation.user_turns,
        "answers": conversation.answers,
    }
    # Only ASCII, so that a command reads it right whatever its locale.
    return json.dumps(msgspec.to_builtins(document)).encode()


def check_outcome(exit_code: int, stderr: str) -> Outcome:
    """Return a check's outcome from its exit code and stderr. A failed assertion is a failure, not a broken check,
    although it prints a traceback.
    """
    if exit_code == 0:
        return Outcome.PASSED
    crashed = _CRASH.search(stderr) and "AssertionError" not in stderr
    if exit_code == 1 and not crashed:
        return Outcome.FAILED
    return Outcome.ERROR


@dataclass(frozen=True)
class ExpectedAnswerScorer:
    """Compares the answer with a task's `expected` column."""

    task: Task
    match: MatchMode
    scrubber: Scrubber

    async def score(self, sample: Sample) -> ScoreResult:
        expected = _normalize(self.task.text("expected"))
        answer = _normalize(sample.answer.decode("utf-8-sig", "replace"))
        is_contained = _contains_words(answer, expected)
        if self.match == "last_line":
            answer = _last_line(answer).strip()

        passed = is_contained if self.match == "contains" else self._is_equal(answer, expected)
        if passed:
            return ScoreResult(Outcome.PASSED)
        reason = f"expected “{_excerpt(expected, self.scrubber)}”, and got “{_excerpt(answer, self.scrubber)}”"
        return ScoreResult(Outcome.FAILED, (reason,), is_near_miss=is_contained)

    def _is_equal(self, answer: str, expected_text: str) -> bool:
        """Compare as text, or as JSON if the expected value is not a string."""
        expected_value = self.task.value("expected")
        if isinstance(expected_value, str):
            return answer == expected_text
        return jsontext.canonical(jsontext.loads_or_none(answer)) == jsontext.canonical(expected_value)


def _normalize(text: str) -> str:
    """Remove differences that nobody can see: Unicode forms, line endings and trailing spaces."""
    lines = unicodedata.normalize("NFC", text).strip().splitlines()
    return "\n".join(line.rstrip() for line in lines)


def _contains_words(answer: str, expected: str) -> bool:
    """Look for whole words and numbers, in any letter case: 42 is not in 142, 42.5 or -42, nor "no" in "know"."""
    answer = " ".join(answer.casefold().split())
    expected = " ".join(expected.casefold().split())
    first = expected[:1]
    last = expected[-1:]

    pattern = re.escape(expected)
    if re.match(_WORD_CHARACTER, first):
        pattern = f"(?<!{_WORD_CHARACTER})" + pattern
    if first.isdecimal():
        pattern = r"(?<!\d[.,])(?<![-−])" + pattern
    if re.match(_WORD_CHARACTER, last):
        pattern += f"(?!{_WORD_CHARACTER})"
    if last.isdecimal():
        pattern += r"(?![.,]\d)"
    return re.search(pattern, answer) is not None


def _last_line(text: str) -> str:
    return text.rpartition("\n")[2]


def _excerpt(text: str, scrubber: Scrubber) -> str:
    # Scrub first: a key that was cut in two would no longer be recognized.
    scrubbed = scrubber.scrub_text(text[:_MAX_SCRUBBED_CHARACTERS], is_error=True)
    return shorten(scrubbed, 200)


@dataclass(frozen=True)
class CaseScorer:
    """Applies the checks of a suite's case. The sample must have a replay.

    Each of the `_check_` functions below yields a result only for what is wrong.
    """

    case: Case

    async def score(self, sample: Sample) -> ScoreResult:
        assert sample.replay
        # The user's function may block, or start an event loop of its own.
        return await asyncio.to_thread(self._score, sample.replay)

    def _score(self, replay: Replay) -> ScoreResult:
        problems = [
            *_check_tool_calls(self.case, replay.calls),
            *_check_answer(self.case, replay.text),
            *_check_limits(self.case, replay),
            *_check_exit_code(self.case.exit_code, replay.exit_code),
        ]
        if self.case.python:
            problems += _check_with_function(self.case.python, replay)
        return ScoreResult.combine(problems)


def _check_tool_calls(case: Case, calls: Sequence[ToolCall]) -> Iterator[ScoreResult]:
    for pattern in (*case.calls, *case.calls_in_order, *case.never_calls):
        if any(_is_hidden_by_redaction(pattern, call) for call in calls):
            yield ScoreResult.inconclusive(
                f"{_format_pattern(pattern)} cannot be checked, because that argument is redacted on the tape"
            )
            return

    all_calls = ", ".join(format_call(call.name, call.arguments) for call in calls)
    actual = f"the calls were: {shorten(all_calls, _MAX_QUOTED_CHARACTERS) or 'none'}"
    for pattern in case.calls:
        if not _find_call(pattern, iter(calls)):
            yield ScoreResult.failed(f"{_format_pattern(pattern)} was not called; {actual}")

    remaining_calls = iter(calls)  # each search continues after the previous match
    for pattern in case.calls_in_order:
        if not _find_call(pattern, remaining_calls):
            yield ScoreResult.failed(f"{_format_pattern(pattern)} was not called in the expected order; {actual}")
            break

    for pattern in case.never_calls:
        if call := _find_call(pattern, iter(calls)):
            yield ScoreResult.failed(f"{format_call(call.name, call.arguments)} was called, but is in never_calls")


def _find_call(pattern: str | CallPattern, calls: Iterator[ToolCall]) -> ToolCall | None:
    return next((call for call in calls if _matches(pattern, call)), None)


def _matches(pattern: str | CallPattern, call: ToolCall) -> bool:
    if isinstance(pattern, str):
        return call.name == pattern
    if call.name != pattern.tool:
        return False
    return not pattern.arguments or is_subset(pattern.arguments, call.arguments)


def _is_hidden_by_redaction(pattern: str | CallPattern, call: ToolCall) -> bool:
    """Return whether the call might have matched the pattern before one of its arguments was redacted."""
    if isinstance(pattern, str) or call.name != pattern.tool:
        return False
    compared = {name: value for name, value in as_dict(call.arguments).items() if name in pattern.arguments}
    return REDACTED in to_text(compared) and not _matches(pattern, call)


def _format_pattern(pattern: str | CallPattern) -> str:
    if isinstance(pattern, str):
        return pattern
    return format_call(pattern.tool, pattern.arguments)


def _check_answer(case: Case, answer: str) -> Iterator[ScoreResult]:
    actual = f'it is "{shorten(answer, 300)}"'
    for text in as_tuple(case.text_contains):
        if text not in answer:
            yield ScoreResult.failed(f"the answer does not contain '{text}'; {actual}")
    for pattern in as_tuple(case.text_matches):
        if not re.search(pattern, answer):
            yield ScoreResult.failed(f"the answer does not match '{pattern}'; {actual}")
    if case.text_schema is not None:
        problem = _find_schema_problem(case.text_schema, answer)
        if problem:
            yield ScoreResult.failed(f"{problem}; {actual}")


def _find_schema_problem(schema: Any, answer: str) -> str | None:
    try:
        value = jsontext.loads(jsontext.replace_surrogates(answer))
    except ValueError:
        return "the answer is not JSON"
    error = next(compile_schema(schema).iter_errors(value), None)
    if error is None:
        return None
    problem = "the answer does not fit its schema"
    if error.instance_path:
        problem += " at " + "".join(f"/{part}" for part in error.instance_path)
    return f"{problem}: {error.message[:300]}"


def _check_limits(case: Case, replay: Replay) -> Iterator[ScoreResult]:
    steps = sum(step.kind != "http" for step in replay.steps)
    yield from _check_limit("max_steps", case.max_steps, steps, str(steps))
    yield from _check_limit("max_tokens", case.max_tokens, replay.tokens, str(replay.tokens))
    yield from _check_limit("max_cost_usd", case.max_cost_usd, replay.cost_usd, format_cost(replay.cost_usd))


def _check_limit(key: str, limit: float | None, used: float | None, used_text: str) -> Iterator[ScoreResult]:
    if limit is None:
        return
    if used is None:
        yield ScoreResult.inconclusive(f"{key} cannot be checked, because a call has no token counts or no price")
    elif round(used, 12) > limit:  # a sum of floats can be a hair over
        yield ScoreResult.failed(f"{key} is {limit:g}, but the run used {used_text}")


def _check_exit_code(expected: int | None, actual: int | None) -> Iterator[ScoreResult]:
    if actual is None:
        # Exported cases expect 0, and must still be able to pass with --model and no command.
        if expected:
            yield ScoreResult.inconclusive("exit_code cannot be checked without a command")
    elif expected is not None and actual != expected:
        yield ScoreResult.failed(f"the command exited with {actual}, but exit_code is {expected}")


def _check_with_function(reference: str, replay: Replay) -> Iterator[ScoreResult]:
    name = reference.rpartition(":")[2]
    try:
        returned = call_function(load_function(reference), replay)
    except AssertionError as error:
        message = shorten(str(error), _MAX_QUOTED_CHARACTERS) or "an assertion did not hold"
        yield ScoreResult.failed(f"{name} failed: {message}")
    except (Exception, SystemExit) as error:
        message = shorten(str(error), _MAX_QUOTED_CHARACTERS)
        yield ScoreResult.failed(f"{name} raised {type(error).__name__}: {message}")
    else:
        if returned is not None and returned is not True:
            value = shorten(repr(returned), _MAX_QUOTED_CHARACTERS)
            yield ScoreResult.failed(f"{name} returned {value}; to pass, it must return True or nothing")
