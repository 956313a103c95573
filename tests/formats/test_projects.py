"""The ids of projects' runs, and their tapes."""

import pytest

from playhead.analysis.runs import read_run
from playhead.evals.suites.file import tape_name
from playhead.formats.projects import move_to_project
from playhead.formats.tape import read_tape
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.schemas.events import Checked, Started
from playhead.schemas.exchange import Labels, get_header, now
from playhead.schemas.projects import project_of, run_id_in, short_run_id
from playhead.schemas.settings import Config, RedactSettings
from support.builders import exchange, save_tape
from support.provider import question
from support.stories import Story, trip


@pytest.mark.parametrize(
    ("project", "name", "run_id"),
    [
        ("default", "ticket-1", "ticket-1"),
        ("default", "@default:ticket-1", "ticket-1"),
        ("default", "@hr:ticket-1", "@default:@hr:ticket-1"),
        ("shop", "ticket-1", "@shop:ticket-1"),
        ("shop", "@shop:ticket-1", "@shop:ticket-1"),
        ("shop", "@shop:@shop:ticket-1", "@shop:@shop:ticket-1"),
        ("shop", "@shop-2:ticket-1", "@shop:@shop-2:ticket-1"),
        ("shop", "@default:ticket-1", "@shop:@default:ticket-1"),
    ],
)
def test_any_name_gives_a_lasting_id_in_the_callers_project(project, name, run_id):
    assert (run_id_in(project, name), project_of(run_id)) == (run_id, project)
    assert run_id_in(project, run_id) == Scrubber().scrub_run_id(run_id) == run_id


def test_redaction_keeps_a_runs_project_and_takes_no_user_for_a_run():
    scrubber = Scrubber(redactor=Redactor.from_settings(RedactSettings(patterns=("shop", r"@\w+:matrix\.org"))))
    labels = Labels("@shop:shop-1", user="@user1:matrix.org", project="shop")
    scrubbed = scrubber.scrub_exchange(exchange(question(), labels=labels)).labels
    assert (project_of(scrubbed.run), scrubbed.project, scrubbed.run.count("shop")) == ("shop", "shop", 1)
    assert "user1" not in scrubbed.user


def test_short_ids_and_file_names_keep_the_project():
    assert [short_run_id(run) for run in ("0123456789abcdef", "@shop:0123456789abcdef")] == [
        "01234567",
        "@shop:01234567",
    ]
    assert [tape_name(run) for run in ("ticket-1", "@shop:ticket-1")] == ["ticket-1", "shop.ticket-1"]
    assert tape_name("shop.ticket-1").isalnum()


def test_a_tape_keeps_the_longest_id_of_a_project(tmp_path):
    run_id = run_id_in("p" * 40, "x" * 200)
    save_tape(trip(run_id), tmp_path / "tape.jsonl")
    assert read_run(read_tape(tmp_path / "tape.jsonl"), Config(), now()).project == "p" * 40


def test_a_moved_recording_refers_only_to_its_new_ids():
    story = Story("@hr:trip")
    story.note(Started(["agent"], replay_of="@hr:first"))
    asking = story.talk(tools=["book"]).asks(("book", {"city": "Rome"}))
    story.hooked("book", {"city": "Rome"}, "booked", headers={"x-playhead-within": asking})
    story.note(Checked("fits", True, step=f"{asking}~1"))
    original = story.recording()

    moved = move_to_project(original, "shop")
    first, second = moved.exchanges()
    run = read_run(moved, Config(), now())
    assert (run.id, run.replay_of, moved.events[-1].data["step"]) == ("@shop:trip", "@shop:first", f"{first.id}~1")
    assert (first.id in original, first.labels) == (False, Labels("@shop:trip", project="shop"))
    assert get_header(second.request.headers, "x-playhead-within") == first.id
