"""One step of a run on its own, as `playhead show --step` prints it."""

import pytest

from playhead.analysis.step_transcript import build_step_transcript, find_step
from playhead.formats.recording import Recording
from playhead.render.run_text import format_step
from playhead.replay.recordings import read_ended_run
from playhead.schemas.errors import NotFoundError
from playhead.schemas.settings import Config
from support.stories import Story

TASK = "Read the report. " + "x" * 250_000 + " The end of the task."
REPORT = "y" * 5000 + " The end of the report."


@pytest.fixture(scope="module")
def read():
    talk = (story := Story("report")).talk(TASK, "You read reports.", ["read"])
    talk.uses("read", REPORT, page=1)
    talk.says("It is long.")
    recording = Recording("report")
    for exchange in story.exchanges:
        recording.add(exchange)
    return read_ended_run(recording, Config()), recording


def show(read, step, is_full=False):
    run, recording = read
    return format_step(build_step_transcript(run, recording, find_step(run, step), is_full), is_full)


def test_a_step_has_its_own_texts_and_no_others(read):
    tool, answer = show(read, "2"), show(read, "3")
    assert tool.startswith("2. tool read")
    assert REPORT in tool
    assert "It is long." not in tool
    assert "It is long." in answer
    assert "Read the report." not in answer


def test_a_huge_text_is_cut_and_says_so(read):
    assert f"({len(TASK) - 20_000:,} more characters)" in show(read, "1")


def test_a_full_step_has_all_that_was_sent(read):
    text = show(read, "3", is_full=True)
    assert [part in text for part in ("You read reports.", TASK, REPORT, "It is long.")] == [True] * 4


def test_a_step_is_found_by_its_id(read):
    run, _ = read
    assert find_step(run, run.steps[2].id).n == 3


def test_an_unknown_step_names_the_steps_that_exist(read):
    with pytest.raises(NotFoundError, match=r"no step '4'\. Its steps are numbered 1 to 3"):
        show(read, "4")
