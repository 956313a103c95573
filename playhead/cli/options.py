"""The options that `replay` and `compare` share, and the plan that they make.

A SOURCE on the command line: a tape, or a stored run.

The signals at which a long command stops.

The files that a command writes its results to.

Options that several commands take.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from playhead.formats.files import check_writable, replacing
from playhead.formats.recording import Recording
from playhead.formats.tape import TAPE_SUFFIXES, read_tape, starts_like_a_tape
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError

if TYPE_CHECKING:
    from playhead.config.home import Home
    from playhead.proxy.access import Access
    from playhead.replay.options import ReplayContext
    from playhead.schemas.settings import Config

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
        from playhead.config.load import parse_upstream_flags

        return parse_upstream_flags(self.upstream or [])

    def load(self, home: "Home") -> "Config":
        from playhead.config.load import load_config

        return load_config(home, os.environ, self.config_file, self.moved())

    def surroundings(self, default_file: Path | None = None) -> "ReplayContext":
        from playhead.replay.options import ReplayContext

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
        from playhead.proxy.access import Access

        return Access.of(os.environ, self.host, self.no_auth, self.allow_host or ())


def check_outputs(outputs: dict[str, Path | None], inputs: list[Path | None]) -> None:
    """`outputs` are by their flag."""
    taken = {path.resolve() for path in inputs if path}
    for flag, path in outputs.items():
        if path:
            check_writable(path)
            if path.resolve() in taken or starts_like_a_tape(path):
                raise PlayheadError(
                    f"{flag} {path} would replace a tape, or another file of this command. Name another."
                )
            taken.add(path.resolve())


def write_file(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_report(path: Path | None, report: object) -> None:
    if path:
        write_file(path, jsontext.dumps(report) + b"\n")


def at_stop_signals(stop: Callable[[int, object], None]) -> None:
    """A hangup that is ignored, as under nohup, stays ignored. Windows has none."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, stop)


if TYPE_CHECKING:
    from playhead.store.database import Database


def is_a_tape(source: str) -> bool:
    is_file = os.path.exists(source) and not os.path.isdir(source)  # noqa: PTH110, PTH112 - these never raise
    return is_file or Path(source).suffix in TAPE_SUFFIXES


def read_sources(sources: Sequence[str], replays: bool = False) -> list[Recording]:
    """The store is opened only if one of them needs it. Unless `replays`, `last` passes over those."""
    with contextlib.ExitStack() as stack:
        database = None
        if not all(map(is_a_tape, sources)):
            from playhead.cli.stored import open_store

            database = stack.enter_context(open_store())
        return [
            _stored(database, one, replays) if database and not is_a_tape(one) else read_tape(Path(one))
            for one in sources
        ]


def _stored(database: "Database", name: str, replays: bool) -> Recording:
    from playhead.store.runs import resolve_run
    from playhead.store.versions import get_playable

    try:
        return get_playable(database, resolve_run(database, name, replays))
    except NotFoundError as error:
        raise PlayheadError(f"there is no file {name}, and {error}") from None


if TYPE_CHECKING:
    from playhead.replay.options import ReplayOptions


@dataclass(frozen=True)
class PlanFlags:
    only: Annotated[Many, typer.Option(metavar="MODEL|MODULE", help="Change only the calls that this names.")] = None
    mode: Annotated[str, typer.Option(metavar="loop|steps", help="`steps` sends each recorded context alone.")] = "loop"
    system: Annotated[Path | None, typer.Option(metavar="FILE", help="Use this system prompt.")] = None
    replace: Annotated[Many, typer.Option(metavar="OLD=NEW", help="Replace this text in live requests.")] = None
    set_: Annotated[Many, typer.Option("--set", metavar="NAME=VALUE", help="Set a parameter, as temperature=0.")] = None
    mock: Annotated[Many, typer.Option(metavar="TOOL=TEXT", help="Answer this tool's calls with this text.")] = None
    mocks: Annotated[Path | None, typer.Option(metavar="FILE", help="Mocked tools and faults, as TOML.")] = None
    ignore: IgnoreOption = None

    @property
    def files(self) -> list[Path | None]:
        return [self.system, self.mocks]

    def plan(self, **more: Any) -> "ReplayOptions":
        from playhead.formats.files import read_lines
        from playhead.replay.mocks import load_mocks
        from playhead.replay.options import ReplayOptions

        more["mode"] = self.mode  # any text, until `check` has seen it
        plan = ReplayOptions(
            only=tuple(self.only or ()),
            system="".join(read_lines(self.system)).rstrip() if self.system else None,
            replacements=tuple(map(_replacement, self.replace or ())),
            parameters=dict(map(_parameter, self.set_ or ())),
            mocks=load_mocks(self.mocks, self.mock or ()),
            ignore=tuple(self.ignore or ()),
            **more,
        )
        if self.system and not (plan.system or "").strip():
            raise PlayheadError(f"--system: {self.system} is empty. Write the prompt there.")
        plan.check()
        return plan


def _replacement(flag: str) -> tuple[str, str]:
    old, equals, new = flag.replace("\\=", "\0").partition("=")
    if not equals:
        raise PlayheadError("--replace takes OLD=NEW. Write \\= for an equals sign in OLD.")
    return old.replace("\0", "="), new.replace("\0", "=")


def _parameter(flag: str) -> tuple[str, Any]:
    from playhead.schemas import jsontext

    name, equals, text = flag.partition("=")
    if not equals:
        raise PlayheadError("--set takes NAME=VALUE, such as --set temperature=0.")
    try:
        return name, jsontext.loads(text)
    except ValueError:
        return name, float(text) if text.removeprefix(".").isdecimal() else text
