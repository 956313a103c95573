import contextlib
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from playhead.formats.recording import Recording
from playhead.replay.agent import AgentReplay
from playhead.replay.mocks import load_mocks
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.run import prepared


class Bench:
    """Replays in this process. `up` is the upstream that a test gives it."""

    def __init__(self, workspace, upstream):
        self.folder = workspace.folder
        self.env = dict(workspace.env)
        self.urls = {}
        self._upstream = upstream

    def serve(self, answer, name="up"):
        server = self._upstream(answer)
        self.urls[name] = server.url
        return server

    def configure(self, text):
        (self.folder / "playhead.toml").write_text(text)

    @property
    def surroundings(self):
        return ReplayContext(self.env, None, self.urls)

    def plan(self, mocks=None, **plan):
        if mocks:
            (self.folder / "mocks.toml").write_text(mocks)
        return ReplayOptions(mocks=load_mocks(mocks and self.folder / "mocks.toml"), **plan)

    def engine(self, recording, model="up/other", **plan):
        return prepared(recording, self.plan(model=model, **plan), self.surroundings).play(None).report

    @contextlib.contextmanager
    def agent(self, recording=None, **plan):
        """The test is the agent. With no recording, it makes one."""
        plan = self.plan(command=("agent",), **({} if recording else {"live_from": 1}) | plan)
        replay = AgentReplay(recording or Recording(""), plan, self.surroundings)
        with replay.playing(None) as playing:
            url = playing.environment["PLAYHEAD_URL"]
            run = SimpleNamespace(url=url, port=urlsplit(url).port, env=playing.environment, exit_code=0)
            yield run
        outcome = playing.proxy.outcome(run.exit_code, b"")
        run.report, run.recording = replay.judge(playing, outcome), outcome.recording


@pytest.fixture
def bench(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    return Bench(workspace, upstream)
