"""What `serve` and `demo` run. This process is the proxy; it starts a second one for the recorder and the dashboard.

Watches the files of the settings for `serve`.
"""

import contextlib
import functools
import gc
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from playhead.cli.options import ListenFlags, at_stop_signals
from playhead.config.home import Home
from playhead.dashboard.launch import ProxyStatus, RecorderProcess, StartupMessage
from playhead.formats.files import LARGEST_TEXT_FILE
from playhead.journal.folder import try_lock
from playhead.journal.writer import JournalWriter
from playhead.proxy.access import MAKE_A_TOKEN, Access, is_loopback
from playhead.proxy.app import ProxyApp
from playhead.proxy.local_server import announced
from playhead.proxy.server import Server, is_everywhere, listen, make_room, url_of
from playhead.proxy.transports.stack import TransportStack
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.render.terminal import say
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.store.connection import check_available
from playhead.store.owner import RemoteDatabase

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_KEPT = "The settings stay as they were."


class Reloader:
    """`config` is the latest that was right. A file that is lost must not lift a limit or a data boundary."""

    def __init__(self, files: Sequence[Path], load: Callable[[], Config]) -> None:
        self._files = files
        self._load = load
        self._seen = self._taken = self._in_use = self._contents()
        self.config = load()

    @contextlib.contextmanager
    def watching(self, adopt: Callable[[Config], None]) -> Iterator[None]:
        stopping = threading.Event()

        def watch() -> None:
            while not stopping.wait(_LOOK_SECONDS):
                try:
                    self.look(adopt)
                except Exception:
                    log.exception("could not reload the settings. %s", _KEPT)

        (thread := threading.Thread(target=watch, name="reloader", daemon=True)).start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()

    def look(self, adopt: Callable[[Config], None]) -> None:
        """A change counts once two looks agree, since an editor may be halfway through its save."""
        before, self._seen = self._seen, self._contents()
        if self._seen != before or self._seen == self._taken:
            return
        files = zip(self._files, self._in_use, self._seen, strict=True)
        self._taken, gone = self._seen, [file for file, old, new in files if old and not new]
        try:
            if gone:
                raise PlayheadError(f"{gone[0]} is gone or empty. To have no settings, leave a comment in it.")
            config = self._load()
            if self._contents() != self._taken:
                self._taken = []
                return
            adopt(config)
        except PlayheadError as error:
            log.error("%s %s", error, _KEPT)
            return
        store = ", but for [store], which needs a restart" * (config.store != self.config.store)
        self.config, self._in_use = config, self._seen
        log.warning("reloaded the settings%s", store)

    def _contents(self) -> list[bytes | None]:
        return [_content(file) for file in self._files]


def _content(file: Path) -> bytes | None:
    try:
        if not file.is_file():
            return None
        with file.open("rb") as opened:
            return opened.read(LARGEST_TEXT_FILE + 1)
    except OSError:
        return None


_SHORTEST_SAFE_TOKEN = 16


class Listening(NamedTuple):
    host: str
    port: int
    dashboard_port: int
    access: Access

    @classmethod
    def of(cls, flags: ListenFlags) -> "Listening":
        return cls(flags.host, flags.port, flags.dashboard_port, flags.access())


class Addresses(NamedTuple):
    proxy: str
    dashboard: str
    base_urls: dict[str, str]
    notes: list[str]  # on who may call


def serve_until_stopped(
    home: Home,
    settings: Reloader,
    listening: Listening,
    ready: Callable[[Addresses], None],
    stopping: threading.Event | None = None,
    is_demo: bool = False,
) -> None:
    """`ready` is called once both ports are open, and must not wait on either. `stopping` is set at a stop signal."""
    check_available(home, config := settings.config)
    host, port, dashboard_port, access = listening
    if port == dashboard_port != 0:
        raise PlayheadError(f"the proxy and the dashboard cannot both have port {port}. Change --dashboard-port.")
    proxy, dashboard = listen(host, port), listen(host, dashboard_port, "--dashboard-port")
    url = url_of(proxy)

    def base_urls(config: Config) -> dict[str, str]:
        return {name: f"{url}/{name}" for name in config.upstreams}

    addresses = Addresses(url, url_of(dashboard), base_urls(config), _notes(listening, is_everywhere(proxy)))
    home.create()
    if not (only_one := try_lock(home.serve_lock)):
        raise PlayheadError(f"another `playhead serve` is using {home.path}. Stop it, or set another PLAYHEAD_HOME.")
    steering = TransportStack(home, os.environ, addresses.dashboard, look_up=functools.partial(_runs_of, home))
    with steering:  # to the last: the recorder leaves it notices
        journal = JournalWriter(home, config.journal.max_bytes, is_vital=True)
        with journal, announced(home, proxy.getsockname()[1]) as neighbour:
            live = UpstreamTransport()
            relay = ProxyApp(
                _within_means(config), live, journal, announced=neighbour, steering=steering, access=access
            )
            server = Server(relay, config.proxy.grace_seconds, relay.drain)

            def pulse() -> ProxyStatus:
                return ProxyStatus(
                    relay.relayed, len(server.server_state.connections), dict(relay.refused), journal.unfiled
                )

            briefing = StartupMessage(
                home=str(home.path), config=config, is_demo=is_demo, base_urls=addresses.base_urls, access=access
            )
            recorder = RecorderProcess(briefing, dashboard, pulse)

            def adopt(new: Config) -> None:
                relay.configure(_within_means(new))
                journal.set_cap(new.journal.max_bytes)
                server.grace = new.proxy.grace_seconds
                recorder.configure(new, base_urls(new))

            _stop_at_signals(server, recorder, stopping or threading.Event())
            ready(addresses)
            gc.freeze()
            gc.set_threshold(2000)  # from here on garbage may hold a request, and a long pause would delay tokens
            with settings.watching(adopt):
                server.run_on(proxy, live.close)
        dashboard.close()
        recorder.stop()
    only_one.release()


def _runs_of(home: Home, steps: list[str]) -> dict[str, str]:
    recorder = RemoteDatabase.find(home)
    return recorder.runs_of(steps) if recorder else {}


def _within_means(config: Config) -> Config:
    """Past the system's limit on open files, a client would get no answer at all."""
    if (room := make_room(wanted := config.proxy.max_connections)) < wanted:
        log.warning("warning: the limit on open files allows %d connections, not %d. Raise `ulimit -n`.", room, wanted)
    return replace(config, proxy=replace(config.proxy, max_connections=room))


def _notes(listening: Listening, everywhere: bool) -> list[str]:
    token, notes = listening.access.token, []
    if everywhere:
        notes.append("It listens on all addresses. From elsewhere, put this machine's name in those URLs.")
    if token:
        notes.append("Calls need PLAYHEAD_TOKEN in the header x-playhead-token, and the dashboard asks for it.")
    if not is_loopback(listening.host) and not token:
        notes.append("Warning: anyone who can reach these ports can read every prompt, and spend this server's keys.")
    elif not is_loopback(listening.host) and len(token or "") < _SHORTEST_SAFE_TOKEN:
        notes.append(f"Warning: so short a token can be guessed. Make another: {MAKE_A_TOKEN}")
    return notes


def _stop_at_signals(server: Server, recorder: RecorderProcess, stopping: threading.Event) -> None:
    def stop(number: int, _: object) -> None:
        if server.should_exit and number == signal.SIGINT:
            server.force_exit = True
            recorder.kill()
        elif not server.should_exit:
            server.stop()
            stopping.set()
            say("playhead: finishing calls in flight and storing the journal; Ctrl-C again stops at once")

    at_stop_signals(stop)
