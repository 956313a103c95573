"""How an edit in the form of a fix becomes a change."""

import pytest

from playhead.dashboard.job_requests import find_replacement


@pytest.mark.parametrize(
    ("old", "new", "replacement"),
    [
        ("One. Two x. Three.", "One. Two y. Three.", ("Two x.", "Two y.")),
        ("One. Two.", "One. Two. Three.", ("Two.", "Two. Three.")),
        ("One. Two.", "Zero. One. Two.", ("One.", "Zero. One.")),
        ("One.\nTwo.\nFour.", "One.\nTwo.\nAnd.\nFour.", ("Two.\nFour.", "Two.\nAnd.\nFour.")),
        ("One.\n\nTwo.", "Uno.\n\nDos.", None),
        ("Go. Stop. Go.", "Go. Stop. Ga.", None),
        ("", "New.", None),
    ],
)
def test_an_edited_prompt_becomes_a_replacement_of_its_sentences(old, new, replacement):
    assert find_replacement(old, new) == replacement
    assert replacement is None or old.replace(*replacement) == new
