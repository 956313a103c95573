"""Starts the shim that `playhead mcp` puts between an MCP client and its server.

This module imports as little as it can, because the client waits while it loads.
"""

import os
import re
import signal
import sys
from collections.abc import Sequence

from playhead.client.shim.hosts import find_host
from playhead.client.shim.pipes import warn

_SERVER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_RESERVED_NAME = "r"  # in the proxy's URLs, /r/ introduces a run id


def run_mcp_shim(name: str, command: Sequence[str]) -> None:
    """Respond from the recording if a replay is running, and otherwise run and record the server. Then exit."""
    if name == _RESERVED_NAME or not _SERVER_NAME.fullmatch(name):
        warn("an MCP server's name may contain only letters, digits, '.', '_' and '-', and cannot be 'r'.")
        sys.exit(2)

    host = find_host()
    if host is None:
        _run_live_server(name, command, proxy_url=None)
    elif host.is_replay:
        _run_replayed_server(name, command, host.url)
    else:
        _run_live_server(name, command, host.url)


def _run_replayed_server(name: str, command: Sequence[str], proxy_url: str) -> None:
    from playhead.client.shim.replay import TapeServer

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    TapeServer(name, command, proxy_url).serve()
    os._exit(0)


def _run_live_server(name: str, command: Sequence[str], proxy_url: str | None) -> None:
    from playhead.client.shim.live import exit_like_server, relay_to_server

    try:
        exit_like_server(relay_to_server(name, command, proxy_url))
    except OSError as error:
        warn(f"cannot run '{command[0]}': {error.strerror}. Check the server's command, and the PATH that it gets.")
        sys.exit(2)
