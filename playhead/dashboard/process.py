"""What the recorder's process does, from its orders to its last batch."""

import logging
import os
import socket
import sys
import threading
from pathlib import Path

import msgspec

from playhead.dashboard.app import build_app
from playhead.dashboard.launch import Orders
from playhead.proxy.server import Server, listen
from playhead.recorder.service import RecorderService
from playhead.schemas.home import Home
from playhead.store.owner import announced


def main() -> None:
    logging.basicConfig(format="playhead: %(message)s")
    if not (line := sys.stdin.buffer.readline()):
        return
    orders = msgspec.json.decode(line, type=Orders)
    home = Home(Path(orders.home))
    listener = listen(orders.host, orders.port) if orders.listener is None else socket.socket(fileno=orders.listener)
    recorder = RecorderService(home, orders.config)
    recorder.start()
    try:
        with announced(home, orders.host, orders.port) as address:
            server = Server(build_app(recorder, orders.base_urls, address.secret, orders.is_demo), grace=2)
            threading.Thread(target=_stop_with_the_proxy, args=(server,), daemon=True).start()
            server.run_on(listener)
    finally:
        recorder.stop()


def _stop_with_the_proxy(server: Server) -> None:
    os.read(0, 1)  # nothing more is sent, so this returns when the other end closes
    server.should_exit = True
