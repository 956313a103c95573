"""One test under a tape: a private proxy in the test's own process.

Leads a client that was made before its test, as at import, to the test's proxy.

Such a client has its provider's address already. The providers' SDKs all send through httpx, so that is wrapped.
"""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from playhead.analysis.digests import label
from playhead.client.hook import HOOKED_NAMES
from playhead.client.on_import import on_import
from playhead.formats.recording import Recording
from playhead.formats.tape import check_tape_path, read_tape
from playhead.journal.writer import JournalWriter
from playhead.replay.agent import ActiveReplay, AgentReplay
from playhead.replay.matching.misses import IN_A_MARK, explain_miss
from playhead.replay.mocks import mocks_from
from playhead.replay.offline.network import Gateway
from playhead.replay.offline.preload.playhead_network_guard import check_open_connections, enforce
from playhead.replay.options import ReplayContext, ReplayOptions, allowed_hosts
from playhead.replay.recordings import check_playable
from playhead.replay.run import save
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, each


class EarlyClients:
    def __init__(self) -> None:
        self._routes: list[tuple[str, str]] = []
        on_import("httpx", self._wrap)
        on_import("httpx2", self._wrap)

    def reroute(self, routes: Mapping[str, str]) -> None:
        """`routes` has a URL on the proxy for each real base URL. With none, requests go where they are addressed."""
        pairs = ((real.rstrip("/"), proxied.rstrip("/")) for real, proxied in routes.items())
        self._routes = sorted(pairs, key=lambda pair: -len(pair[0]))

    def _rerouted(self, module: Any, request: Any) -> Any:
        url = str(request.url)
        for real, proxied in self._routes:
            if url.startswith(real) and url[len(real) :][:1] in ("", "/", "?"):
                address = module.URL(proxied + url[len(real) :])
                headers = request.headers.copy()
                headers.update({"host": address.netloc.decode(), "connection": "close"})
                more = {"headers": headers, "stream": request.stream, "extensions": request.extensions}
                return module.Request(request.method, address, **more)
        return None

    def _wrap(self, module: Any) -> None:
        """A rerouted request gets a transport of its own, since the client's may lead to a company's proxy."""
        send, send_async = module.HTTPTransport.handle_request, module.AsyncHTTPTransport.handle_async_request

        @functools.wraps(send)
        def send_rerouted(transport: Any, request: Any) -> Any:
            if rerouted := self._rerouted(module, request):
                return module.HTTPTransport(verify=False).handle_request(rerouted)
            return send(transport, request)

        @functools.wraps(send_async)
        async def send_async_rerouted(transport: Any, request: Any) -> Any:
            if rerouted := self._rerouted(module, request):
                return await module.AsyncHTTPTransport(verify=False).handle_async_request(rerouted)
            return await send_async(transport, request)

        module.HTTPTransport.handle_request = send_rerouted
        module.AsyncHTTPTransport.handle_async_request = send_async_rerouted


_RECORD = "record the tape again with --playhead-record"
_NO_CALL = (
    "the test made no call through Playhead. Leave the client's base_url to its variable, or make that URL an upstream "
    "in playhead.toml."
)


