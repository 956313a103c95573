"""The `playhead mcp` command.

The usual form of this command takes a shortcut in `app.main`. This module provides its help and its usage errors.
"""

from typing import Annotated

import typer

from playhead.cli.options import Repeated
from playhead.schemas.errors import PlayheadError


def mcp(
    name: Annotated[
        str,
        typer.Argument(metavar="NAME", help="A name for the server in runs and tapes: letters, digits, `.`, `_`, `-`."),
    ],
    command: Annotated[
        Repeated, typer.Argument(metavar="-- CMD", help="The command that starts the MCP server.")
    ] = None,
) -> None:
    """Record or replay an MCP server that uses stdio.

    In your MCP client's configuration, put `playhead mcp NAME --` before the server's command. Playhead then records
    the server's traffic. During a replay, it responds from the recording instead.

    Exits with the server's exit code.
    """
    from playhead.cli.mcp_shim import run_mcp_shim

    if not command:
        raise PlayheadError("give the server's name, then its command after --: playhead mcp trip -- python trip.py")
    run_mcp_shim(name, command)
