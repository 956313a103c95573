"""What the recorder's process does, from its briefing to its last batch."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from playhead.config.home import Home
from playhead.dashboard.app import build_app
from playhead.dashboard.launch import ProxyStatus, StartupMessage
from playhead.dashboard.services import LatestStatus, Services
from playhead.proxy.server import Server, address_of, is_everywhere, listen, url_of
from playhead.proxy.webhooks import WebhookQueue
from playhead.recorder.service import RecorderService
from playhead.replay.fork import ForkJobs
from playhead.store.owner import announced


def main() -> None:
    logging.basicConfig(format="playhead: %(message)s")
    briefings = _briefings()
    if not isinstance(first := next(briefings, None), StartupMessage):
        return
    home = Home(Path(first.home))
    listener = listen(*first.address) if first.listener is None else socket.socket(fileno=first.listener)
    environment = {} if first.is_demo else os.environ  # the demo has no use for the user's keys, or their collector
    recorder, proxy, url = (
        RecorderService(home, first.config, environment),
        LatestStatus(is_everywhere(listener)),
        url_of(listener),
    )
    services = Services(recorder, ForkJobs(home), proxy, first.access, environment, first.is_demo)

    def follow(briefing: StartupMessage | ProxyStatus) -> None:
        if isinstance(briefing, ProxyStatus):
            proxy.pulse = briefing
            return
        recorder.configure(briefing.config)
        recorder.alarms.outbox = WebhookQueue.of(home, briefing.config.handoff, os.environ, url)
        proxy.base_urls = briefing.base_urls

    def follow_the_proxy(server: Server) -> None:
        try:
            for briefing in briefings:
                follow(briefing)
        finally:
            server.stop()

    follow(first)
    recorder.start()
    try:
        with announced(home, *address_of(listener)) as address:
            server = Server(build_app(services, address.secret), grace_seconds=2)
            threading.Thread(target=follow_the_proxy, args=(server,), daemon=True).start()
            server.run_on(listener)
    finally:
        services.replays.stop_all()
        recorder.stop()


def _briefings() -> Iterator[StartupMessage | ProxyStatus]:
    """Until the proxy closes its end. Not through sys.stdin, whose lock a waiting thread would hold at exit."""
    rest, decode = b"", msgspec.json.Decoder(StartupMessage | ProxyStatus).decode
    while more := os.read(0, 2**16):
        *lines, rest = (rest + more).split(b"\n")
        yield from map(decode, lines)
