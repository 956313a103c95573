import contextlib
import threading
from dataclasses import dataclass

import pytest

from playhead.analysis.runs import read_run
from playhead.config.home import Home
from playhead.journal.entries import EventEntry
from playhead.proxy.app import ProxyApp
from playhead.proxy.server import Server, listen
from playhead.proxy.transports.stack import TransportStack
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config, Upstream
from playhead.session.session import ProxySession
from support.builders import Entries, config_of, recording_of, steps_of
from support.http import JSON, begin, fetch, wait_for


@dataclass
class Proxy:
    port: int
    entries: Entries
    server: Server
    thread: threading.Thread
    relay: ProxyApp
    steering: TransportStack | None

    def post(self, path, body, headers=None):
        return fetch(self.port, "POST", path, body, JSON | (headers or {}))

    def begin(self, path, body, headers=None):
        return begin(self.port, "POST", path, body, JSON | (headers or {}))

    def step(self, reply):
        [exchange] = [one for one in self.entries.exchanges() if one.id == reply.step]
        return steps_of(exchange)[0]

    def run(self):
        """All of its calls as one."""
        events = [entry.event for entry in list(self.entries) if isinstance(entry, EventEntry) and entry.event.run]
        return read_run(recording_of(*self.entries.exchanges(), events=events), Config(), now())

    def only_call(self):
        wait_for(lambda: self.entries and getattr(self.entries[-1], "final", len(self.entries) > 1))
        [exchange] = self.entries.exchanges()
        return exchange, steps_of(exchange)[0]


@pytest.fixture
def listening(home):
    """Starts a relay in this process, with a journal in memory."""

    def start(config, grace=1, steering=None, access=None):
        entries, listener = Entries(), listen("127.0.0.1", 0)
        steering = stack.enter_context(steering or TransportStack(home, {}))
        transport = steering.wrap(UpstreamTransport())
        settings = steering.configure(config)
        session = ProxySession(settings, transport, entries, on_handoff=steering.notify_handoff, access=access)
        server = session.create_server(grace)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run_on, args=(listener,))
        thread.start()
        stack.callback(thread.join)
        stack.callback(server.stop)
        return Proxy(port, entries, server, thread, session.app, steering)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def proxy(listening):
    """With `up` as its only upstream."""

    def start(url, name="up", stream_usage=False, grace=1, **settings):
        return listening(Config(upstreams={name: Upstream(url, stream_usage)}, **settings), grace)

    return start


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


@pytest.fixture
def steered(listening, home):
    """With routes, limits and a webhook. Each upstream is a server, or a server and more of its settings."""

    def start(settings, env=None, **upstreams):
        pairs = {name: one if isinstance(one, tuple) else (one, {}) for name, one in upstreams.items()}
        config = config_of(settings, **{name: {"url": server.url} | more for name, (server, more) in pairs.items()})
        return listening(config, steering=TransportStack(home, env or {}, dashboard_url="http://dashboard"))

    return start
