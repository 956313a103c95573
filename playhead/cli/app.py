"""The `playhead` command's entry."""

import gc
import sys


def main() -> None:
    gc.set_threshold(50_000)  # imports make no garbage, and looking for it takes a tenth of a start
    match sys.argv[1:]:
        case ["mcp", name, "--", *command] if command and not name.startswith("-"):
            # A client waits for its server, and the other commands' imports take longer than all of this one.
            from playhead.cli.mcp_shim import stand_in

            stand_in(name, command)
        case _:
            from playhead.cli.commands import run_command_line

            run_command_line()
