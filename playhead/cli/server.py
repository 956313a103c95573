"""The long-running server behind `serve` and `demo`.

This process is the proxy. It starts a second one for the recorder and the dashboard, so that no query delays a token.
"""

import contextlib
import functools
import gc
import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from msgspec.structs import replace

from playhead.cli.options import ListenFlags
from playhead.cli.signals import handle_stop_signals
from playhead.config.home import Home
from playhead.config.polling import poll_in_thread
from playhead.dashboard.launch import ProxyStatus, RecorderProcess, StartupMessage
from playhead.formats.files import MAX_TEXT_FILE_BYTES
from playhead.journal.folder import try_lock
from playhead.journal.writer import JournalWriter
from playhead.proxy.access import MAKE_A_TOKEN, Access, is_loopback, read_token
from playhead.proxy.admission import LocalServer
from playhead.proxy.keys import KeyRing
from playhead.proxy.server import Server, listen, listens_on_all_addresses, local_url, raise_file_limit
from playhead.proxy.transports.signing import SHARED_VARIABLE, ProxyAudience
from playhead.proxy.transports.stack import TransportStack
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.render.terminal import print_message
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.session.session import ProxySession
from playhead.store.connection import check_available
from playhead.store.owner import RemoteDatabase

log = logging.getLogger(__name__)

_MIN_SAFE_TOKEN_LENGTH = 16
_RELOAD_POLL_SECONDS = 0.25
_SETTINGS_KEPT = "The settings stay as they were."


class ListenOptions(NamedTuple):
    """Where the server listens, and who may call it."""

    host: str
    port: int
    dashboard_port: int
    access: Access
    is_token_generated: bool = False

    @classmethod
    def from_flags(cls, flags: ListenFlags, has_sign_on: bool = False) -> Self:
        """Build the options. Raises `PlayheadError` if they would let strangers in."""
        if has_sign_on and flags.no_auth:
            raise PlayheadError("--no-auth was given, and the settings have [sign_on]. Drop one of them.")
        if not has_sign_on or read_token(os.environ):
            return cls(flags.host, flags.port, flags.dashboard_port, flags.access())
        # With a token that nobody knows, both ports take only keys and sign-on.
        access = Access.for_server({"PLAYHEAD_TOKEN": secrets.token_hex(24)}, flags.host, False, flags.allow_host or ())
        return cls(flags.host, flags.port, flags.dashboard_port, access, is_token_generated=True)


class Addresses(NamedTuple):
    """The URLs of a server that has started."""

    proxy: str
    dashboard: str
    base_urls: dict[str, str]
    """The base URL on the proxy for each upstream."""
    notes: list[str]
    """What the user should know about who may call."""


def serve_until_stopped(
    home: Home,
    reloader: "SettingsReloader",
    options: ListenOptions,
    on_ready: Callable[[Addresses], None],
    stopping: threading.Event | None = None,
    is_demo: bool = False,
) -> None:
    """Run the proxy and the recorder until a signal stops them.

    `on_ready` is called once both ports are open, and must not wait for a response from either. `stopping` is set when
    the signal comes.
    """
    config = reloader.config
    check_available(home, config)
    proxy_socket, dashboard_socket = _open_ports(options)
    proxy_url = local_url(proxy_socket)
    notes = _access_notes(options, listens_on_all_addresses(proxy_socket))
    addresses = Addresses(proxy_url, local_url(dashboard_socket), _base_urls(proxy_url, config), notes)

    home.create()
    serve_lock = try_lock(home.serve_lock)
    if not serve_lock:
        raise PlayheadError(f"another `playhead serve` is using {home.path}. Stop it, or set another PLAYHEAD_HOME.")

    if not options.access.is_for_owner:
        os.environ[SHARED_VARIABLE] = "1"
    look_up = functools.partial(_look_up_runs, home)
    # The stack is closed last, since it sends the webhook notices that the recorder queues while it stops.
    with TransportStack(home, os.environ, dashboard_url=addresses.dashboard, look_up=look_up) as stack:
        with (
            JournalWriter(home, config.journal.max_bytes, is_vital=True) as journal,
            LocalServer.announce(home, proxy_socket.getsockname()[1]) as local_server,
            KeyRing(home).watch() as keys,
        ):
            session = ProxySession(
                stack.configure(_fit_to_file_limit(config)),
                stack.wrap(UpstreamTransport(callers=ProxyAudience.OWNER)),
                journal,
                on_handoff=stack.notify_handoff,
                access=options.access,
                local_server=local_server,
                keys=keys,
            )
            server = session.create_server(config.proxy.grace_seconds)

            def read_status() -> ProxyStatus:
                connections = len(server.server_state.connections)
                return ProxyStatus(session.app.relayed, connections, dict(session.app.refused), journal.unsaved_drops)

            startup = StartupMessage(
                home=str(home.path),
                config=config,
                is_demo=is_demo,
                base_urls=addresses.base_urls,
                access=options.access,
            )
            recorder = RecorderProcess(startup, dashboard_socket, read_status)

            def apply_config(new_config: Config) -> None:
                session.app.configure(stack.configure(_fit_to_file_limit(new_config)))
                journal.set_cap(new_config.journal.max_bytes)
                server.grace_seconds = new_config.proxy.grace_seconds
                recorder.configure(new_config, _base_urls(proxy_url, new_config))

            _stop_on_signals(server, recorder, stopping or threading.Event())
            on_ready(addresses)
            _tune_garbage_collector()
            with reloader.watch(apply_config):
                server.run_on(proxy_socket)
        dashboard_socket.close()
        recorder.stop()
    serve_lock.release()


