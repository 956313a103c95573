"""Runs one pytest test against a tape, or records that tape, with a proxy inside the test's own process."""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.client.hook import HOOKED_NAMES
from playhead.client.inner_calls import on_import
from playhead.formats.recording import Recording
from playhead.formats.tape import check_tape_path, read_tape
from playhead.journal.writer import JournalWriter
from playhead.replay.agent import ActiveReplay, CommandAgent
from playhead.replay.matching.misses import PYTEST_HINTS, explain_miss
from playhead.replay.mocks import mocks_from
from playhead.replay.offline.network import Gateway
from playhead.replay.offline.preload.playhead_network_guard import check_open_connections, enforce
from playhead.replay.options import ReplayContext, ReplayOptions, allowed_hosts
from playhead.replay.recordings import check_playable
from playhead.replay.run import save_tape
from playhead.replay.verdict import describe_blocked_hosts, verdict
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, as_tuple

_NO_CALL = (
    "the test made no call through Playhead. Let the client take its base_url from the environment, or add that URL "
    "as an upstream in playhead.toml."
)


class TapedTest:
    """One marked test. The plugin calls `start`, then `judge` if the test's body passed, and then `finish`.

    `tape` and the arguments after it come from the pytest mark. Paths are relative to the folder of the test's file.
    """

    _active: ActiveReplay

    def __init__(
        self,
        file: Path,
        node_id: str,
        is_recording: bool,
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
        self.has_failed = False
        self._is_recording = is_recording
        self._tape_path = file.parent / (tape or Path("tapes", file.stem, f"{_tape_stem(node_id)}.jsonl"))
        self._cleanup = contextlib.ExitStack()
        self._was_judged = False
        self._new_recording: Recording | None = None

        options = ReplayOptions(
            command=("pytest", node_id),
            mocks=mocks_from(mocks, file.parent),
            ignore=as_tuple(ignore),
            via=as_tuple(via),
            allow_tools=as_tuple(allow_tools),
            allow_network=allowed_hosts(allow_network),
            allow_unverified=allow_unverified,
            caller="pytest",
        )
        if is_recording:
            options = replace(options, live_from=1, mocks=options.mocks.for_recording())
        options.check()
        self._context = ReplayContext(dict(os.environ))
        self._agent = CommandAgent(self._load_tape(), options, self._context)
        self.warnings = self._agent.warnings

    def _load_tape(self) -> Recording:
        """Read the tape to replay. When recording, return an empty tape, so that every call goes live."""
        if self._is_recording:
            if self._tape_path.exists():
                check_tape_path(self._tape_path)
            return Recording("")
        if not self._tape_path.is_file():
            raise PlayheadError(f"there is no tape {self._tape_path}. Record it with: pytest --playhead-record")
        recording = read_tape(self._tape_path)
        check_playable(recording)
        return recording

    def start(self, resources: "SharedTestResources") -> None:
        """Start the proxy, point this process at it, and block the network unless the test is being recorded."""
        with contextlib.ExitStack() as stack:
            journal = None
            if self._is_recording:
                journal = stack.enter_context(JournalWriter(self._context.home, self._agent.config.journal.max_bytes))
            self._active = stack.enter_context(self._agent.start(journal, resources.listen(), resources.gateway))
            self._active.session.hook_names.update(HOOKED_NAMES)

            resources.rerouter.set_routes(self._proxy_routes())
            stack.callback(resources.rerouter.set_routes, {})
            if self._active.network:
                check_open_connections()
                enforce(self._active.network.policy)
                stack.callback(enforce, None)
            stack.enter_context(_set_environment(self._active.environment))
            stack.callback(self._end_run_unless_judged)
            self._cleanup = stack.pop_all()

    def _proxy_routes(self) -> dict[str, str]:
        """Map each base URL that a client may have got before the test to its address on the test's proxy."""
        upstream_names = {}
        if not self._is_recording:
            upstream_names = {url: name for name, url in BUILT_IN_UPSTREAMS.items()}
        # Reversed, so that the first of several upstreams with one URL wins.
        upstream_names |= {url: name for name, url in reversed(self._agent.bindings.real_urls().items())}

        proxy = self._active.environment["PLAYHEAD_URL"]
        return {url: f"{proxy}/{name}" for url, name in upstream_names.items() if not proxy.startswith(url.rstrip("/"))}

    def _end_run_unless_judged(self) -> None:
        if not self._was_judged:
            self._active.session.finish(1, b"")

    def explain_first_refusal(self) -> str | None:
        """Describe the first connection that the replay blocked, or else the first call that it refused."""
        if blocked_hosts := self._active.blocked_hosts():
            return f"{describe_blocked_hosts(blocked_hosts, 'pytest')}."
        transport = self._active.transport
        if transport.complaints:
            return transport.complaints[0]
        if transport.player.misses:
            return explain_miss(transport.player.misses[0], PYTEST_HINTS)
        return None

    def judge(self) -> str | None:
        """Return why the test must fail although its body has passed, or None if all is well."""
        self._was_judged = True
        ended = self._active.session.finish(0, b"")
        if not self._active.transport.steps and not len(ended.recording):
            return self.explain_first_refusal() or _NO_CALL
        report = verdict(self._agent.collect(self._active, ended))

        if self._is_recording:
            self._new_recording = ended.recording
            if report.verdict == "inconclusive":
                return f"{report.reason}. No tape was written."
            return None

        if report.verdict == "inconclusive":
            return self.explain_first_refusal() or f"{report.reason}."
        if report.verdict == "different":
            advice = "If that is intended, record the tape again with --playhead-record."
            return self.explain_first_refusal() or f"{report.reason}. {advice}"
        if report.unfired_mocks:
            return f"the mock of {report.unfired_mocks[0]} never fired"
        return None

    def finish(self) -> str | None:
        """Stop the proxy, and save the recording of a test that passed.

        Returns an explanation if the test had passed, but the replay refused something during its teardown.
        """
        self._cleanup.close()
        if self.has_failed:
            return None
        if self._new_recording:
            self._tape_path.parent.mkdir(parents=True, exist_ok=True)
            save_tape(self._new_recording, self._tape_path, None, is_for_tests=True)
        return self.explain_first_refusal()


class SharedTestResources(contextlib.ExitStack):
    """The proxy's port and the network gateway. All tests share them, because a client may outlive its first test.

    Between tests, the port stays reserved and refuses connections, and the gateway lets everything through.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gateway = self.enter_context(Gateway(os.environ))
        self.rerouter = HttpxRerouter()
        reservation = self.enter_context(_bind_loopback(0))
        self._port: int = reservation.getsockname()[1]

    def listen(self) -> socket.socket:
        """Open a listening socket on the reserved port, for one test's proxy."""
        listener = _bind_loopback(self._port)
        listener.listen()
        return listener


def _bind_loopback(port: int) -> socket.socket:
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "SO_REUSEPORT"):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.bind(("127.0.0.1", port))
    return sock


