"""Runs the recorder and the dashboard in the child process of `playhead serve`. `launch.py` is the parent's side."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from playhead.config.home import Home
from playhead.dashboard.app import build_app
from playhead.dashboard.evaluator_launch import EvaluatorProcess
from playhead.dashboard.jobs import JobRunner
from playhead.dashboard.launch import ProxyStatus, StartupMessage
from playhead.dashboard.services import LatestStatus, Services
from playhead.proxy.handoffs import HandoffNotifier
from playhead.proxy.server import Server, listen, listens_on_all_addresses, local_address, local_url
from playhead.recorder.service import RecorderService
from playhead.store.owner import publish_address

_Message = StartupMessage | ProxyStatus


def main() -> None:
    """Record and serve pages until the proxy closes this process's standard input."""
    logging.basicConfig(format="playhead: %(message)s")
    messages = _read_messages()
    startup = next(messages, None)
    if not isinstance(startup, StartupMessage):
        return

    home = Home(Path(startup.home))
    listener = _open_listener(startup)
    dashboard_url = local_url(listener)
    services = _build_services(home, startup, listener)
    evaluators = EvaluatorProcess(startup)

    def follow_proxy(server: Server) -> None:
        try:
            for message in messages:
                _apply_message(message, services, dashboard_url)
                if isinstance(message, StartupMessage):
                    evaluators.configure(message)
        finally:
            server.stop()

    _apply_message(startup, services, dashboard_url)
    services.recorder.start()
    try:
        with publish_address(home, *local_address(listener)) as address:
            server = Server(build_app(services, address.secret), grace_seconds=2)
            threading.Thread(target=follow_proxy, args=(server,), daemon=True).start()
            evaluators.start()
            server.run_on(listener)
    finally:
        evaluators.stop()
        services.alerts.stop()
        services.job_runner.close()
        services.recorder.stop()


def _read_messages() -> Iterator[_Message]:
    """Yield the proxy's messages until it closes the pipe."""
    decoder = msgspec.json.Decoder(_Message)
    partial_line = b""
    # This avoids sys.stdin, whose lock the reading thread would still hold when the process exits.
    while chunk := os.read(0, 2**16):
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        yield from map(decoder.decode, lines)


def _open_listener(startup: StartupMessage) -> socket.socket:
    if startup.listener is None:
        return listen(*startup.address)
    return socket.socket(fileno=startup.listener)


def _build_services(home: Home, startup: StartupMessage, listener: socket.socket) -> Services:
    environment = {} if startup.is_demo else os.environ  # the demo must not use the user's keys or collector
    return Services(
        recorder=RecorderService(home, startup.config, environment),
        job_runner=JobRunner(),
        proxy=LatestStatus(listens_on_all_addresses(listener)),
        access=startup.access,
        environment=environment,
        is_demo=startup.is_demo,
    )


def _apply_message(message: _Message, services: Services, dashboard_url: str) -> None:
    if isinstance(message, ProxyStatus):
        services.proxy.status = message
        return
    recorder = services.recorder
    recorder.configure(message.config)
    recorder.handoffs.notifier = HandoffNotifier.from_settings(
        recorder.home, message.config.handoff, os.environ, dashboard_url
    )
    services.alerts.configure(recorder, services.environment, dashboard_url)
    services.proxy.base_urls = message.base_urls