def _open_ports(options: ListenOptions) -> tuple[socket.socket, socket.socket]:
    if options.port and options.port == options.dashboard_port:
        raise PlayheadError(
            f"the proxy and the dashboard cannot both have port {options.port}. Change --dashboard-port."
        )
    return listen(options.host, options.port), listen(options.host, options.dashboard_port, "--dashboard-port")


def _base_urls(proxy_url: str, config: Config) -> dict[str, str]:
    return {name: f"{proxy_url}/{name}" for name in config.upstreams}


def _look_up_runs(home: Home, steps: list[str]) -> dict[str, str]:
    recorder = RemoteDatabase.find(home)
    if not recorder:
        return {}
    return recorder.find_recent_runs(steps)


def _fit_to_file_limit(config: Config) -> Config:
    """Lower `max_connections` to what the limit on open files allows. Past that, a client would get no response."""
    wanted = config.proxy.max_connections
    allowed = raise_file_limit(wanted)
    if allowed < wanted:
        message = "warning: the limit on open files allows %d connections, not %d. Raise `ulimit -n`."
        log.warning(message, allowed, wanted)
    return replace(config, proxy=replace(config.proxy, max_connections=allowed))


def _tune_garbage_collector() -> None:
    """Make collections short and frequent. Garbage may hold a whole request, and a long pause would delay tokens."""
    gc.freeze()
    gc.set_threshold(2000)


def _access_notes(options: ListenOptions, is_on_all_addresses: bool) -> list[str]:
    token = options.access.token
    notes = []
    if is_on_all_addresses:
        notes.append("It listens on all addresses. From elsewhere, put this machine's name in those URLs.")
    if options.is_token_generated:
        notes.append("The dashboard needs single sign-on or a key. Calls need a key from `playhead keys create`.")
    elif token:
        notes.append("Calls need PLAYHEAD_TOKEN in the header x-playhead-token, and the dashboard asks for it.")
        notes.append("To give a service or a person a limited role, run `playhead keys create`.")
    if is_loopback(options.host):
        return notes
    if not token:
        notes.append("Warning: anyone who can reach these ports can read every prompt, and spend this server's keys.")
    elif len(token) < _MIN_SAFE_TOKEN_LENGTH:
        notes.append(f"Warning: so short a token can be guessed. Make another: {MAKE_A_TOKEN}")
    return notes


def _stop_on_signals(server: Server, recorder: RecorderProcess, stopping: threading.Event) -> None:
    def stop(number: int, _: object) -> None:
        if not server.should_exit:
            server.stop()
            stopping.set()
            print_message("playhead: finishing calls in flight and storing the journal; Ctrl-C again stops at once")
        elif number == signal.SIGINT:
            server.force_exit = True
            recorder.kill()

    handle_stop_signals(stop)


class SettingsReloader:
    """Loads the settings again when their files change. `config` is the latest version that was valid."""

    def __init__(self, files: Sequence[Path], load: Callable[[], Config]) -> None:
        self._files = files
        self._load = load
        # Each of these is the contents of all the files.
        self._last_seen = self._read_files()
        self._last_tried = self._last_seen
        self._in_use = self._last_seen
        self.config = load()

    @contextlib.contextmanager
    def watch(self, apply: Callable[[Config], None]) -> Iterator[None]:
        """Poll the files in a thread for as long as the context lasts."""

        def poll_and_log_errors() -> None:
            try:
                self.poll(apply)
            except Exception:
                log.exception("could not reload the settings. %s", _SETTINGS_KEPT)

        with poll_in_thread(poll_and_log_errors, _RELOAD_POLL_SECONDS, "reloader"):
            yield

    def poll(self, apply: Callable[[Config], None]) -> None:
        """Apply a change once two polls agree on it. At the first, an editor may be halfway through saving."""
        previous = self._last_seen
        self._last_seen = self._read_files()
        if self._last_seen != previous or self._last_seen == self._last_tried:
            return
        self._last_tried = self._last_seen
        try:
            self._reload(apply)
        except PlayheadError as error:
            log.error("%s %s", error, _SETTINGS_KEPT)

    def _reload(self, apply: Callable[[Config], None]) -> None:
        for file, old_content, new_content in zip(self._files, self._in_use, self._last_seen, strict=True):
            if old_content and not new_content:  # A lost file must not lift a limit or a data boundary.
                raise PlayheadError(f"{file} is gone or empty. To have no settings, leave a comment in it.")
        config = self._load()
        if self._read_files() != self._last_seen:  # A file changed while it was being loaded.
            self._last_tried = []
            return

        apply(config)
        if config.store == self.config.store:
            log.warning("reloaded the settings")
        else:
            log.warning("reloaded the settings, but for [store], which needs a restart")
        self.config = config
        self._in_use = self._last_seen

    def _read_files(self) -> list[bytes | None]:
        return [_read_file(file) for file in self._files]


def _read_file(file: Path) -> bytes | None:
    try:
        if not file.is_file():
            return None
        with file.open("rb") as opened:
            return opened.read(MAX_TEXT_FILE_BYTES + 1)
    except OSError:
        return None
