"""The public names of the package, and `Tape.replay`."""

import pytest

import playhead
from support.builders import CHAT, save_tape
from support.http import JSON, fetch
from support.processes import SMALL_AGENT
from support.stories import Story


def test_a_replay_takes_the_place_of_its_tape_only_if_it_passed(workspace):
    (story := Story()).talk("Hello").says("Hi")
    story.talk("Bye").says("Goodbye")
    save_tape(story.recording(), path := workspace.folder / "hello.jsonl")
    tape, before = playhead.read_tape(path), path.read_bytes()
    options = {"save": path, "env": workspace.env, "cwd": workspace.folder}
    assert (tape.replay([*SMALL_AGENT, "Hello"], **options).passed, path.read_bytes()) == (False, before)
    assert tape.replay([*SMALL_AGENT, "Hello", "Bye"], **options).passed
    assert playhead.read_tape(path).id != tape.id


@pytest.mark.parametrize(
    ("options", "settings"),
    [({"tool_choice": {"type": "function", "function": {"name": "label"}}}, ""), ({}, "tools.label.answer = true")],
    ids=["forced", "configured"],
)
def test_offline_the_text_is_that_of_any_call_that_is_an_answer(bench, options, settings):
    talk = (story := Story()).talk(tools=["label"])
    talk.body |= options
    talk.asks(("label", {"city": "Rome"}))
    bench.configure(settings)
    with bench.agent(story.recording()) as run:
        fetch(run.port, "POST", f"/openai{CHAT}", story.exchanges[0].request.body, JSON)
    assert (run.report.verdict, run.report.text, run.report.recorded_text) == ("same", *['{"city":"Rome"}'] * 2)


def test_the_package_lists_its_public_names_and_no_others():
    assert [name for name in dir(playhead) if not name.startswith("_")] == playhead.__all__
    assert [getattr(playhead, name).__name__ for name in playhead.__all__] == playhead.__all__


def test_a_replay_names_the_tools_that_really_ran(workspace):
    (story := Story()).talk("Hello", tools=["book_hotel"]).asks(("book_hotel", {"city": "Rome"}))
    save_tape(story.recording(), path := workspace.folder / "hello.jsonl")
    replay = playhead.read_tape(path).replay([*SMALL_AGENT, "Hello"], env=workspace.env, cwd=workspace.folder)
    assert replay.warnings == ("the tape cannot answer for these tools, so they really run again: book_hotel",)
