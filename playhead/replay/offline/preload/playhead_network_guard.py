"""Blocks a Python process's connections to anything but loopback, and notes each attempt in a file.

It runs in the agent's Python, which may be as old as 3.8 and may not have Playhead installed.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import functools
import importlib
import ipaddress
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

_SENDING = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKING_UP = ("socket.getaddrinfo", "socket.gethostbyname")
_INHERITED = ("PLAYHEAD_OFFLINE", "JAVA_TOOL_OPTIONS", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_HERE = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every start
_exempt = threading.local()


def is_loopback(host: str) -> bool:
    if host in ("", "localhost") or host.endswith(".localhost"):
        return True
    address = _address(host)
    return address is not None and (address.is_loopback or address.is_unspecified)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _plain(host: object) -> str:
    name = host.decode("ascii", "replace") if isinstance(host, (bytes, bytearray)) else str(host or "")
    return name.lower().strip("[]").rstrip(".")


class NetworkPolicy:
    """`allowed` are patterns of hosts, each with a port or None. `closed_ports` are loopback's, of real services."""

    def __init__(self, allowed: list[tuple[str, int | None]], closed_ports: list[int], log: str) -> None:
        self.allowed = allowed
        self.closed_ports = closed_ports
        self.log = log

    @classmethod
    def from_json(cls, text: str) -> NetworkPolicy | None:
        return cls(**json.loads(text)) if text else None

    def as_json(self) -> str:
        return json.dumps(vars(self))

    def allows(self, host: str, port: int | None) -> bool:
        """With no port, whether it allows any of the host's."""
        host = _plain(host)
        for pattern, its_port in self.allowed:
            is_its_host = fnmatch.fnmatchcase(host, pattern) or (is_loopback(host) and is_loopback(pattern))
            if is_its_host and (None in (port, its_port) or port == its_port):
                return True
        return is_loopback(host) and port not in self.closed_ports

    def block(self, host: str, port: int | None) -> OSError:
        """Notes the attempt, and returns the error for it."""
        host = _plain(host)
        place = f"[{host}]" if ":" in host else host
        if port:
            place += f":{port}"
        with contextlib.suppress(OSError), open(self.log, "a", encoding="utf-8") as file:  # noqa: PTH123
            file.write(f"{place}\n")
        return ConnectionRefusedError(errno.ECONNREFUSED, f"playhead: this offline replay blocks {place}")


