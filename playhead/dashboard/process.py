"""What the recorder's process does, from its briefing to its last batch."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from playhead.dashboard.app import build_app
from playhead.dashboard.launch import Briefing
from playhead.dashboard.services import Services
from playhead.proxy.handoff.outbox import Outbox
from playhead.proxy.server import Server, listen, url_of
from playhead.recorder.service import RecorderService
from playhead.replay.from_here.running import Running
from playhead.schemas.home import Home
from playhead.store.owner import announced


def main() -> None:
    logging.basicConfig(format="playhead: %(message)s")
    briefings = _briefings()
    if not (first := next(briefings, None)):
        return
    home = Home(Path(first.home))
    listener = listen(first.host, first.port) if first.listener is None else socket.socket(fileno=first.listener)
    recorder, base_urls, url = RecorderService(home, first.config), dict(first.base_urls), url_of(listener)
    # The demo has no use for the user's keys.
    services = Services(recorder, Running(home), base_urls, {} if first.is_demo else os.environ, first.is_demo)

    def follow(briefing: Briefing) -> None:
        recorder.configure(briefing.config)
        recorder.alarms.outbox = Outbox.of(home, briefing.config.handoff, os.environ, url)
        base_urls.update(briefing.base_urls)

    def follow_the_proxy(server: Server) -> None:
        try:
            for briefing in briefings:
                follow(briefing)
        finally:
            server.should_exit = True

    follow(first)
    recorder.start()
    try:
        with announced(home, first.host, first.port) as address:
            server = Server(build_app(services, address.secret), grace=2)
            threading.Thread(target=follow_the_proxy, args=(server,), daemon=True).start()
            server.run_on(listener)
    finally:
        services.replays.stop_all()
        recorder.stop()


def _briefings() -> Iterator[Briefing]:
    """Until the proxy closes its end. Not through sys.stdin, whose lock a waiting thread would hold at exit."""
    rest = b""
    while more := os.read(0, 2**16):
        *lines, rest = (rest + more).split(b"\n")
        yield from (msgspec.json.decode(line, type=Briefing) for line in lines)
