"""The pages of prompt versions, and `playhead versions`."""

import json
import re

import pytest

from playhead.schemas.events import Started
from support.figures import check_figures
from support.releases import booking_release


@pytest.fixture(scope="module")
def ids(site):
    """Release 1 works, 2 makes every run fail, and 3 has one run. One more prompt was only tried in a replay."""
    stories = [booking_release(minute, "nights", passed=minute > 0) for minute in range(6)]
    stories += [booking_release(minute, "nigths", passed=False) for minute in range(6, 12)]
    replay = booking_release(12, "days")
    replay.events.append(Started([], replay_of="release-6").as_event(replay.label, replay.clock))
    stories += [replay, booking_release(13, "the nights")]
    versions = [site.tell(story)["steps"][0]["version"] for story in stories]
    return dict(zip(["good", "typo", "tried", "fixed"], dict.fromkeys(versions), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("query", ["", "?user=user-1", "?tag=half=1", "?until=2026-12-24T12:09:02Z"])
def test_every_count_opens_as_many_rows(site, ids, query):
    assert check_figures(f"/versions/{ids['typo']}{query}", lambda url: site.get(url).text) >= 16
    assert check_figures(f"/versions{query}", lambda url: site.get(url).text) >= 8


@pytest.mark.slow
def test_the_page_the_api_and_the_command_agree(site, ids):
    listed = site.api("versions")
    verdicts = [(version["id"], version["verdict"]) for version in listed["versions"]]
    assert verdicts == [(ids["fixed"], "unclear"), (ids["typo"], "worse"), (ids["good"], "unknown")]
    assert json.loads(site.workspace.cli("versions", "--json").stdout) == listed

    reasons = "failure rate 17% → 100%, pass rate 83% → 0%, tool errors 0% → 100%"
    assert reasons in site.get("/versions").text
    assert reasons in site.workspace.cli("versions", ids["typo"][:8]).stdout

    first_page = site.workspace.cli("versions", "--limit", "1")
    cursor = first_page.stderr.split()[-1]
    assert re.search(rf"{ids['typo']} .* worse ", site.workspace.cli("versions", "--cursor", cursor).stdout)


@pytest.mark.slow
def test_a_tried_prompt_has_a_page_but_is_not_listed(site, ids):
    assert ids["tried"] not in site.get("/versions").text
    page = site.get(f"/versions/{ids['tried']}").text
    assert "No real run has used this prompt" in page
    assert "<del>nigths</del><ins>days</ins>" in page
    assert [run["id"] for run in site.api(f"runs?version={ids['tried']}")["runs"]] == ["release-12"]