class HttpxRerouter:
    """Sends the requests of a client that was created before its test, such as at import, to the test's proxy.

    Such a client already has its provider's address, so environment variables cannot redirect it. The providers' SDKs
    all send through httpx, so this wraps httpx's transports. Any other such client is blocked offline.
    """

    def __init__(self) -> None:
        self._routes: dict[str, str] = {}
        on_import("httpx", self._patch)
        on_import("httpx2", self._patch)

    def set_routes(self, routes: Mapping[str, str]) -> None:
        """Set the URL on the proxy for each real base URL. Other requests go where they are addressed."""
        trimmed: dict[str, str] = {}
        for real, proxied in routes.items():
            trimmed.setdefault(real.rstrip("/"), proxied.rstrip("/"))
        longest_first = sorted(trimmed, key=len, reverse=True)
        self._routes = {real: trimmed[real] for real in longest_first}

    def _patch(self, httpx: Any) -> None:
        # A rerouted request gets a new transport, because the client's own may lead to a company's proxy.
        send = httpx.HTTPTransport.handle_request
        send_async = httpx.AsyncHTTPTransport.handle_async_request

        @functools.wraps(send)
        def send_rerouted(transport: Any, request: Any) -> Any:
            if rerouted := self._reroute(httpx, request):
                return httpx.HTTPTransport(verify=False).handle_request(rerouted)
            return send(transport, request)

        @functools.wraps(send_async)
        async def send_async_rerouted(transport: Any, request: Any) -> Any:
            if rerouted := self._reroute(httpx, request):
                return await httpx.AsyncHTTPTransport(verify=False).handle_async_request(rerouted)
            return await send_async(transport, request)

        httpx.HTTPTransport.handle_request = send_rerouted
        httpx.AsyncHTTPTransport.handle_async_request = send_async_rerouted

    def _reroute(self, httpx: Any, request: Any) -> Any:
        """Return a copy of the request that is addressed to the proxy, or None if no route matches it."""
        url = str(request.url)
        for real, proxied in self._routes.items():
            if url == real or url.startswith((f"{real}/", f"{real}?")):
                new_url = httpx.URL(proxied + url.removeprefix(real))
                headers = request.headers.copy()
                headers.update({"host": new_url.netloc.decode(), "connection": "close"})
                return httpx.Request(
                    request.method, new_url, headers=headers, stream=request.stream, extensions=request.extensions
                )
        return None


def _tape_stem(node_id: str) -> str:
    """Turn a test's id into a file name. If that changes the name, a hash keeps two tests from sharing a tape."""
    name = node_id.partition("::")[2].replace("::", ".")
    safe_name = re.sub(r"[^\w.-]+", "-", name).strip("-")[:100]
    if safe_name == name:
        return name
    return f"{safe_name}-{short_hash(name)[:8]}"


@contextlib.contextmanager
def _set_environment(environment: Mapping[str, str]) -> Iterator[None]:
    """Set variables in this process, and afterwards restore only the variables that were changed here."""
    changed = {name: value for name, value in environment.items() if os.environ.get(name) != value}
    previous = {name: os.environ[name] for name in changed if name in os.environ}
    os.environ.update(changed)
    try:
        yield
    finally:
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update(previous)
