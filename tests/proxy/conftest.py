import contextlib
import threading
from dataclasses import dataclass

import pytest

from playhead.proxy.live import Live
from playhead.proxy.relay import Relay
from playhead.proxy.server import Server, listen
from playhead.schemas.config import Config, Upstream
from support.builders import Entries, steps_of
from support.http import JSON, begin, fetch, wait_for


@dataclass
class Proxy:
    port: int
    entries: Entries
    server: Server
    thread: threading.Thread

    def post(self, path, body, headers=None):
        return fetch(self.port, "POST", path, body, JSON | (headers or {}))

    def begin(self, path, body, headers=None):
        return begin(self.port, "POST", path, body, JSON | (headers or {}))

    def only_call(self):
        wait_for(lambda: self.entries and getattr(self.entries[-1], "final", len(self.entries) > 1))
        [exchange] = self.entries.exchanges()
        return exchange, steps_of(exchange)[0]


@pytest.fixture
def proxy():
    """Starts the relay in this process, with `up` as its only upstream and a journal in memory."""

    def start(url, name="up", stream_usage=False, grace=1, **settings):
        entries, live, listener = Entries(), Live(), listen("127.0.0.1", 0)
        config = Config(upstreams={name: Upstream(url, stream_usage)}, **settings)
        server = Server(relay := Relay(config, live, entries), grace, relay.drain)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run_on, args=(listener, live.close))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return Proxy(port, entries, server, thread)

    with contextlib.ExitStack() as stack:
        yield start
