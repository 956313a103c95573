"""Rendering recorded text as HTML that is safe and loses nothing."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.analysis.transcript import TranscriptLine
from playhead.dashboard.markup import render_line

TAGS = re.compile("div|[pbiusa]|em|strong|code|pre|[bh]r|[uo]l|li|blockquote|t(able|head|body|[rhd])")
PIECES = [
    *"<>[]()!`*_\"'\\{}:,|#&\n ",
    "<script>",
    "</div>",
    "![x](",
    "javascript:",
    "http://a.test",
    "```",
    "|:-:|",
    "1. ",
]


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.integers(0, 1))
def test_no_text_becomes_anything_that_runs_or_loads(text, clipped):
    for tag, attributes in Parsed(render_line(TranscriptLine("assistant", text, clipped=clipped))).tags:
        assert TAGS.fullmatch(tag)
        assert attributes.keys() <= {"class", "href", "title", "rel", "target", "start"}
        assert attributes.get("href", "http:").startswith("http:")


@pytest.mark.parametrize(
    "text", ["<b>x</b> &amp; C:\\*", "[ref]: http://a.test", "<!-- a note -->", "[go](javascript:alert(1))"]
)
def test_what_markdown_would_hide_is_kept(text):
    assert Parsed(render_line(TranscriptLine("user", text))).text.strip() == text


def test_json_is_laid_out_with_its_numbers_and_keys_as_written():
    text = '{"a":1.10,"a":12345678901234567890123,"b":"\\u676d<i>"}'
    assert (
        Parsed(render_line(TranscriptLine("result", text))).text
        == '{"a": 1.10, "a": 12345678901234567890123, "b": "杭<i>"}'
    )


def test_a_tool_result_is_not_rendered_as_markdown():
    assert render_line(TranscriptLine("result", "# a *b*")) == '<div class="plain"># a *b*</div>'


@pytest.mark.parametrize(
    "text", ["[" * 400 + "]" * 400, "- a\n" * 4000, "> " * 5000, "|a" * 500 + "\n" + "|-" * 500 + "\nx" * 200]
)
def test_a_text_of_tiny_items_does_not_grow_many_times_over(text):
    assert len(render_line(TranscriptLine("assistant", text))) < 5 * len(text) + 2100
