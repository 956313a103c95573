"""The arguments and options that several commands share.

A single option is a type alias. A group of options is a dataclass, which `commands.expand_flag_groups` turns into
separate flags.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from playhead.formats.files import read_lines
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.config.home import Home
    from playhead.proxy.access import Access
    from playhead.replay.options import ReplayContext, ReplayOptions
    from playhead.schemas.settings import Config
    from playhead.store.filters import RunFilter

RUN_HELP = "A run's id, a unique prefix of it, or `last`."
SOURCE_HELP = "A tape file, or a stored run: its id, a unique prefix of it, or `last`."
MODEL_HELP = "Give UPSTREAM/MODEL, a name under [models], or `recorded` for the original model."

Repeated = list[str] | None
"""The values of an option that may be given several times. It is None if the option was not given."""


def _check_budget(budget: float | None) -> float | None:
    if budget is not None and not 0 < budget < 1e9:
        raise PlayheadError("--budget takes an amount of US dollars above 0, such as --budget 2.50.")
    return budget


CommandArgument = Annotated[
    Repeated, typer.Argument(metavar="-- CMD", help="The command that starts your program, with its arguments.")
]
RunNameArgument = Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)]
SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)]

AsJsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ReportFileOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report to this file, as JSON.")]
ConfigFileOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Read settings from this file, not ./playhead.toml.")
]

TagsOption = Annotated[
    Repeated,
    typer.Option("--tag", metavar="K=V", help="Only runs with this tag. K alone matches any value. Repeatable."),
]
StatusOption = Annotated[
    str,
    typer.Option(
        metavar="S", help="Only runs with this status: clean, recovered, degraded, incomplete, failed or running."
    ),
]
SinceOption = Annotated[
    str,
    typer.Option(
        metavar="WHEN",
        help="Only runs that started in the last 30m, 12h or 7d, or after an ISO 8601 time (UTC by default).",
    ),
]
UntilOption = Annotated[
    str, typer.Option(metavar="WHEN", help="Only runs that started before this time, which is given as for --since.")
]
UserOption = Annotated[str, typer.Option("--user", metavar="ID", help="Only runs of this end user.")]
SessionOption = Annotated[str, typer.Option("--session", metavar="ID", help="Only runs of this session.")]
ProjectOption = Annotated[str, typer.Option("--project", metavar="NAME", help="Only runs of this project.")]
CursorOption = Annotated[
    str, typer.Option(metavar="NEXT", help="List the next page. The previous page prints the value to give.")
]

IgnoreOption = Annotated[
    Repeated,
    typer.Option(metavar="REGEX", help="Ignore text that matches, such as a date, when comparing. Repeatable."),
]
IgnorePathOption = Annotated[
    Repeated,
    typer.Option(
        metavar="PATH",
        help="Ignore the value at this JSON path, such as input[*].meta.time or a tool call's arguments.id, when "
        "comparing. Repeatable.",
    ),
]
AllowToolOption = Annotated[
    Repeated, typer.Option(metavar="NAME", help="Let this tool run although it has side effects. Repeatable.")
]
SandboxOption = Annotated[
    bool,
    typer.Option(
        "--sandbox",
        help="Let the command's shell and edit tools run on a throwaway layer over this folder, or over its git "
        "repository. Needs Linux and bubblewrap.",
    ),
]
BudgetOption = Annotated[
    float | None, typer.Option(metavar="USD", callback=_check_budget, help="Spend at most this many US dollars.")
]
FreshOption = Annotated[bool, typer.Option("--fresh", help="Start over instead of resuming earlier work.")]
JobsOption = Annotated[
    int | None, typer.Option("--jobs", "-j", min=1, max=256, metavar="N", help="Run this many at a time.")
]


@dataclass(frozen=True)
class RunFilterFlags:
    """The flags that select stored runs. A run must match all of them."""

    status: StatusOption = ""
    tag: TagsOption = None
    user: UserOption = ""
    session: SessionOption = ""
    project: ProjectOption = ""
    score: Annotated[
        str, typer.Option("--score", metavar="S", help="Only runs whose scores say this: passed, failed or unscored.")
    ] = ""
    cause: Annotated[
        str, typer.Option(metavar="SIGNATURE", help="Only runs with this cause. `playhead stats` lists the signatures.")
    ] = ""
    attention: Annotated[bool, typer.Option("--attention", help="Only runs that need a person.")] = False
    search: Annotated[
        str,
        typer.Option(
            "--search",
            "-q",
            metavar="TEXT",
            help="Only runs with this text in a message, or in a tool's name or description. Case is ignored.",
        ),
    ] = ""
    since: SinceOption = ""
    until: UntilOption = ""

    @property
    def is_given(self) -> bool:
        """Whether any of the flags was given."""
        return self != RunFilterFlags()

    def run_filter(self, **other_fields: Any) -> "RunFilter":
        """Build the store's filter from these flags and from the command's other options."""
        from playhead.cli.inputs import stored_id
        from playhead.store.filters import RunFilter

        return RunFilter(
            status=self.status,
            tags=self.tag or (),
            user=stored_id(self.user),
            session=stored_id(self.session),
            project=self.project,
            score=self.score,
            cause=self.cause,
            attention=self.attention,
            q=self.search,
            since=self.since,
            until=self.until,
            **other_fields,
        )


@dataclass(frozen=True)
class SettingsFlags:
    """The flags that choose a settings file and override its upstreams."""

    config_file: ConfigFileOption = None
    upstream: Annotated[
        Repeated,
        typer.Option(metavar="NAME=URL", help="Add an upstream, or change the URL of an existing one. Repeatable."),
    ] = None

    def upstream_urls(self) -> dict[str, str]:
        """Return the URL that --upstream gives for each name."""
        from playhead.config.load import parse_upstream_flags

        return parse_upstream_flags(self.upstream or [])

    def load(self, home: "Home") -> "Config":
        """Load the settings, with these flags applied."""
        from playhead.config.load import load_config

        return load_config(home, os.environ, self.config_file, self.upstream_urls())

    def replay_context(self, default_file: Path | None = None) -> "ReplayContext":
        """Return where a replay gets its settings. `default_file` is used if there is no --config."""
        from playhead.replay.options import ReplayContext

        return ReplayContext(os.environ, self.config_file or default_file, self.upstream_urls())


@dataclass(frozen=True)
class ListenFlags:
    """The flags that say where the proxy and the dashboard listen, and who may connect."""

    host: Annotated[
        str,
        typer.Option(metavar="H", help="The address to listen on. Any but a loopback address needs PLAYHEAD_TOKEN."),
    ] = "127.0.0.1"
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="P", help="The port of the proxy. 0 picks a free one.")
    ] = 7410
    dashboard_port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="P", help="The port of the dashboard and the JSON API.")
    ] = 7411
    no_auth: Annotated[
        bool,
        typer.Option(
            "--no-auth", help="Let anyone who can reach --host connect, including other users of this machine."
        ),
    ] = False
    allow_host: Annotated[
        Repeated,
        typer.Option(
            metavar="NAME", help="With no token, also accept this host name, such as a reverse proxy's. Repeatable."
        ),
    ] = None

    def access(self) -> "Access":
        """Return the access rules for these flags. Raises if they would expose Playhead with no token."""
        from playhead.proxy.access import Access

        return Access.for_server(os.environ, self.host, self.no_auth, self.allow_host or ())


@dataclass(frozen=True)
class ReplayFlags:
    """The flags with which `replay` and `compare` change requests, and mock or simulate what is not recorded."""

    only: Annotated[
        Repeated,
        typer.Option(metavar="MODEL|MODULE", help="Change only the calls of this model or module. Repeatable."),
    ] = None
    mode: Annotated[
        str,
        typer.Option(
            metavar="loop|steps",
            help="How to call the model when there is no command. `loop` plays the whole conversation. "
            "`steps` sends each recorded request on its own.",
        ),
    ] = "loop"
    system: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this file's text as the system prompt of live calls.")
    ] = None
    replace: Annotated[
        Repeated, typer.Option(metavar="OLD=NEW", help="Replace this text in live requests. Repeatable.")
    ] = None
    describe: Annotated[
        Repeated,
        typer.Option(metavar="TOOL=TEXT", help="Give this tool a new description in live requests. Repeatable."),
    ] = None
    set_: Annotated[
        Repeated,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="Set a parameter of live requests, such as temperature=0. Repeatable."
        ),
    ] = None
    mock: Annotated[
        Repeated, typer.Option(metavar="TOOL=TEXT", help="Return this text for every call to this tool. Repeatable.")
    ] = None
    mocks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read mocked tools and provider faults from this TOML file.")
    ] = None
    simulate: Annotated[
        Repeated,
        typer.Option(
            metavar="tools|user",
            help="Where the recording has no answer, have a model make up the results of `tools`, or the turns of the "
            "`user`. Give both as tools,user. It costs money, and what it makes up is labelled.",
        ),
    ] = None
    simulator: Annotated[
        str | None,
        typer.Option(metavar="M", help="The model that simulates. By default, it is the model that the replay calls."),
    ] = None
    ignore: IgnoreOption = None
    ignore_path: IgnorePathOption = None

    @property
    def files(self) -> list[Path | None]:
        """The files that these flags read, which no output may replace."""
        return [self.system, self.mocks]

    def replay_options(self, **other_options: Any) -> "ReplayOptions":
        """Build checked options from these flags and from the command's other options."""
        from playhead.replay.mocks import load_mocks
        from playhead.replay.options import ReplayOptions

        system_prompt = self._read_system_prompt()
        mode: Any = self.mode  # `check` rejects an unknown mode
        options = ReplayOptions(
            only=tuple(self.only or ()),
            mode=mode,
            system=system_prompt,
            replacements=tuple(map(_parse_replacement, self.replace or ())),
            parameters=dict(map(_parse_parameter, self.set_ or ())),
            mocks=load_mocks(self.mocks, self.mock or ()),
            ignore=tuple(self.ignore or ()),
            ignore_paths=tuple(self.ignore_path or ()),
            descriptions=dict(map(_parse_description, self.describe or ())),
            simulate=_parse_simulate(self.simulate or []),
            simulator=self.simulator,
            **other_options,
        )
        options.check()
        return options

    def _read_system_prompt(self) -> str | None:
        if self.system is None:
            return None
        prompt = "".join(read_lines(self.system)).rstrip()
        if not prompt:
            raise PlayheadError(f"--system: {self.system} is empty. Write the system prompt in that file.")
        return prompt


