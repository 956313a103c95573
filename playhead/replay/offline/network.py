"""Blocks an offline replay's connections to anything but loopback, and reports each host that it blocked.

Three guards share one `NetworkPolicy`, and child processes inherit all of them:

| Program | What is blocked | How |
|---|---|---|
| Python 3.8 or newer | TCP, UDP and name lookups | a `sitecustomize` on `PYTHONPATH` |
| Node.js | TCP and UDP | `--require` in `NODE_OPTIONS` |
| anything else | HTTP and HTTPS, if the client obeys proxy settings | `Gateway`, through `HTTP_PROXY` and the like |

Loopback stays open for fixtures and databases. Python and Node.js cannot reach the loopback ports of real services:
a provider, a service or a redirect on the tape, the user's HTTP proxy, and another home's `serve`.

The guards catch mistakes, but they are not a sandbox. A network namespace would be stricter, but it would also cut the
command off from its fixtures on loopback, and it exists only on Linux.
"""

import contextlib
import re
import socket
import tempfile
import threading
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self
from urllib.parse import SplitResult, urlsplit

from playhead.proxy.peer import Peer
from playhead.replay.offline.preload.playhead_network_guard import NetworkPolicy, is_loopback, unguarded, with_preloads
from playhead.session.terminal import block_signals

_DIRECT_HOSTS = "localhost,127.0.0.1,::1"
_MAX_LOG_LENGTH = 2**20
_MAX_HOST_LENGTH = 300

_CHUNK_BYTES = 2**16
_MAX_HEAD_BYTES = 2**16
_HEAD_END = b"\r\n\r\n"
_CONNECT_TIMEOUT_SECONDS = 30
_CONNECTION_HEADERS = re.compile(rb"\r\n(?:proxy-)?connection:[^\r]*", re.IGNORECASE)
_PROXY_LOGIN_HEADER = re.compile(rb"\r\nproxy-authorization:[^\r]*", re.IGNORECASE)


@contextlib.contextmanager
def offline_network(
    gateway: "Gateway", allowed_hosts: Sequence[str], closed_ports: Iterable[int]
) -> Iterator["OfflineNetwork"]:
    """Put a policy in force for one replay. `allowed_hosts` are written as `--allow-network` takes them."""
    urls = [urlsplit(f"//{host}") for host in allowed_hosts]
    with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
        policy = NetworkPolicy(
            allowed=[(url.hostname or "", url.port) for url in urls],
            closed_ports=sorted(set(closed_ports) - {gateway.port}),
            log=str(Path(folder, "blocked")),
        )
        network = OfflineNetwork(policy, gateway)
        gateway.policy = policy
        try:
            yield network
        finally:
            gateway.policy = None
            network.read_log()  # for the last time, since its folder is about to go


class OfflineNetwork:
    """The network guards of one replay."""

    def __init__(self, policy: NetworkPolicy, gateway: "Gateway") -> None:
        self.policy = policy
        self._gateway = gateway
        self._blocked_hosts: list[str] = []

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that make a command load a guard, or else send its requests to the gateway."""
        proxies = {f"{scheme}_proxy": self._gateway.url_for(scheme) for scheme in ("http", "https", "all")}
        proxies["no_proxy"] = _DIRECT_HOSTS

        java_options = [environment.get("JAVA_TOOL_OPTIONS", "")]
        for scheme in ("http", "https"):
            java_options.append(f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={self._gateway.port}")

        extended = {name: environment[name] for name in ("PYTHONPATH", "NODE_OPTIONS") if name in environment}
        return {
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            **with_preloads(extended),
            "PLAYHEAD_OFFLINE": self.policy.as_json(),
            "JAVA_TOOL_OPTIONS": " ".join(java_options).strip(),
        }

    def blocked_hosts(self) -> list[str]:
        """Return each host that has been blocked so far. This still works after the replay has ended."""
        self.read_log()
        return self._blocked_hosts

    def read_log(self) -> None:
        """Reread the log file, in which the guards of all processes write the hosts that they block."""
        with contextlib.suppress(OSError), Path(self.policy.log).open(encoding="utf-8", errors="replace") as file:
            lines = file.read(_MAX_LOG_LENGTH).splitlines()
            self._blocked_hosts = [line[:_MAX_HOST_LENGTH] for line in dict.fromkeys(lines)]


def loopback_ports(urls: Iterable[str]) -> set[int]:
    """Return the ports of those URLs that are on loopback."""
    ports = set()
    for url in urls:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            if parts.hostname and is_loopback(parts.hostname):
                ports.add(_port_of(parts))
    return ports


def _port_of(url: SplitResult) -> int:
    default_port = 443 if url.scheme == "https" else 80
    return url.port or default_port


def proxies_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the user's own HTTP proxies by scheme, in the form that urllib uses."""
    proxies = {}
    for name, value in sorted(environment.items()):  # lower case sorts last, and so wins
        if not value or not name.lower().endswith("_proxy"):
            continue
        scheme = name.lower().removesuffix("_proxy")
        needs_scheme = scheme != "no" and "://" not in value
        proxies[scheme] = f"http://{value}" if needs_scheme else value
    return proxies