def with_preloads(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment, with what makes Python and Node.js load their guards."""
    node_guard = json.dumps(_HERE + os.sep + "playhead_network_guard.cjs", ensure_ascii=False)
    preloads = {"PYTHONPATH": (_HERE, os.pathsep), "NODE_OPTIONS": (f"--require {node_guard}", " ")}
    result = {**environment, "PLAYHEAD_PRELOAD": _HERE}
    for name, (preload, separator) in preloads.items():
        value = os.fsdecode(result.get(name, ""))
        if preload not in value:
            result[name] = separator.join(filter(None, [preload, value]))
    return result


class _Guard:
    def __init__(self) -> None:
        self.policy: NetworkPolicy | None = None
        self._names: dict[str, set[str]] = {}  # by address, the allowed names that have led to it
        self._has_seen_uvloop = False
        sys.addaudithook(self._audit)
        self._wrap_lookups()
        self._wrap_connects()
        self._wrap_subprocess()
        if "uvloop" in sys.modules:
            self._wrap_uvloop()

    def _in_force(self) -> NetworkPolicy | None:
        return None if getattr(_exempt, "is_on", False) else self.policy

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _SENDING:
            self._check_address(arguments[0], arguments[1])
        elif event in _LOOKING_UP:
            self._check_lookup(arguments[0], arguments[1] if len(arguments) > 1 else None)
        elif event == "import" and arguments[0] == "uvloop" and not self._has_seen_uvloop:
            self._wrap_uvloop()

    def _check_address(self, sock: Any, address: Any) -> None:
        if isinstance(address, tuple) and sock.family in (socket.AF_INET, socket.AF_INET6):
            self._check(address[0], address[1])

    def _check(self, host: object, port: int | None) -> None:
        name, policy = _plain(host), self._in_force()
        if policy and not any(policy.allows(one, port) for one in (name, *self._names.get(name, ()))):
            raise policy.block(name, port)

    def _check_lookup(self, host: object, port: object) -> None:
        """An address is checked when it is connected to. A name is checked now, while it can still be reported."""
        name, policy = _plain(host), self._in_force()
        if not policy or _address(name) or name == socket.gethostname().lower() or policy.allows(name, None):
            return
        raise policy.block(name, port if isinstance(port, int) else None)

    def _note_addresses(self, host: object, addresses: list[str]) -> None:
        if self.policy and self.policy.allowed and not is_loopback(_plain(host)):
            for address in addresses:
                self._names[address] = {*self._names.get(address, ()), _plain(host)}

    def _wrap_lookups(self) -> None:
        get_address_info, get_host = socket.getaddrinfo, socket.gethostbyname

        @functools.wraps(get_address_info)
        def getaddrinfo(host: Any, *args: Any, **kwargs: Any) -> Any:
            found = get_address_info(host, *args, **kwargs)
            self._note_addresses(host, [str(one[4][0]) for one in found])
            return found

        @functools.wraps(get_host)
        def gethostbyname(host: str) -> str:
            found = get_host(host)
            self._note_addresses(host, [found])
            return found

        socket.getaddrinfo, socket.gethostbyname = getaddrinfo, gethostbyname

    def _wrap_connects(self) -> None:
        """Given a name, `connect` looks it up before it raises its audit event."""

        def checked(connect: Any) -> Any:
            @functools.wraps(connect)
            def connect_checked(sock: socket.socket, address: Any) -> Any:
                self._check_address(sock, address)
                return connect(sock, address)

            return connect_checked

        for name in ("connect", "connect_ex"):
            setattr(socket.socket, name, checked(getattr(socket.socket, name)))

    def _wrap_subprocess(self) -> None:
        """A child that is given an environment of its own, as an MCP server is, gets the guards too."""
        start = subprocess.Popen.__init__

        @functools.wraps(start)
        def start_guarded(process: Any, *args: Any, **kwargs: Any) -> None:
            if self._in_force() and kwargs.get("env") is not None:
                inherited = {name: value for name, value in os.environ.items() if name.upper() in _INHERITED}
                kwargs["env"] = with_preloads({**inherited, **kwargs["env"]})
            start(process, *args, **kwargs)

        subprocess.Popen.__init__ = start_guarded  # type: ignore[method-assign, assignment]

    def wrap_sends(self) -> None:
        """A connection that was opened before the policy came into force has not been checked."""

        def checked(send: Any) -> Any:
            @functools.wraps(send)
            def send_checked(sock: socket.socket, *args: Any, **kwargs: Any) -> Any:
                self._check_peer(sock)
                return send(sock, *args, **kwargs)

            return send_checked

        ssl_socket = importlib.import_module("ssl").SSLSocket
        for cls, name in ((socket.socket, "send"), (socket.socket, "sendall"), (ssl_socket, "send")):
            setattr(cls, name, checked(getattr(cls, name)))

    def _check_peer(self, sock: socket.socket) -> None:
        if not (policy := self._in_force()):
            return
        try:
            peer = sock.getpeername()
        except OSError:
            return
        if isinstance(peer, tuple) and not is_loopback(str(peer[0])) and peer[0] not in self._names:
            for host, _ in policy.allowed:  # one of these names may have led to it
                with contextlib.suppress(OSError, UnicodeError):
                    socket.getaddrinfo(host, None)
        self._check_address(sock, peer)

    def _wrap_uvloop(self) -> None:
        """It connects through libuv, which raises no audit event."""
        self._has_seen_uvloop = True
        try:
            loop_class = importlib.import_module("uvloop").Loop
        except ImportError:
            return
        connect, get_address_info = loop_class.create_connection, loop_class.getaddrinfo

        async def create_connection(loop: Any, factory: Any, host: Any = None, port: Any = None, **more: Any) -> Any:
            if host is not None:
                self._check(host, int(port) if str(port).isdecimal() else None)
            return await connect(loop, factory, host, port, **more)

        async def getaddrinfo(loop: Any, host: Any, port: Any, **more: Any) -> Any:
            self._check_lookup(host, port)
            found = await get_address_info(loop, host, port, **more)
            self._note_addresses(host, [one[4][0] for one in found])
            return found

        loop_class.create_connection, loop_class.getaddrinfo = create_connection, getaddrinfo


@functools.lru_cache(None)
def _guard() -> _Guard:
    """There is one for a process, since an audit hook cannot be removed."""
    return _Guard()


def enforce(policy: NetworkPolicy | None) -> None:
    """None lifts the policy."""
    _guard().policy = policy


@functools.lru_cache(None)
def check_open_connections() -> None:
    """For a process that has run for a while before its first policy, as under pytest."""
    _guard().wrap_sends()


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """For this thread, which has checked its connection itself."""
    _exempt.is_on = True
    try:
        yield
    finally:
        _exempt.is_on = False