def _parse_replacement(flag: str) -> tuple[str, str]:
    """Split the value of --replace at the first `=` that has no backslash before it."""
    placeholder = "\0"  # no command-line argument can contain this
    old, equals, new = flag.replace("\\=", placeholder).partition("=")
    if not equals:
        raise PlayheadError("--replace takes OLD=NEW. Write \\= for an equals sign in OLD.")
    return old.replace(placeholder, "="), new.replace(placeholder, "=")


def _parse_description(flag: str) -> tuple[str, str]:
    tool, equals, text = flag.partition("=")
    if not tool or not equals:
        raise PlayheadError("--describe takes TOOL=TEXT, such as --describe 'book=Books a room for good'.")
    return tool, text


def _parse_simulate(flags: list[str]) -> tuple[Any, ...]:
    """Split the values of --simulate at their commas. `ReplayOptions.check` rejects an unknown one."""
    parts = {part.strip() for flag in flags for part in flag.split(",")}
    return tuple(sorted(parts))


def _parse_parameter(flag: str) -> tuple[str, Any]:
    """Split the value of --set into a name and a value. A value that is not JSON is taken as text."""
    name, equals, text = flag.partition("=")
    if not equals:
        raise PlayheadError("--set takes NAME=VALUE, such as --set temperature=0.")
    try:
        return name, jsontext.loads(text)
    except ValueError:
        if text.removeprefix(".").isdecimal():  # such as .5, which JSON does not allow
            return name, float(text)
        return name, text
