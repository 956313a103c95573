"""Prompt versions, and the diff of two texts."""

from hypothesis import given
from hypothesis import strategies as st

from playhead.analysis.versions import word_diff
from support.stories import Story

SHORT_TEXTS = st.text("ab 杭州.\n", max_size=60)


def test_claude_codes_attribution_makes_no_new_version():
    story = Story()
    for mark in "ab":
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {mark}", "You code.")]
        story.send({"system": system}, {"content": [], "stop_reason": "end_turn"}, path="/v1/messages")
    first, second = story.run().steps
    assert first.version == second.version is not None


@given(old=SHORT_TEXTS, new=SHORT_TEXTS)
def test_a_word_diff_holds_both_texts(old, new):
    spans = word_diff(old, new)
    assert "".join(span.text for span in spans if span.change != "added") == old
    assert "".join(span.text for span in spans if span.change != "removed") == new


def test_a_change_deep_in_a_long_text_is_shown_in_little_space():
    spans = word_diff("word " * 100_000 + "old", "word " * 100_000 + "new")
    assert [tuple(span) for span in spans[1:]] == [("removed", "old"), ("added", "new")]
    assert len(spans[0].text) < 200
