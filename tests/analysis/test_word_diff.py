"""The words in which two texts differ."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.analysis.versions import diff_versions
from playhead.analysis.word_diff import mark_changed_words, word_diff
from playhead.schemas.stats import VersionText

SHORT_TEXTS = st.text("ab 杭州.\n", max_size=60)


def marked(old, new):
    """The blocks of the diff of two system prompts, each as its kind and its changes."""
    blocks = mark_changed_words(diff_versions(VersionText(old, ()), VersionText(new, ())))
    return [(kind, [tuple(span) for span in spans if span.change != "same"]) for kind, spans in blocks]


@given(old=SHORT_TEXTS, new=SHORT_TEXTS)
def test_a_word_diff_holds_both_texts(old, new):
    spans = word_diff(old, new)
    assert "".join(span.text for span in spans if span.change != "added") == old
    assert "".join(span.text for span in spans if span.change != "removed") == new


def test_a_change_deep_in_a_long_text_is_shown_in_little_space():
    filler = "word " * 100_000
    spans = word_diff(f"{filler}old {filler}", f"{filler}much newer {filler}")
    assert [tuple(span) for span in spans if span.change != "same"] == [("removed", "old "), ("added", "much newer ")]
    assert sum(len(span.text) for span in spans) < 400


@pytest.mark.parametrize(
    ("old", "new", "removed", "added"),
    [
        ("Give the hotel and the nights, always", "Give the hotel and the nigths, always", "nights", "nigths"),
        ("请预订杭州的酒店并确认", "请预订苏州的酒店并确认", "杭", "苏"),
        ("จองที่พัก", "จองนี่พัก", "ที่", "นี่"),
        ("होटल बुक करें", "होटल बुक करो", "करें", "करो"),
    ],
)
def test_an_edited_line_is_shown_once_with_its_changed_word(old, new, removed, added):
    assert marked(old, new) == [("heading", []), ("edited", [("removed", removed), ("added", added)])]


def test_lines_with_nothing_in_common_stay_apart():
    assert marked("Hello\nBe brief", "Hello\n- Think hard") == [
        ("heading", []),
        ("same", []),
        ("removed", [("removed", "Be brief")]),
        ("added", [("added", "- Think hard")]),
    ]


def test_an_edit_beside_a_new_line_is_still_marked():
    [_, (kind, changes)] = marked("Book the cheapest room now", "Book the best room now\nPay")
    assert (kind, changes[:2]) == ("edited", [("removed", "cheapest "), ("added", "best ")])
    assert "Pay" in changes[-1][1]


def test_no_change_is_lost_in_a_line_that_is_too_long_to_compare():
    filler = "word " * 20_000
    old, new = f"so a {filler}b", f"so c {filler}d"
    assert marked(old, new)[1:] == [("removed", [("removed", old)]), ("added", [("added", new)])]
