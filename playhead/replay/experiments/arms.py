"""An arm is a variant made ready to run: its variables, its settings, and what answers its calls."""

import shlex
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from playhead.analysis.digests import label
from playhead.analysis.reading.prices import estimated_cost
from playhead.journal.redaction.redactor import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy.command import check_command
from playhead.proxy.settings import Settings
from playhead.replay.agent.wiring import UpstreamBindings
from playhead.replay.experiments.file import ExperimentFile
from playhead.replay.live.hearing import ReplyObserver
from playhead.replay.live.models import with_usual_keys
from playhead.replay.live.outlet import LiveFallback
from playhead.replay.matching.matcher import Matcher
from playhead.replay.mocks.file import mocks_from
from playhead.replay.plan import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.playing.player import Player
from playhead.replay.playing.stage import ReplayTransport
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.files import read_lines
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Usage


class PreparedVariant:
    """Raises PlayheadError for a variant that cannot run."""

    def __init__(self, name: str, file: ExperimentFile, folder: Path, surroundings: ReplayContext) -> None:
        self.name, self.variant = name, file.variants[name]
        self.plan = _plan_of(file, name, folder)
        self.environment = {**surroundings.environment, **file.variables_of(self.variant)}
        check_program(self.plan.command, folder, self.environment.get("PATH"))
        self.wiring = UpstreamBindings(self.plan, replace(surroundings, environment=self.environment), (), None, folder)
        self.config = self.wiring.config()
        self.settings = Settings.live(self.config, self.wiring.environment)
        self.live = self.wiring.live()
        self._keyed = with_usual_keys(self.config, self.wiring.environment)
        self._targets = self.wiring.targets(self.config)
        self._redactor = Redactor.of(self.config.redact)
        self.plan.mocks.check()

    def scrubber(self) -> Scrubber:
        return Scrubber([*self.wiring.secrets, *self._keyed.keys.values()], self._redactor)

    def stage(self, scrubber: Scrubber) -> ReplayTransport | None:
        """For one trial: a replay of nothing, live from its first call. None where calls go out as they are."""
        if not (self.plan.model or self.plan.edits or self.variant.mocks):
            return None
        hearing, player = ReplyObserver(), Player(Matcher(Recording(""), ()), scrubber, keep_ids=False)
        outlet = LiveFallback(self.plan, self._keyed, self.live, hearing, self._targets)
        return ReplayTransport(self.plan, self.config, player, hearing, outlet)

    @property
    def model(self) -> str | None:
        """The name that all of its calls ask for, if it sets one."""
        return None if self.plan.only or None not in self._targets else self._targets[None].model

    def price_of(self, usage: Usage) -> float | None:
        """On the model that it sets."""
        if not (target := self._targets.get(None)):
            return None
        url = self.config.upstreams[target.upstream].url
        return estimated_cost(self.config.prices, url, now(), "openai-chat", target.model, usage)

    def changes(self) -> Iterator[str]:
        """They may hold secrets."""
        variant = self.variant
        yield from (f"{name}={self.environment[name]}" for name in variant.env)
        yield from (f"{key} {value}" for key in ("model", "mocks", "system") if (value := getattr(variant, key)))
        yield from (f"“{old}” → “{new}”" for old, new in variant.replace.items())
        yield from (f"{name} {value}" for name, value in variant.set.items())
        if variant.only:
            yield f"only {', '.join(variant.only)}"
        if variant.command:
            yield shlex.join(self.scrubber().command(variant.command))

    @property
    def hash(self) -> str:
        """Of what it does. A key may be renewed."""
        changed = {name: self.environment[name] for name in sorted(self.variant.env)}
        shown = {name: value for name, value in changed.items() if value not in self.wiring.secrets}
        return label(repr(self.plan), repr(shown), repr(self._targets))


def check_program(command: tuple[str, ...], folder: Path, path: str | None = None) -> None:
    for program in command[:1]:
        found = str(folder.absolute() / program) if "/" in program else shutil.which(program, path=path)
        check_command([found or program], "")


def _plan_of(file: ExperimentFile, name: str, folder: Path) -> ReplayOptions:
    variant = file.variants[name]
    if variant.model == RECORDED:
        raise PlayheadError("a trial has no recorded model. Leave model out, to keep the one that the agent asks for.")
    plan = ReplayOptions(
        command=variant.command or file.command,
        live_from=1,
        model=variant.model,
        only=variant.only,
        system="".join(read_lines(folder / variant.system)).rstrip() if variant.system else None,
        replacements=tuple(variant.replace.items()),
        parameters=variant.set,
        mocks=mocks_from(variant.mocks, folder),
        via=file.via,
    )
    plan.check()
    return plan
