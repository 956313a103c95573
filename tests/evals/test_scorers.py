import asyncio
import dataclasses

import pytest

import playhead
from playhead.evals.experiments.tasks import Task
from playhead.evals.scorers import CaseScorer, ExpectedAnswerScorer, Sample, ScoreResult, check_outcome
from playhead.evals.suites.file import load_cases
from playhead.journal.scrub import Scrubber
from playhead.replay.api import Replay
from playhead.schemas.errors import PlayheadError
from playhead.schemas.outcome import Outcome
from support.builders import save_tape
from support.stories import trip

FUNCTIONS = """
def fine(replay): assert replay.calls[-1].result == "booked"
def wrong(replay): assert replay.text == "other"
def broken(replay): return replay.nothing
def listing(replay): return ["wrong city"]
"""


def score(case, replay):
    return asyncio.run(CaseScorer(case).score(Sample(answer=b"", replay=replay)))


@pytest.fixture
def case(tmp_path):
    def load(text):
        (tmp_path / "checks.py").write_text(FUNCTIONS)
        (tmp_path / "suite.toml").write_text(f'[[case]]\ntape = "t"\n{text}')
        return load_cases(tmp_path / "suite.toml")[0]

    return load


@pytest.fixture
def replay(tmp_path):
    save_tape(trip(), tmp_path / "trip.jsonl")
    tape = playhead.read_tape(tmp_path / "trip.jsonl")
    assert tape.task == "Book a trip"
    assert tape.text == "booked"
    assert tape.tokens == 330
    assert len(tape.steps) == 6
    shared = {name: getattr(tape, name) for name in ("text", "status", "steps", "calls", "tokens", "cost_usd")}
    printed = {"stdout": "", "stderr": "", "warnings": ()}
    said = {"answers": (shared["text"],), "user_turns": ("Book it.",)}
    return Replay(
        **shared, **printed, **said, exit_code=0, passed=True, verdict="same", reason="", cause=None, report={}
    )


@pytest.mark.parametrize(
    ("holds", "fails"),
    [
        ('calls = ["book_hotel"]', 'calls = ["refund"]'),
        (
            'calls = [{ tool = "book_hotel", arguments.city = "Rome" }]',
            'calls = [{ tool = "book_hotel", arguments.city = "Paris" }]',
        ),
        ('calls_in_order = ["get_weather", "book_hotel"]', 'calls_in_order = ["book_hotel", "get_weather"]'),
        ('calls_in_order = ["get_weather", "get_weather"]', 'calls_in_order = ["book_hotel", "book_hotel"]'),
        ('never_calls = [{ tool = "book_hotel", arguments.city = "Paris" }]', 'never_calls = ["book_hotel"]'),
        ('text_contains = "book"', 'text_contains = ["book", "Rome"]'),
        ("text_matches = '^b.+d$'", "text_matches = '\\d'"),
        ("max_steps = 6", "max_steps = 5"),
        ("max_tokens = 330", "max_tokens = 329"),
        ("max_cost_usd = 0.01", "max_cost_usd = 0"),
        ("exit_code = 0", "exit_code = 1"),
        ('python = "checks.py:fine"', 'python = "checks.py:wrong"'),
        ("", 'python = "checks.py:broken"'),
        ("", 'python = "checks.py:listing"'),
        ("", 'text_schema = { type = "object" }'),
    ],
)
def test_each_check_of_a_case_can_hold_and_fail(case, replay, holds, fails):
    assert score(case(holds), replay) == ScoreResult(Outcome.PASSED)
    failed = score(case(fails), replay)
    assert failed.outcome is Outcome.FAILED
    assert len(failed.reasons) == 1


def test_an_unknown_cost_is_inconclusive_and_a_schema_error_outweighs_it(case, replay):
    replay = dataclasses.replace(replay, text='{"n": "1"}', cost_usd=None)
    assert score(case("max_cost_usd = 1"), replay).outcome is Outcome.INCONCLUSIVE
    both = score(case('text_schema.properties.n.type = "integer"\nmax_cost_usd = 1'), replay)
    schema_error, _ = both.reasons
    assert both.outcome is Outcome.FAILED
    assert "at /n" in schema_error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("never_call = []", "never_calls"),
        ('calls = [{ tool = "a", argument = {} }]', "argument"),
        ("text_matches = '('", "not a valid regular expression"),
        ('text_schema = { "$ref" = "http://127.0.0.1:1/s.json" }', "text_schema"),
        ('python = "checks.py:none"', "no function none"),
        ("must_match = false", "could never fail"),
    ],
)
def test_a_wrong_case_is_refused_with_its_cause(case, text, cause):
    with pytest.raises(PlayheadError, match=cause):
        case(text)


def test_a_redacted_argument_is_no_proof_that_a_call_was_not_made(case, replay):
    replay = dataclasses.replace(replay, calls=(playhead.ToolCall("send", {"to": "[playhead:redacted]"}),))
    result = score(case('never_calls = [{ tool = "send", arguments.to = "ada@example.com" }]'), replay)
    assert result.outcome is Outcome.INCONCLUSIVE
    assert len(result.reasons) == 1


@pytest.mark.parametrize(
    ("code", "stderr", "outcome"),
    [
        (0, "", Outcome.PASSED),
        (1, "wrong", Outcome.FAILED),
        (1, "Traceback (most recent call last):\nAssertionError", Outcome.FAILED),
        (1, "Traceback (most recent call last):\nKeyError: 'x'", Outcome.ERROR),
        (1, '  File "grade.py", line 1\nSyntaxError: invalid syntax', Outcome.ERROR),
        (1, "/usr/bin/python: No module named grade", Outcome.ERROR),
        (1, "TypeError: x is not a function\n\nNode.js v22.1.0", Outcome.ERROR),
        (2, "", Outcome.ERROR),
    ],
)
def test_a_broken_check_is_told_from_a_failed_answer(code, stderr, outcome):
    assert check_outcome(code, stderr) is outcome


@pytest.mark.parametrize(
    ("expected", "answer", "passing_modes"),
    [
        ("Rome", " Rome\r\n", "exact last_line contains"),
        ("Rome", "thinking\nRome\n", "last_line contains"),
        ("Rome", "It is rome.", "contains"),
        ("Rome", "Romeo", ""),
        ("42", "142, 42.5, -42 or 1,42", ""),
        ("42", "It is 42.", "contains"),
        ("北京", "答案是北京市", "contains"),
        ({"a": [1, True]}, '{ "a": [1.0, true] }', "exact last_line"),
        (False, "", ""),
    ],
)
def test_each_match_mode_compares_the_answer_with_the_expected_one(expected, answer, passing_modes):
    task = Task("1", None, {"expected": expected}, 1)
    for mode in ("exact", "last_line", "contains"):
        result = asyncio.run(ExpectedAnswerScorer(task, mode, Scrubber()).score(Sample(answer=answer.encode())))
        assert result.passed is (mode in passing_modes.split()), mode
