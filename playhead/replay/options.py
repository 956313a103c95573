"""What a replay is asked to do, and what it has to do it with."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from playhead.config.home import Home
from playhead.config.load import load_config
from playhead.replay.mocks import Mocks
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config, each, is_http_url

RECORDED = "recorded"  # in the place of a model
ANY_HOST = "*"

_HOST = re.compile(r"(?:[\w.*-]+|\[[0-9a-fA-F:.]+\])(?::[0-9]{1,5})?")
_NO_PARAMETERS = ("model", "stream", "messages", "input", "contents")

Mode = Literal["loop", "steps"]


class ReplayOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    command: tuple[str, ...] = ()
    model: str | None = None
    only: tuple[str, ...] = ()
    mode: Mode = "loop"
    live_from: int | Literal["miss"] | None = None
    system: str | None = None
    replacements: tuple[tuple[str, str], ...] = ()
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)
    mocks: Mocks = Mocks()
    ignore: tuple[str, ...] = ()
    via: tuple[str, ...] = ()
    allow_tools: tuple[str, ...] = ()
    live_tools: tuple[str, ...] = ()
    allow_network: tuple[str, ...] = ()  # hosts, or ANY_HOST
    allow_unverified: bool = False

    @property
    def playhead(self) -> int | Literal["miss"] | None:
        """None for an offline replay."""
        return self.live_from or (1 if self.model else None)

    @property
    def edits(self) -> bool:
        return bool(self.system is not None or self.replacements or self.parameters)

    def selects(self, *names: str | None) -> bool:
        """Whether the changes are for a call that has this model or module."""
        return not self.only or any(name and fnmatchcase(name, pattern) for name in names for pattern in self.only)

    def check(self) -> None:
        for problem in self._problems():
            raise PlayheadError(problem)

    def _problems(self) -> Iterator[str]:
        if not (self.command or self.model):
            yield (
                "name the command after --, to replay offline, or a model with --model, which costs money. "
                "As in: playhead replay trip.jsonl -- python agent.py"
            )
        for name in self.parameters:
            if name.partition(".")[0] in _NO_PARAMETERS or any(
                part.isdecimal() or not part for part in name.split(".")
            ):
                yield f"--set cannot change {name}. It takes a parameter; see --model, --system and --replace."
        if self.mode not in get_args(Mode):
            yield "--mode is `loop` or `steps`."
        if not all(old for old, _ in self.replacements):
            yield "--replace takes OLD=NEW, and OLD cannot be empty."
        if self.live_from not in (None, "miss") and not (isinstance(self.live_from, int) and self.live_from > 0):
            yield "--live-from takes a step's number, from 1, or `miss`."
        if self.edits and not self.playhead:
            yield f"--system, --replace and --set change what a live model is sent. Add --model {RECORDED}."
        if self.only and not (self.model or self.edits):
            yield "--only says which calls a change is for. Add --model, or leave it out."
        if self.mode == "steps" and (self.command or self.mocks.mock or self.live_from == "miss"):
            yield "--mode steps sends each recorded context as it was, so it takes no command, mocked tool or miss."
        if self.live_tools and not (self.command and self.playhead):
            yield "--live-tool runs a tool of your agent once the replay is live. Give a command, and --live-from."
        for host in self.allow_network:
            if not _is_a_host(host):
                yield f"--allow-network takes a host, such as *.example.com or db:5432, and got '{host[:100]}'."
        if self.via and not self.command:
            yield "--via points a command's variable at a service. Give a command, or leave it out."


def _is_a_host(pattern: str) -> bool:
    return bool(_HOST.fullmatch(pattern)) and is_http_url(f"http://{pattern}")


def allowed_hosts(given: bool | str | Sequence[str]) -> tuple[str, ...]:
    """From `allow_network` as a suite or Python gives it: true for any host, one host, or several."""
    if isinstance(given, bool):
        return (ANY_HOST,) if given else ()
    return each(given)


@dataclass(frozen=True)
class ReplayContext:
    """Where settings, URLs and keys come from, which is never a tape."""

    environment: Mapping[str, str]
    config_file: Path | None = None
    upstreams: Mapping[str, str] = field(default_factory=dict)  # URLs by name, from flags

    @property
    def home(self) -> Home:
        return Home.find(self.environment)

    def config(self, urls: Mapping[str, str] | None = None) -> Config:
        """`urls` are from variables, which beat the files and not the flags."""
        return load_config(self.home, self.environment, self.config_file, self.upstreams, urls)
