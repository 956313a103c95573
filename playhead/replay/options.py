"""The options of a replay, and the context that it takes its settings from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.formats.recording import Recording
from playhead.replay.advice import ReplayCaller, option_name
from playhead.replay.matching.normal_form import compile_ignores
from playhead.replay.mocks import Mocks
from playhead.replay.simulation.results import AnsweredRequest
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config, as_tuple
from playhead.schemas.urls import is_http_url

RECORDED = "recorded"
"""The value of `--model` that sends each call to the model that answered it in the recording."""

ANY_HOST = "*"

Mode = Literal["loop", "steps"]
Simulated = Literal["tools", "user"]
LiveFrom = int | Literal["miss"]

_HOST_PATTERN = re.compile(r"(?:[\w.*-]+|\[[0-9a-fA-F:.]+\])(?::[0-9]{1,5})?")
_RESERVED_FIELDS = ("model", "stream", "messages", "input", "contents")


# Unfinished experiments and comparisons are found again by a hash of these fields, so keep their names and order.
class ReplayOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the user asked a replay to do. The fields mirror the options of `playhead replay`."""

    command: tuple[str, ...] = ()
    """The user's agent. Without a command, the engine plays the agent's part."""
    model: str | None = None
    """The model that gets the live calls, or `RECORDED`."""
    only: tuple[str, ...] = ()
    """Globs for the models and modules whose calls get `model` and the edits. With no globs, all calls get them."""
    mode: Mode = "loop"
    """`loop` feeds the model's own calls back to it. `steps` sends each recorded request as it was."""
    live_from: LiveFrom | None = None
    """The step at which the replay goes live, or `miss` for the first call that the tape cannot answer."""
    system: str | None = None
    replacements: tuple[tuple[str, str], ...] = ()
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)
    mocks: Mocks = Mocks()
    ignore: tuple[str, ...] = ()
    """Regular expressions for text that does not count when two requests are compared."""
    via: tuple[str, ...] = ()
    allow_tools: tuple[str, ...] = ()
    """Tools that may really run, although they have side effects."""
    live_tools: tuple[str, ...] = ()
    """Tools that run once the replay is live, even where the tape could answer."""
    allow_network: tuple[str, ...] = ()
    """Hosts that an offline replay may reach, or `ANY_HOST`."""
    allow_unverified: bool = False
    descriptions: dict[str, str] = msgspec.field(default_factory=dict)
    """New descriptions for the live requests, by tool."""
    simulate: tuple[Simulated, ...] = ()
    """What a model makes up where the recording has no answer: the results of `tools`, or the turns of the `user`."""
    simulator: str | None = None
    """The model that does so, or `RECORDED`. If None, it is `model`, or else the recorded model."""
    is_sealed: bool = False
    """Whether the replay repeats the recording exactly up to `live_from`, whatever the mocks say, and runs no tool."""
    caller: ReplayCaller = "command"
    """What started the replay, which decides how its advice spells an option."""
    sandbox: bool = False
    """Whether the command runs on a throwaway layer over its project, where its shell and edit tools may run."""
    ignore_paths: tuple[str, ...] = ()
    """JSON paths, such as `input[*].meta.time`, whose values do not count when two requests are compared."""

    @property
    def live_start(self) -> LiveFrom | None:
        """Where the replay goes live, or None for an offline replay. A model alone means from step 1."""
        if self.live_from:
            return self.live_from
        return 1 if self.model else None

    @property
    def is_live(self) -> bool:
        """Whether the replay may call real upstreams."""
        return self.live_start is not None

    @property
    def has_edits(self) -> bool:
        """Whether `--system`, `--replace`, `--describe` or `--set` changes the live requests."""
        return self.system is not None or bool(self.replacements or self.descriptions or self.parameters)

    @property
    def swaps_model(self) -> bool:
        """Whether live calls go to another model than the recorded one."""
        return self.model not in (None, RECORDED)

    def selects(self, *names: str | None) -> bool:
        """Return whether `only` selects a call, given the names of its model and its module."""
        if not self.only:
            return True
        return any(self._is_selected(name) for name in names if name)

    def _is_selected(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.only)

    def check(self) -> None:
        """Raise PlayheadError if a value is invalid, or if two options do not go together."""
        if not self.command and not self.model:
            raise PlayheadError(
                "name the command after -- to replay offline, or name a model with --model, which costs money. "
                "For example: playhead replay trip.jsonl -- python agent.py"
            )
        compile_ignores(self.ignore, self.ignore_paths)
        self._check_values()
        self._check_combination()
        self._check_simulation()

    def _check_values(self) -> None:
        for name in self.parameters:
            if not _is_parameter(name):
                raise PlayheadError(
                    f"--set cannot change {name}, which is not a parameter. See --model, --system and --replace."
                )
        if self.mode not in get_args(Mode):
            raise PlayheadError("--mode is `loop` or `steps`.")
        if any(not old for old, _ in self.replacements):
            raise PlayheadError("--replace takes OLD=NEW, and OLD cannot be empty.")
        is_step_number = isinstance(self.live_from, int) and self.live_from > 0
        if not is_step_number and self.live_from not in (None, "miss"):
            raise PlayheadError("--live-from takes a step number, starting at 1, or `miss`.")
        for host in self.allow_network:
            if not _is_host_pattern(host):
                option = option_name(self.caller, "allow_network")
                raise PlayheadError(f"{option} takes a host, such as *.example.com or db:5432, but got '{host[:100]}'.")

    def _check_combination(self) -> None:
        if self.has_edits and not self.is_live:
            raise PlayheadError(
                f"--system, --replace, --describe and --set only change live requests. Add --model {RECORDED}."
            )
        if self.only and not (self.model or self.has_edits):
            raise PlayheadError("--only selects the calls to change, but nothing changes. Add --model, or drop --only.")
        if self.mode == "steps" and (self.command or self.mocks.mock or self.live_from == "miss"):
            raise PlayheadError(
                "--mode steps sends each recorded request as it was, so you cannot combine it with a command, "
                "a mocked tool or --live-from miss."
            )
        if self.live_tools and not (self.command and self.is_live):
            raise PlayheadError(
                "--live-tool runs one of your agent's tools once the replay is live. Give a command and --live-from."
            )
        if self.sandbox and not self.command:
            raise PlayheadError("--sandbox holds your agent's command. Give a command, or drop --sandbox.")
        if self.via and not self.command:
            raise PlayheadError("--via sets a variable for your agent's command. Give a command, or drop --via.")

    def _check_simulation(self) -> None:
        for part in self.simulate:
            if part not in get_args(Simulated):
                raise PlayheadError(f"--simulate takes `tools`, `user` or `tools,user`, but got '{part[:100]}'.")
        if not self.simulate:
            if self.simulator is not None:
                raise PlayheadError(
                    "--simulator names a model, but nothing is simulated. Add --simulate tools or --simulate user."
                )
            return
        if not self.is_live:
            raise PlayheadError(
                "an offline replay never simulates, because that calls a model. "
                "Add --live-from miss to go live, or drop --simulate."
            )
        if self.mode == "steps":
            raise PlayheadError(
                "--mode steps sends each recorded request as it was, so there is nothing to simulate. "
                "Drop --mode or --simulate."
            )
        if "user" in self.simulate and self.command:
            raise PlayheadError(
                "Playhead cannot play the user for a command, which reads the user's turns by itself. "
                f"Leave out the command and add --model {RECORDED}, or give only --simulate tools."
            )


