"""`playhead mcp`."""

from typing import Annotated

import typer

from playhead.cli.options import CommandArgument
from playhead.schemas.errors import PlayheadError


def mcp(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The server's name in runs and on tapes.")],
    command: CommandArgument = None,
) -> None:
    """Stand in for an MCP server over stdio. It records the server, or in a replay answers for it."""
    from playhead.cli.mcp_shim import stand_in

    if not command:
        raise PlayheadError(
            "name the server, and then its command after --, as in: playhead mcp trip -- python trip.py"
        )
    stand_in(name, command)
