"""Deleting and exporting a run, and what a run's page shows of its steps."""

import re

import pytest

from playhead.schemas.events import Started, Stopped
from playhead.schemas.exchange import Fault
from support.http import fetch
from support.site import failed_booking, site_in, support_chat
from support.stories import Story


def delete(site, path):
    return fetch(site.serve.dashboard_port, "DELETE", f"/api/runs/{path}")


@pytest.mark.slow
def test_a_deleted_run_leaves_the_disk_and_its_replays_go_only_on_request(tmp_path):
    with site_in(tmp_path) as site:
        for run in ("job/1", "job/12"):
            site.tell(support_chat(run, [f"A secret of {run}."]))
            replay = support_chat(f"again-{run}", ["Once more"])
            replay.note(Started([], replay_of=run))
            site.tell(replay)
        site.ask("runs/job%2F1/stop", {"note": "A private note"})

        assert delete(site, "job").status == 404
        assert delete(site, "job%2F1").json == {"deleted": ["job/1"], "replays_kept": ["again-job/1"]}
        assert site.workspace.files_holding("A secret of job/1.") == []
        assert site.workspace.files_holding("A private note") == []
        assert delete(site, "job%2F1").status == 404
        assert delete(site, "job%2F12?replays=true").json == {"deleted": ["job/12", "again-job/12"], "replays_kept": []}
        assert [run["id"] for run in site.api("runs")["runs"]] == ["again-job/1"]


@pytest.mark.slow
def test_a_downloaded_tape_is_the_one_that_export_writes(tmp_path):
    with site_in(tmp_path, '[redact]\npatterns = ["Venice"]\n') as site:
        site.tell(failed_booking("trip", "Book a room in Venice"))
        site.workspace.cli("export", "trip", "-o", "trip.jsonl")
        download = site.get("/api/runs/trip/tape")
        assert download.text == (tmp_path / "trip.jsonl").read_text()
        assert "Venice" not in download.text
        assert download.headers["content-disposition"] == 'attachment; filename="trip.jsonl"'
        assert site.get("/api/runs/nothing/tape").status == 404


def test_a_tool_step_shows_its_command_and_links_to_the_bodies_that_hold_it(site):
    talk = (story := Story("coding")).talk("Fix the bug", tools=["Bash"])
    talk.uses("Bash", "3 passed", description="Run the tests", command="pytest -q")
    talk.says()
    site.tell(story)
    page = site.get("/runs/coding").text
    assert "<h2>Bash: pytest -q</h2>" in page
    assert ">Bash: pytest -q</span>" in page

    def body(label):
        return site.get(re.search(f'href="([^"]+)">{label}<', page)[1]).text

    assert "pytest -q" not in body("Model's request")
    assert "pytest -q" in body("Response with this call")
    assert "3 passed" in body("Request with its result")


def test_a_stopped_run_is_not_green(site):
    story = support_chat("halted")
    story.note(Stopped("wrong customer"))
    site.tell(story)
    page = site.get("/runs/halted").text
    assert 'class="verdict failed"' in page
    assert "Stopped by a person" in page
    site.ask("runs/halted/scores", {"ok": True})
    assert 'class="verdict stopped"' in site.get("/runs/halted").text


def test_a_limit_is_not_blamed_on_the_model(site):
    story = Story("limited")
    story.talk().send(None, fault=Fault("limit", "this run has made 2 model calls, and run_steps is 2"))
    site.tell(story)
    assert '<div class="what">Stopped at one of your limits</div>' in site.get("/runs/limited").text


def test_a_tool_whose_name_is_a_plain_word_keeps_its_case_in_a_cause(site):
    story = Story("unpaid")
    talk = story.talk("Pay", tools=["charge"])
    for _ in range(3):
        talk.uses("charge", "Error: declined", city="Rome")
    talk.says()
    site.tell(story)
    page = site.get("/failures").text
    assert "charge failed in the same way" in page
    assert "Charge failed" not in page


def test_the_list_of_calls_tells_a_replay_from_its_original(site):
    site.tell(support_chat("first-try", ["Any lychees?"]))
    replay = support_chat("second-try", ["Any lychees?"])
    replay.note(Started([], replay_of="first-try"))
    site.tell(replay)
    calls = site.api("calls?q=lychees")["calls"]
    assert {(call["run"], call["in_replay"]) for call in calls} == {("first-try", False), ("second-try", True)}
    assert site.get("/calls?q=lychees").text.count(">replay</span>") == len(calls) / 2