def _is_parameter(name: str) -> bool:
    """Return whether `--set` can change this dotted path. It cannot index a list."""
    parts = name.split(".")
    if parts[0] in _RESERVED_FIELDS:
        return False
    return all(part and not part.isdecimal() for part in parts)


def _is_host_pattern(pattern: str) -> bool:
    return bool(_HOST_PATTERN.fullmatch(pattern)) and is_http_url(f"http://{pattern}")


def allowed_hosts(allow_network: bool | str | Sequence[str]) -> tuple[str, ...]:
    """Convert `allow_network` from a suite or from Python: true for any host, one host, or several."""
    if allow_network is True:
        return (ANY_HOST,)
    if allow_network is False:
        return ()
    return as_tuple(allow_network)


@dataclass(frozen=True)
class ReplayContext:
    """Where a replay gets its settings, URLs and keys. They never come from a tape, which anyone may have written."""

    environment: Mapping[str, str]
    config_file: Path | None = None
    upstreams: Mapping[str, str] = field(default_factory=dict)
    """The URLs that `--upstream` gave, by name."""
    other_runs: Sequence[Recording] = ()
    """Stored runs whose real tool results show a simulator what the tools return."""
    other_results: dict[tuple[str, str], list[AnsweredRequest]] = field(default_factory=dict, init=False, compare=False)
    """What a simulator may read of each such run, by the simulator and the run. Many replays share a context."""

    @property
    def home(self) -> Home:
        return Home.find(self.environment)

    def config(self, urls: Mapping[str, str] | None = None) -> Config:
        """Load the settings. `urls` come from variables, so they override the files but not `--upstream`."""
        return load_config(self.home, self.environment, self.config_file, self.upstreams, urls)
