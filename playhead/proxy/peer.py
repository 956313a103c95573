"""Finds out who is at the other end of a loopback connection. TCP does not say, but the system knows."""

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from playhead.client.shim.hosts import Host, running_replays
from playhead.proxy.guard import is_loopback

if TYPE_CHECKING:
    import psutil

Address = tuple[str, int]

# From Linux's sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, port id
_QUESTION = struct.Struct("=BBxxI2s2s16s16sIII")  # family, protocol, states, two ports, two addresses, device, cookie
_ANSWER = struct.Struct("=xB62xII")  # state, user, inode
_ANY = 0xFFFFFFFF
_LISTENING = 10


class Peer:
    """The client of one connection."""

    def __init__(self, client: Address, server: Address) -> None:
        self._client = client
        self._server = server
        self._is_owner: bool | None = None
        self._has_sought_replay = False
        self._replay_url: str | None = None

    async def is_owner(self) -> bool:
        """Whether it runs as this process's user, or as root. False if that cannot be told."""
        if self._is_owner is None:
            self._is_owner = self._ask_linux()
        if self._is_owner is None:
            self._is_owner = await asyncio.to_thread(self._is_among_own_processes)
        return self._is_owner

    def look_up_owner(self) -> bool:
        """As `is_owner`, for a thread that may wait."""
        answer = self._ask_linux()
        return self._is_among_own_processes() if answer is None else answer

    async def replay_url(self) -> str | None:
        """The address of the replay whose command the client is, or is a part of."""
        if not self._has_sought_replay:
            replays = running_replays() if is_loopback(self._client[0]) else {}
            self._replay_url = await asyncio.to_thread(self._find_replay, replays) if replays else None
            self._has_sought_replay = True
        return self._replay_url

    def _find_replay(self, replays: Mapping[int, Host]) -> str | None:
        import psutil

        for pid, host in replays.items():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                # Under pytest, the replay's own process is the agent. A fork's makes the fork's live calls.
                itself = [process] if host.is_offline else []
                if self._is_among([*itself, *process.children(recursive=True)]):
                    return host.url
        return None

    def _is_among(self, processes: Iterable["psutil.Process"]) -> bool:
        """It takes a millisecond or more for each process."""
        import psutil

        for process in processes:
            with contextlib.suppress(psutil.Error):
                for connection in process.net_connections("tcp"):
                    if self._is_ours(connection.laddr, connection.raddr):
                        return True
        return False

    def _is_ours(self, local: Address | tuple[()], remote: Address | tuple[()]) -> bool:
        if not (local and remote):
            return False
        return (local[0].removeprefix("::ffff:"), local[1]) == self._client and remote[1] == self._server[1]

    def _ask_linux(self) -> bool | None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                return _user_of_socket(self._client, self._server) in (os.geteuid(), 0)
        return None

    def _is_among_own_processes(self) -> bool:
        import psutil

        user = psutil.Process().username()
        own = [process for process in psutil.process_iter(["username"]) if process.info["username"] == user]
        return self._is_among(reversed(own))  # the newest first, since a client is mostly young


def _user_of_socket(local: Address, remote: Address) -> int | None:
    """Asks Linux who owns a TCP socket. None if it has been closed. Raises OSError if Linux gives no answer."""
    assert sys.platform == "linux"
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    ports = (port.to_bytes(2, "big") for _, port in (local, remote))
    addresses = (socket.inet_pton(family, host) for host, _ in (local, remote))
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, _ANY, *ports, *addresses, 0, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.send(_HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + question)
        reply = link.recv(8192, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the socket was not found")
    state, user, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    # A socket that its process has closed is reported as root's, with no inode.
    return int(user) if inode and state != _LISTENING else None
