"""Runs replays inside the test's own process."""

import contextlib
from types import SimpleNamespace
from urllib.parse import urlsplit

from playhead.formats.recording import Recording
from playhead.replay.agent import CommandAgent
from playhead.replay.mocks import load_mocks
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.run import create_agent
from playhead.replay.verdict import verdict


class Bench:
    """A folder, an environment and upstreams for replays. The folder must be the current one."""

    def __init__(self, workspace, upstream):
        self.folder = workspace.folder
        self.env = dict(workspace.env)
        self.urls = {}
        self._start_upstream = upstream

    def serve(self, answer, name="up"):
        """Start an upstream, and return its server."""
        server = self._start_upstream(answer)
        self.urls[name] = server.url
        return server

    def configure(self, text):
        (self.folder / "playhead.toml").write_text(text)

    @property
    def context(self):
        return ReplayContext(self.env, None, self.urls)

    def options(self, mocks=None, **options):
        """Build replay options. `mocks` is the text of a mocks file."""
        mocks_file = None
        if mocks:
            mocks_file = self.folder / "mocks.toml"
            mocks_file.write_text(mocks)
        return ReplayOptions(mocks=load_mocks(mocks_file), **options)

    def engine(self, recording, model="up/other", **options):
        """Replay with no command, and return the report."""
        agent = create_agent(recording, self.options(model=model, **options), self.context)
        return verdict(agent.replay(None))

    @contextlib.contextmanager
    def agent(self, recording=None, **options):
        """Replay with the `with` block as the command. With no recording, record the block.

        The block can set `exit_code` on the value that it gets. Afterwards, that value has `report` and `recording`.
        """
        if not recording:
            recording = Recording("")
            options = {"live_from": 1} | options
        agent = CommandAgent(recording, self.options(command=("agent",), **options), self.context)
        with agent.start(None) as active:
            url = active.environment["PLAYHEAD_URL"]
            run = SimpleNamespace(url=url, port=urlsplit(url).port, env=active.environment, exit_code=0)
            yield run
        result = agent.collect(active, active.session.finish(run.exit_code))
        run.report = verdict(result)
        run.recording = result.recording
