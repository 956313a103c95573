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
class RunningProxy:
    """A proxy in this process, with its journal in memory."""

    port: int
    entries: Entries
    server: Server
    thread: threading.Thread
    app: ProxyApp
    stack: TransportStack

    def post(self, path, body, headers=None):
        return fetch(self.port, "POST", path, body, JSON | (headers or {}))

    def begin(self, path, body, headers=None):
        return begin(self.port, "POST", path, body, JSON | (headers or {}))

    def step(self, response):
        """Return the step that was recorded for a response."""
        [exchange] = [exchange for exchange in self.entries.exchanges() if exchange.id == response.step]
        return steps_of(exchange)[0]

    def run(self):
        """Return all of the proxy's calls as one run."""
        events = [entry.event for entry in list(self.entries) if isinstance(entry, EventEntry) and entry.event.run]
        return read_run(recording_of(*self.entries.exchanges(), events=events), Config(), now())

    def only_call(self):
        """Wait for the proxy's one call to end, and return its exchange and its step."""
        wait_for(lambda: self.entries and getattr(self.entries[-1], "final", len(self.entries) > 1))
        [exchange] = self.entries.exchanges()
        return exchange, steps_of(exchange)[0]


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


@pytest.fixture
def start_proxy(home):
    """Start a proxy from a `Config`. `outer_layer` wraps its transport."""

    def start(
        config, grace=1, stack=None, access=None, outer_layer=lambda transport: transport, upstream=None, keys=None
    ):
        stack = cleanup.enter_context(stack or TransportStack(home, {}))
        entries = Entries()
        transport = outer_layer(stack.wrap(upstream or UpstreamTransport()))
        settings = stack.configure(config)
        session = ProxySession(settings, transport, entries, on_handoff=stack.notify_handoff, access=access, keys=keys)
        server = session.create_server(grace)
        listener = listen("127.0.0.1", 0)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run_on, args=(listener,))
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(server.stop)
        return RunningProxy(port, entries, server, thread, session.app, stack)

    with contextlib.ExitStack() as cleanup:
        yield start


@pytest.fixture
def proxy(start_proxy):
    """Start a proxy with one upstream, which is named `up`."""

    def start(url, name="up", stream_usage=False, grace=1, **settings):
        return start_proxy(Config(upstreams={name: Upstream(url, stream_usage)}, **settings), grace)

    return start


@pytest.fixture
def proxy_with(start_proxy, home):
    """Start a proxy from settings in TOML. Each upstream is a server, or a pair of a server and more settings."""

    def start(settings, env=None, **upstreams):
        tables = {}
        for name, upstream in upstreams.items():
            server, more_settings = upstream if isinstance(upstream, tuple) else (upstream, {})
            tables[name] = {"url": server.url} | more_settings
        stack = TransportStack(home, env or {}, dashboard_url="http://dashboard")
        return start_proxy(config_of(settings, **tables), stack=stack)

    return start
