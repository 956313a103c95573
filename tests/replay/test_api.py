"""The public names of the package, and `Tape.replay`."""

import playhead
from support.builders import save_tape
from support.processes import SMALL_AGENT
from support.stories import Story


def test_the_package_lists_its_public_names_and_no_others():
    assert [name for name in dir(playhead) if not name.startswith("_")] == playhead.__all__
    assert [getattr(playhead, name).__name__ for name in playhead.__all__] == playhead.__all__


def test_a_replay_replaces_its_tape_only_if_it_passed(workspace):
    story = Story()
    story.talk("Hello").says("Hi")
    story.talk("Bye").says("Goodbye")
    path = workspace.folder / "hello.jsonl"
    save_tape(story.recording(), path)
    tape = playhead.read_tape(path)
    original_bytes = path.read_bytes()
    options = {"save": path, "env": workspace.env, "cwd": workspace.folder}

    assert not tape.replay([*SMALL_AGENT, "Hello"], **options).passed
    assert path.read_bytes() == original_bytes

    assert tape.replay([*SMALL_AGENT, "Hello", "Bye"], **options).passed
    assert playhead.read_tape(path).id != tape.id


def test_a_replay_warns_of_the_tools_that_really_run(workspace):
    story = Story()
    story.talk("Hello", tools=["book_hotel"]).asks(("book_hotel", {"city": "Rome"}))
    path = workspace.folder / "hello.jsonl"
    save_tape(story.recording(), path)

    replay = playhead.read_tape(path).replay([*SMALL_AGENT, "Hello"], env=workspace.env, cwd=workspace.folder)
    assert replay.warnings == ("the tape cannot answer for these tools, so they really run again: book_hotel",)
