"""Sets up the guards for one offline replay, and collects what they have blocked.

An HTTP proxy that refuses what an offline replay does not allow. It is for programs that can preload no guard.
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
from urllib.parse import urlsplit

from playhead.proxy.access import Peer
from playhead.replay.offline.preload.playhead_network_guard import NetworkPolicy, is_loopback, unguarded, with_preloads
from playhead.session.process import signals_held

_LONGEST_HEAD = 2**16
_CONNECT_SECONDS = 30
_OF_THE_CONNECTION = re.compile(rb"\r\n(?:proxy-)?connection:[^\r]*", re.IGNORECASE)
_PROXY_LOGIN = re.compile(rb"\r\nproxy-authorization:[^\r]*", re.IGNORECASE)


def proxies_in(environment: Mapping[str, str]) -> dict[str, str]:
    """The user's own, by scheme, as urllib has them."""
    names = sorted(name for name in environment if name.lower().endswith("_proxy") and environment[name])
    proxies = {name.lower().removesuffix("_proxy"): environment[name] for name in names}  # lower case wins
    return {scheme: url if scheme == "no" or "://" in url else f"http://{url}" for scheme, url in proxies.items()}


class Gateway:
    """With no `policy`, it lets everything through. What it lets through goes by the user's own proxy, if any."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.policy: NetworkPolicy | None = None
        self._proxies = proxies_in(environment)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self._is_closed = False

    def __enter__(self) -> Self:
        with signals_held():
            threading.Thread(target=self._accept, name="offline gateway", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError), unguarded():
            socket.create_connection(("127.0.0.1", self.port), 1).close()  # it ends the wait in `accept`

    def url_for(self, scheme: str) -> str:
        """With the login of the user's own proxy, which the client then sends and this one passes on."""
        login, at, _ = urlsplit(self._proxies.get(scheme) or self._proxies.get("all", "")).netloc.rpartition("@")
        return f"http://{login}{at}127.0.0.1:{self.port}"

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                with contextlib.suppress(OSError):
                    threading.Thread(target=self._serve, args=self._listener.accept(), daemon=True).start()

    def _serve(self, client: socket.socket, address: tuple[str, int]) -> None:
        with client, contextlib.suppress(OSError, ValueError), unguarded():
            head, rest = _read_head(client)
            # Through this proxy, another user's connection to `serve` would look like its owner's.
            if head and Peer(address, client.getsockname()).look_up_owner():
                self._answer(client, head, rest)

    def _answer(self, client: socket.socket, head: bytes, rest: bytes) -> None:
        method, target, version = head.partition(b"\r\n")[0].decode("latin-1").split(" ")
        is_tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if is_tunnel else target)
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        if (policy := self.policy) and not policy.allows(host, port):
            _refuse(client, str(policy.block(host, port).strerror))
            return
        if not is_tunnel:  # or the client could use this connection for another host
            head = _OF_THE_CONNECTION.sub(b"", head) + b"\r\nconnection: close"
        onward = self._onward_proxy(url.scheme, host)
        with socket.create_connection(onward or (host, port), _CONNECT_SECONDS) as server:
            server.settimeout(None)
            if onward:
                server.sendall(head + b"\r\n\r\n")
            elif is_tunnel:
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                path = target.partition(url.netloc)[2] or "/"
                headers = _PROXY_LOGIN.sub(b"", head[head.index(b"\r\n") :])
                server.sendall(f"{method} {path} {version}".encode("latin-1") + headers + b"\r\n\r\n")
            server.sendall(rest)
            threading.Thread(target=_copy, args=(client, server), daemon=True).start()
            _copy(server, client)

    def _onward_proxy(self, scheme: str, host: str) -> tuple[str, int] | None:
        proxy = urlsplit(self._proxies.get(scheme) or self._proxies.get("all", ""))
        is_direct = is_loopback(host) or urllib.request.proxy_bypass_environment(host, self._proxies)  # type: ignore[attr-defined]
        if is_direct or proxy.scheme != "http" or not proxy.hostname:
            return None
        return proxy.hostname, proxy.port or 80


def _read_head(client: socket.socket) -> tuple[bytes, bytes]:
    """A request's head without its blank line, and what has come after it. The head is empty if there is none."""
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) > _LONGEST_HEAD or not (more := client.recv(_LONGEST_HEAD)):
            return b"", b""
        data += more
    head, _, rest = data.partition(b"\r\n\r\n")
    return head, rest


def _refuse(client: socket.socket, message: str) -> None:
    body = f"{message}\n".encode()
    head = b"HTTP/1.1 403 Blocked by Playhead\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
    client.sendall(head + body)
    client.shutdown(socket.SHUT_WR)
    client.settimeout(1)
    while client.recv(_LONGEST_HEAD):  # a close with bytes unread would take the reply with it
        pass


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


_DIRECT = "localhost,127.0.0.1,::1"
_LONGEST_LOG = 2**20


class OfflineNetwork:
    def __init__(self, policy: NetworkPolicy, gateway: Gateway) -> None:
        self.policy = policy
        self._gateway = gateway
        self._blocked: list[str] = []

    def blocked_hosts(self) -> list[str]:
        """So far, each once. It still knows them once the replay has ended."""
        with contextlib.suppress(OSError), Path(self.policy.log).open(encoding="utf-8", errors="replace") as file:
            self._blocked = [line[:300] for line in dict.fromkeys(file.read(_LONGEST_LOG).splitlines())]
        return self._blocked

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Those that make a command load a guard, or else send its requests to the gateway."""
        gateway = self._gateway
        proxies = {f"{scheme}_proxy": gateway.url_for(scheme) for scheme in ("http", "https", "all")}
        proxies["no_proxy"] = _DIRECT
        java = [f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={gateway.port}" for scheme in ("http", "https")]
        options = {name: environment[name] for name in ("PYTHONPATH", "NODE_OPTIONS") if name in environment}
        return {
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            **with_preloads(options),
            "PLAYHEAD_OFFLINE": self.policy.as_json(),
            "JAVA_TOOL_OPTIONS": " ".join([environment.get("JAVA_TOOL_OPTIONS", ""), *java]).strip(),
        }


@contextlib.contextmanager
def offline_network(gateway: Gateway, allowed: Sequence[str], closed_ports: Iterable[int]) -> Iterator[OfflineNetwork]:
    """`allowed` are hosts as --allow-network takes them."""
    places = [urlsplit(f"//{host}") for host in allowed]
    with tempfile.TemporaryDirectory(prefix="playhead-") as folder:
        hosts = [(place.hostname or "", place.port) for place in places]
        policy = NetworkPolicy(hosts, sorted(set(closed_ports) - {gateway.port}), str(Path(folder, "blocked")))
        network = OfflineNetwork(policy, gateway)
        gateway.policy = policy
        try:
            yield network
        finally:
            gateway.policy = None
            network.blocked_hosts()


def loopback_ports(urls: Iterable[str]) -> set[int]:
    ports = set()
    for url in urls:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            if parts.hostname and is_loopback(parts.hostname):
                ports.add(parts.port or (443 if parts.scheme == "https" else 80))
    return ports
