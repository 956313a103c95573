"""The page of failures: what its groups are called, and what their figures open."""

import html
import re

import pytest

from playhead.schemas.events import HandedOff, Stopped
from support.figures import check_figures
from support.site import failed_booking, site_in, support_chat

pytestmark = pytest.mark.slow

NOTES = ["The wrong city", "The wrong city", "Rude", "Too slow", "Made up a price", "No answer", "In French"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site")) as site:
        for number, note in enumerate(NOTES):
            story = support_chat(f"wrong-{number}", minute=number)
            story.score(False, note=note)
            site.tell(story)
        for label, event in [("a", Stopped("A loop")), ("b", Stopped("A test")), ("c", HandedOff("Help"))]:
            story = support_chat(label)
            story.note(event)
            site.tell(story)
        site.tell(failed_booking("booking"))
        yield site


def test_a_group_with_different_notes_lists_them_and_takes_its_title_from_none(site):
    page = site.get("/failures").text
    groups = re.findall(r'<a class="title wraps" href="([^"]+)">(.*?)</a>', page)
    assert [title for _, title in groups[:2]] == ["Scored as failed", "Stopped by a person"]
    assert re.search(r">2 runs</a> <span[^>]*>The run was scored as failed: The wrong city<", page)
    assert "There are more reasons" in page

    listed = site.get(html.unescape(groups[0][0])).text
    assert listed.count(" data-row>") == len(NOTES)
    assert all(note in listed for note in NOTES)


@pytest.mark.parametrize("query", ["", "?since=2026-12-24T12:02:30Z"])
def test_each_figure_opens_the_runs_that_it_counted(site, query):
    assert check_figures(f"/failures{query}", lambda url: site.get(url).text) >= 10
