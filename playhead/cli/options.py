"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Settings to use in place of ./playhead.toml.")
]
Upstreams = Annotated[
    list[str] | None, typer.Option("--upstream", metavar="NAME=URL", help="Add an upstream, or move a built-in one.")
]
Command = Annotated[list[str] | None, typer.Argument(metavar="-- CMD", help="The command, with its arguments.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, a prefix of just one, or `last`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print what the JSON API would.")]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="K=V", help="Only runs with this tag.")]
Since = Annotated[str, typer.Option(metavar="WHEN", help="Such as 30m, 7d or 2026-12-24T18:00Z.")]
Host = Annotated[str, typer.Option(metavar="H", help="The address to listen on. Beyond loopback it needs a token.")]
NoAuth = Annotated[bool, typer.Option("--no-auth", help="Let in anyone who can reach --host, with no token.")]
AllowHost = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A name that a reverse proxy gives it.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="The proxy's port.")]
DashboardPort = Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="The dashboard's port.")]