class Session(contextlib.ExitStack):
    """What all tests share, since a client may outlive the first.

    Between tests, the proxy's port is held and refuses calls, and the gateway lets everything through.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gateway = self.enter_context(Gateway(os.environ))
        self.early_clients = EarlyClients()
        self._holder = self.enter_context(self._bound(0))

    def listen(self) -> socket.socket:
        listener = self._bound(self._holder.getsockname()[1])
        listener.listen()
        return listener

    def _bound(self, port: int) -> socket.socket:
        made = socket.socket()
        for option in (socket.SO_REUSEADDR, getattr(socket, "SO_REUSEPORT", socket.SO_REUSEADDR)):
            made.setsockopt(socket.SOL_SOCKET, option, 1)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        made.bind(("127.0.0.1", port))
        return made


class TapedTest:
    """Paths start at the folder of the test's file."""

    def __init__(
        self,
        file: Path,
        test: str,
        records: bool,
        /,
        tape: str | os.PathLike[str] | None = None,
        *,
        ignore: Sequence[str] = (),
        mocks: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        via: Sequence[str] = (),
        allow_tools: Sequence[str] = (),
        allow_network: bool | Sequence[str] = False,
        allow_unverified: bool = False,
    ) -> None:
        self._path = file.parent / (tape or Path("tapes", file.stem, f"{_file_name(test)}.jsonl"))
        self.has_failed = False
        self._records = records
        self._stack = contextlib.ExitStack()
        self._recorded: Recording | None = None
        given = mocks_from(mocks, file.parent)
        plan = ReplayOptions(
            command=("pytest", test),
            live_from=1 if records else None,
            mocks=given.for_recording() if records else given,
            ignore=each(ignore),
            via=each(via),
            allow_tools=each(allow_tools),
            allow_network=allowed_hosts(allow_network),
            allow_unverified=allow_unverified,
        )
        plan.check()
        if not (records or self._path.is_file()):
            raise PlayheadError(f"there is no tape {self._path}. Record it with: pytest --playhead-record")
        if records and self._path.exists():
            check_tape_path(self._path)
        recording = Recording("") if records else read_tape(self._path)
        if not records:
            check_playable(recording)
        self._surroundings = ReplayContext(dict(os.environ))
        self._replay = AgentReplay(recording, plan, self._surroundings)
        self.warnings = self._replay.warnings

    def begin(self, session: Session) -> None:
        with contextlib.ExitStack() as stack:
            home, cap = self._surroundings.home, self._replay.config.journal.max_bytes
            journal = stack.enter_context(JournalWriter(home, cap)) if self._records else None
            self._playing: ActiveReplay = stack.enter_context(
                self._replay.playing(journal, session.listen(), session.gateway)
            )
            self._playing.proxy.hooks.update(HOOKED_NAMES)
            session.early_clients.reroute(self._routes())
            stack.callback(session.early_clients.reroute, {})
            if network := self._playing.network:
                check_open_connections()
                enforce(network.policy)
                stack.callback(enforce, None)
            stack.enter_context(_in_force(self._playing.environment))
            stack.callback(self._end_as_failed)
            self._stack, self._has_ended = stack.pop_all(), False

    def _routes(self) -> dict[str, str]:
        """For each base URL that a client may have had before the test, its place on the test's proxy."""
        proxy = self._playing.environment["PLAYHEAD_URL"]
        names = {} if self._records else {url: name for name, url in BUILT_IN_UPSTREAMS.items()}
        names |= {url: name for name, url in reversed(self._replay.wiring.real_urls().items())}
        return {url: f"{proxy}/{name}" for url, name in names.items() if not proxy.startswith(url.rstrip("/"))}

    def _end_as_failed(self) -> None:
        if not self._has_ended:
            self._playing.proxy.outcome(1, b"")

    def first_miss(self) -> str | None:
        """What the replay has refused first, in words: a connection, or else a call."""
        network = self._playing.network
        if network and (hosts := network.blocked_hosts()):
            return (
                f"the test tried to reach {hosts[0]}, which is blocked offline. Record the tool or the client that "
                f'does so, or add allow_network="{hosts[0]}" to the mark.'
            )
        if complaints := self._playing.stage.complaints:
            return complaints[0]
        return next((explain_miss(miss, IN_A_MARK) for miss in self._playing.stage.player.misses), None)

    def judge(self) -> str | None:
        """Once the test's body has passed: what is wrong all the same."""
        self._has_ended, outcome = True, self._playing.proxy.outcome(0, b"")
        if not self._playing.stage.steps and not len(outcome.recording):
            return self.first_miss() or _NO_CALL
        report = self._replay.judge(self._playing, outcome)
        if self._records:
            self._recorded = outcome.recording
            return f"{report.reason}. No tape was written." if report.verdict == "inconclusive" else None
        if report.verdict == "inconclusive":
            return self.first_miss() or f"{report.reason}."
        if report.verdict != "same":
            return self.first_miss() or f"{report.reason}. If that is intended, {_RECORD}."
        return next((f"the mock of {name} never fired" for name in report.unfired_mocks), None)

    def end(self) -> str | None:
        """Returns what went wrong in the teardown of a test that had passed."""
        self._stack.close()
        if self._recorded and not self.has_failed:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            save(self._recorded, self._path, None, is_for_tests=True)
        return None if self.has_failed else self.first_miss()


def _file_name(test: str) -> str:
    """A name that had to be changed, as any with parameters is, gets a hash: two tests must not share a tape."""
    name = test.partition("::")[2].replace("::", ".")
    plain = re.sub(r"[^\w.-]+", "-", name).strip("-")[:100]
    return plain if plain == name else f"{plain}-{label(name)[:8]}"


@contextlib.contextmanager
def _in_force(environment: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name, value in environment.items() if os.environ.get(name) != value}
    os.environ.update({name: environment[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
