"""Finds out which process is at the other end of a loopback connection.

TCP does not say, but the operating system knows. On Linux, one `sock_diag` query gives a socket's owner. Elsewhere,
Playhead looks for the connection among the processes of its own OS user.
"""

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from playhead.client.shim.hosts import Host, running_replays
from playhead.proxy.access import is_loopback

if TYPE_CHECKING:
    import psutil

SocketAddress = tuple[str, int]

# These come from Linux's sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port id
_QUERY = struct.Struct("=BBxxI2s2s16s16sIII")  # family, protocol, states, two ports, two addresses, device, cookie
_RESULT = struct.Struct("=xB62xII")  # state, user, inode


class Peer:
    """The client of one connection. Each fact about it is looked up once."""

    def __init__(self, client: SocketAddress, server: SocketAddress) -> None:
        self._client = client
        self._server = server
        self._is_owner: bool | None = None
        self._has_looked_for_replay = False
        self._replay_url: str | None = None

    async def is_owner(self) -> bool:
        """Whether the client runs as this process's user, or as root.

        Returns False if the user cannot be determined.
        """
        if self._is_owner is None:
            self._is_owner = self._ask_linux()
        if self._is_owner is None:
            self._is_owner = await asyncio.to_thread(self._is_among_own_processes)
        return self._is_owner

    def is_owner_blocking(self) -> bool:
        """The same as `is_owner`, for a thread that may block."""
        is_owner = self._ask_linux()
        if is_owner is None:
            return self._is_among_own_processes()
        return is_owner

    async def replay_url(self) -> str | None:
        """Return the URL of the replay whose command the client is part of, if there is one."""
        if self._has_looked_for_replay or not is_loopback(self._client[0]):
            return self._replay_url
        replays = running_replays()
        if replays:
            self._replay_url = await asyncio.to_thread(self._find_replay, replays)
        self._has_looked_for_replay = True
        return self._replay_url

    def _find_replay(self, replays: Mapping[int, Host]) -> str | None:
        import psutil

        for pid, host in replays.items():
            with contextlib.suppress(psutil.Error):
                replay_process = psutil.Process(pid)
                candidates = replay_process.children(recursive=True)
                # Under pytest, the replay's own process is the agent. But a fork's process makes its live calls.
                if host.is_offline:
                    candidates.insert(0, replay_process)
                if self._is_among(candidates):
                    return host.url
        return None

    def _ask_linux(self) -> bool | None:
        """Return whether the client is the owner, or None if Linux cannot be asked."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                return _socket_owner(self._client, self._server) in (os.geteuid(), 0)
        return None

    def _is_among_own_processes(self) -> bool:
        import psutil

        user = psutil.Process().username()
        processes = [process for process in psutil.process_iter(["username"]) if process.info["username"] == user]
        return self._is_among(reversed(processes))  # The newest come first, since most clients have only just started.

    def _is_among(self, processes: Iterable["psutil.Process"]) -> bool:
        """Whether one of the processes has this connection. Each takes a millisecond or more to check."""
        import psutil

        for process in processes:
            with contextlib.suppress(psutil.Error):
                if any(self._matches(tcp.laddr, tcp.raddr) for tcp in process.net_connections("tcp")):
                    return True
        return False

    def _matches(self, local: SocketAddress | tuple[()], remote: SocketAddress | tuple[()]) -> bool:
        if not local or not remote:
            return False
        local_host, local_port = local
        is_client = (local_host.removeprefix("::ffff:"), local_port) == self._client
        return is_client and remote[1] == self._server[1]


def _socket_owner(local: SocketAddress, remote: SocketAddress) -> int | None:
    """Ask Linux which user owns a TCP socket. Returns None if it was closed. Raises `OSError` if there is no answer."""
    assert sys.platform == "linux"
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    ports = (local[1].to_bytes(2, "big"), remote[1].to_bytes(2, "big"))
    addresses = (socket.inet_pton(family, local[0]), socket.inet_pton(family, remote[0]))
    query = _QUERY.pack(family, socket.IPPROTO_TCP, _ANY, *ports, *addresses, 0, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + query)
        result = netlink.recv(8192, socket.MSG_DONTWAIT)

    if _HEADER.unpack_from(result)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the socket was not found")
    state, user, inode = _RESULT.unpack_from(result, _HEADER.size)
    if not inode or state == _TCP_LISTEN:  # Linux reports a closed socket as root's, with no inode.
        return None
    return int(user)
