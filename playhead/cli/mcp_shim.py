"""What `playhead mcp` runs."""

import os
import re
import signal
import sys
from collections.abc import Sequence

from playhead.client.shim.hosts import find_host
from playhead.client.shim.pipes import warn


def stand_in(name: str, command: Sequence[str]) -> None:
    if name == "r" or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        warn("an MCP server's name has only letters, digits, '.', '_' and '-', and is not 'r'. Choose another.")
        sys.exit(2)
    host = find_host()
    if host and host.is_replay:
        from playhead.client.shim.replay import TapeServer

        signal.signal(signal.SIGINT, signal.SIG_DFL)
        TapeServer(name, command, host.url).serve()
        os._exit(0)
    from playhead.client.shim.live import end_as, relay

    try:
        end_as(relay(name, command, host.url if host else None))
    except OSError as error:
        warn(f"cannot run '{command[0]}': {error.strerror}. Check the server's command, and the PATH that it gets.")
        sys.exit(2)
