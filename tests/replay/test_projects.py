"""A replay quotes its original, so it belongs to the same project."""

import pytest

from playhead.replay.run import create_agent
from playhead.schemas.projects import project_of
from support.builders import CHAT
from support.http import JSON, fetch
from support.provider import says
from support.stories import Story


@pytest.fixture
def recording():
    story = Story("@shop:ticket-1")
    story.talk("Hi").says("Hello")
    return story.recording()


def test_a_replay_on_another_model_is_in_its_originals_project(bench, recording):
    bench.serve(says("Hello"))
    agent = create_agent(recording, bench.options(model="up/other"), bench.context)
    assert project_of(agent.replay(None).recording.run) == "shop"


def test_a_commands_replay_is_in_its_originals_project(bench, recording):
    [recorded] = recording.exchanges()
    with bench.agent(recording) as run:
        assert fetch(run.port, "POST", f"/openai{CHAT}", recorded.request.body, JSON).status == 200
    [replayed] = run.recording.exchanges()
    assert (project_of(run.recording.run), replayed.labels.project) == ("shop", "shop")