class Gateway:
    """An HTTP proxy that refuses what its `policy` does not allow. It is for programs that cannot preload a guard.

    With no policy, it lets everything through. Allowed requests go through the user's own proxy, if the user has one.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.policy: NetworkPolicy | None = None
        self._user_proxies = proxies_in(environment)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self._is_closed = False

    def __enter__(self) -> Self:
        with block_signals():
            threading.Thread(target=self._accept_clients, name="offline gateway", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError), unguarded():
            socket.create_connection(("127.0.0.1", self.port), timeout=1).close()  # this wakes `accept`

    def url_for(self, scheme: str) -> str:
        """Return the gateway's URL. It has the login for the user's proxy, which the gateway passes on."""
        login, at_sign, _ = self._user_proxy(scheme).netloc.rpartition("@")
        return f"http://{login}{at_sign}127.0.0.1:{self.port}"

    def _user_proxy(self, scheme: str) -> SplitResult:
        return urlsplit(self._user_proxies.get(scheme) or self._user_proxies.get("all", ""))

    def _accept_clients(self) -> None:
        with self._listener:
            while not self._is_closed:
                with contextlib.suppress(OSError):
                    client, address = self._listener.accept()
                    threading.Thread(target=self._serve, args=(client, address), daemon=True).start()

    def _serve(self, client: socket.socket, address: tuple[str, int]) -> None:
        with client, contextlib.suppress(OSError, ValueError), unguarded():
            head, rest = _read_head(client)
            # Serve only our own OS user. Through the gateway, another user would look like the owner of `serve`.
            if head and Peer(address, client.getsockname()).is_owner_blocking():
                self._handle(client, _ProxyRequest(head), rest)

    def _handle(self, client: socket.socket, request: "_ProxyRequest", rest: bytes) -> None:
        policy = self.policy
        if policy and not policy.allows(request.host, request.port):
            error = policy.block(request.host, request.port)
            _refuse(client, str(error.strerror))
            return

        next_proxy = self._next_proxy(request)
        with socket.create_connection(next_proxy or (request.host, request.port), _CONNECT_TIMEOUT_SECONDS) as server:
            server.settimeout(None)
            if next_proxy:
                server.sendall(request.head_for_proxy())
            elif request.is_tunnel:
                client.sendall(b"HTTP/1.1 200 Connection established" + _HEAD_END)
            else:
                server.sendall(request.head_for_server())
            server.sendall(rest)
            threading.Thread(target=_copy, args=(client, server), daemon=True).start()
            _copy(server, client)

    def _next_proxy(self, request: "_ProxyRequest") -> tuple[str, int] | None:
        """Return the address of the user's proxy, or None if the request goes straight to its host."""
        proxy = self._user_proxy(request.url.scheme)
        if proxy.scheme != "http" or not proxy.hostname or is_loopback(request.host):
            return None
        if urllib.request.proxy_bypass_environment(request.host, self._user_proxies):  # type: ignore[attr-defined]
            return None
        return proxy.hostname, _port_of(proxy)


class _ProxyRequest:
    """The head of a request to an HTTP proxy. The constructor raises ValueError if it is malformed."""

    def __init__(self, head: bytes) -> None:
        self._request_line = head.partition(b"\r\n")[0]
        self._method, self._target, self._version = self._request_line.decode("latin-1").split(" ")
        self._headers = head.removeprefix(self._request_line)  # each after its line break
        self.is_tunnel = self._method == "CONNECT"
        if self.is_tunnel:
            self.url = urlsplit(f"https://{self._target}")
        else:
            self.url = urlsplit(self._target)
            # On a connection that stayed open, the client could ask for another host, which nobody would check.
            self._headers = _CONNECTION_HEADERS.sub(b"", self._headers) + b"\r\nconnection: close"
        self.host = self.url.hostname or ""
        self.port = _port_of(self.url)

    def head_for_proxy(self) -> bytes:
        return self._request_line + self._headers + _HEAD_END

    def head_for_server(self) -> bytes:
        path = self._target.partition(self.url.netloc)[2] or "/"
        request_line = f"{self._method} {path} {self._version}".encode("latin-1")
        return request_line + _PROXY_LOGIN_HEADER.sub(b"", self._headers) + _HEAD_END


def _read_head(client: socket.socket) -> tuple[bytes, bytes]:
    """Read a request's head, and return it with the bytes that came after it. Both are empty if no complete head
    arrived.
    """
    data = b""
    while _HEAD_END not in data:
        if len(data) > _MAX_HEAD_BYTES:
            return b"", b""
        chunk = client.recv(_CHUNK_BYTES)
        if not chunk:
            return b"", b""
        data += chunk
    head, _, rest = data.partition(_HEAD_END)
    return head, rest


def _refuse(client: socket.socket, message: str) -> None:
    body = f"{message}\n".encode()
    head = b"HTTP/1.1 403 Blocked by Playhead\r\nconnection: close\r\ncontent-length: %d" % len(body)
    client.sendall(head + _HEAD_END + body)
    client.shutdown(socket.SHUT_WR)
    # Closing with unread bytes would reset the connection, and the client would lose the response.
    client.settimeout(1)
    while client.recv(_CHUNK_BYTES):
        pass


def _copy(source: socket.socket, destination: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(_CHUNK_BYTES):
            destination.sendall(chunk)
        destination.shutdown(socket.SHUT_WR)
