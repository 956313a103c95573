"""The entry point of the `playhead` command."""

import gc
import sys


def main() -> None:
    """Run the command that the process's arguments name."""
    # Imports create no garbage, yet at the default threshold the collector takes a tenth of the startup time.
    gc.set_threshold(50_000)

    match sys.argv[1:]:
        case ["mcp", name, "--", *command] if command and not name.startswith("-"):
            # An MCP client is waiting for its server, so skip the slow import of all the other commands.
            from playhead.cli.mcp_shim import run_mcp_shim

            run_mcp_shim(name, command)
        case ["vitest-helper"]:  # Only the npm package runs this, so `--help` does not list it.
            from playhead.evals.suites.vitest_helper import serve_vitest

            serve_vitest()
        case _:
            from playhead.cli.commands import run_command_line

            run_command_line()
