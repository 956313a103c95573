"""Options that several commands take."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.proxy.guard import Access
    from playhead.replay.plan import ReplayContext
    from playhead.schemas.config import Config
    from playhead.schemas.home import Home

RUN = "A run's id, a prefix of just one, or `last`."
SOURCE = "A tape, or a run's id, its prefix or `last`."
MODEL = "UPSTREAM/MODEL, a name under [models], or `recorded`."


def _checked_budget(budget: float | None) -> float | None:
    if budget is not None and not 0 < budget < 1e9:
        raise PlayheadError("--budget takes US dollars, above 0, such as --budget 2.50.")
    return budget


Many = list[str] | None
CommandArgument = Annotated[Many, typer.Argument(metavar="-- CMD", help="The command, with its arguments.")]
RunNameArgument = Annotated[str, typer.Argument(metavar="RUN", help=RUN)]
SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE)]
ConfigFileOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Settings to use in place of ./playhead.toml.")
]
AsJsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ReportFileOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report there, as JSON.")]
TagsOption = Annotated[Many, typer.Option("--tag", metavar="K=V", help="Only runs with this tag.")]
StatusOption = Annotated[str, typer.Option(metavar="S", help="Only runs with this status, such as failed or degraded.")]
SinceOption = Annotated[
    str, typer.Option(metavar="WHEN", help="Only since then, such as 30m, 7d or 2026-12-24T18:00Z.")
]
LimitOption = Annotated[int, typer.Option(metavar="N", help="At most this many rows.")]
IgnoreOption = Annotated[Many, typer.Option(metavar="REGEX", help="Blank this text on both sides before comparing.")]
AllowToolOption = Annotated[Many, typer.Option(metavar="NAME", help="Let this tool run in spite of its side effects.")]
BudgetOption = Annotated[
    float | None, typer.Option(metavar="USD", callback=_checked_budget, help="Spend at most this much.")
]
FreshOption = Annotated[bool, typer.Option("--fresh", help="Start over, and do not resume.")]
JobsOption = Annotated[int | None, typer.Option("--jobs", "-j", min=1, max=256, metavar="N", help="So many at a time.")]


@dataclass(frozen=True)
class SettingsFlags:
    config_file: ConfigFileOption = None
    upstream: Annotated[Many, typer.Option(metavar="NAME=URL", help="Add an upstream, or move a built-in one.")] = None

    def moved(self) -> dict[str, str]:
        from playhead.schemas.config_file import parse_upstream_flags

        return parse_upstream_flags(self.upstream or [])

    def load(self, home: "Home") -> "Config":
        from playhead.schemas.config_file import load_config

        return load_config(home, os.environ, self.config_file, self.moved())

    def surroundings(self, default_file: Path | None = None) -> "ReplayContext":
        from playhead.replay.plan import ReplayContext

        return ReplayContext(os.environ, self.config_file or default_file, self.moved())


@dataclass(frozen=True)
class ListenFlags:
    host: Annotated[
        str, typer.Option(metavar="H", help="The address to listen on. Beyond loopback it needs a token.")
    ] = "127.0.0.1"
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="The proxy's port.")] = 7410
    dashboard_port: Annotated[int, typer.Option(min=0, max=65535, metavar="P", help="The dashboard's port.")] = 7411
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Let in anyone who reaches --host, with no token.")] = False
    allow_host: Annotated[Many, typer.Option(metavar="NAME", help="A name that a reverse proxy gives it.")] = None

    def access(self) -> "Access":
        from playhead.proxy.guard import Access

        return Access.of(os.environ, self.host, self.no_auth, self.allow_host or ())
