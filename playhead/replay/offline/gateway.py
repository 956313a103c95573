"""An HTTP proxy that refuses what an offline replay does not allow. It is for programs that can preload no guard."""

import contextlib
import re
import socket
import threading
import urllib.request
from collections.abc import Mapping
from typing import Self
from urllib.parse import urlsplit

from playhead.proxy.command import signals_held
from playhead.proxy.peer import Peer
from playhead.replay.offline.preload.playhead_network_guard import NetworkPolicy, is_loopback, unguarded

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
