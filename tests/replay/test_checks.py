import dataclasses

import pytest

import playhead
from playhead.evals.scorers import flaws_of
from playhead.evals.suites.file import load_cases
from playhead.replay.api import Replay
from playhead.schemas.errors import PlayheadError
from support.builders import save_tape
from support.stories import trip

FUNCTIONS = """
def fine(replay): assert replay.calls[-1].result == "booked"
def wrong(replay): assert replay.text == "other"
def broken(replay): return replay.nothing
def listing(replay): return ["wrong city"]
"""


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
    assert (tape.task, tape.text, tape.tokens, len(tape.steps)) == ("Book a trip", "booked", 330, 6)
    shared = {name: getattr(tape, name) for name in ("text", "status", "steps", "calls", "tokens", "cost_usd")}
    printed = {"stdout": "", "stderr": "", "warnings": ()}
    return Replay(**shared, **printed, exit_code=0, passed=True, verdict="same", reason="", cause=None, report={})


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
def test_each_check_can_hold_and_fail(case, replay, holds, fails):
    assert ([*flaws_of(case(holds), replay)], [flaw.is_certain for flaw in flaws_of(case(fails), replay)]) == (
        [],
        [True],
    )


def test_a_schema_names_the_place_and_an_unknown_cost_proves_nothing(case, replay):
    replay = dataclasses.replace(replay, text='{"n": "1"}', cost_usd=None)
    [schema, cost] = flaws_of(case('text_schema.properties.n.type = "integer"\nmax_cost_usd = 1'), replay)
    assert ("at /n" in schema.text, cost.is_certain) == (True, False)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("never_call = []", "never_calls"),
        ('calls = [{ tool = "a", argument = {} }]', "argument"),
        ("text_matches = '('", "no regular expression"),
        ('text_schema = { "$ref" = "http://127.0.0.1:1/s.json" }', "text_schema"),
        ('python = "checks.py:none"', "no function none"),
        ("must_match = false", "could never fail"),
    ],
)
def test_a_wrong_case_is_refused_with_its_cause(case, text, said):
    with pytest.raises(PlayheadError, match=said):
        case(text)


def test_a_redacted_argument_is_no_proof_that_a_call_was_not_made(case, replay):
    replay = dataclasses.replace(replay, calls=(playhead.ToolCall("send", {"to": "[playhead:redacted]"}),))
    flaws = flaws_of(case('never_calls = [{ tool = "send", arguments.to = "ada@example.com" }]'), replay)
    assert [flaw.is_certain for flaw in flaws] == [False]
