"""The few lines in which a test runner explains a miss."""

import pytest

from playhead.evals.suites.tape_messages import explain_test_miss
from playhead.replay.matching.misses import Miss


def explain(recorded, received, **fields):
    miss = Miss(kind="differs", step=2, path="system", recorded=recorded, received=received, **fields)
    return explain_test_miss(miss, "pytest").splitlines()


@pytest.mark.parametrize(
    ("recorded", "received", "headline"),
    [
        ("Be kind and fair.", "Be very kind and fair.", '"very" was added in system (step 2)'),
        ("Be very kind and fair.", "Be kind and fair.", '"very" was removed in system (step 2)'),
        ("a b c d e f", "a x c d y f", '"b" became "x", with 1 more change, in system (step 2)'),
        ("请简短回答", "请详细回答", '"简短" became "详细" in system (step 2)'),
        ("Be kind.", "Be  kind.", "step 2 is not on the tape as it was sent: system differs"),
    ],
)
def test_the_first_line_quotes_the_changed_words(recorded, received, headline):
    assert explain(recorded, received)[0] == headline


def test_a_value_that_varies_gets_ignore_as_its_only_remedy():
    lines = explain("Today is 2026-12-24", "Today is 2026-12-25", ignore=r"Today is \S+")
    assert r"ignore=[r'Today is \S+']" in lines[-1]
    assert "--playhead" not in "".join(lines)


def test_an_escape_sequence_on_a_tape_is_shown_as_text():
    assert explain("a \x1b[2J", "a b")[1] == r"  - a \x1b[2J"
