"""An experiment that is ready to run: its file, tasks and variants, checked against each other."""

import contextlib
import hashlib
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from playhead.analysis.digests import label
from playhead.analysis.wording import listed
from playhead.replay.experiments.arms import PreparedVariant, check_program
from playhead.replay.experiments.file import read_experiment
from playhead.replay.experiments.placeholders import columns_in
from playhead.replay.experiments.tasks import Task, read_tasks
from playhead.replay.plan import ReplayContext
from playhead.schemas.errors import PlayheadError

_MOST_TRIALS = 200_000

_Measure = Literal["check", "expected"]
Key = tuple[str, str, int]  # a trial's task, variant and repeat

_LARGEST_SCRIPT = 2**22


class PlannedTrial(NamedTuple):
    """A trial that is to be run."""

    task: Task
    arm: PreparedVariant
    repeat: int
    seed: int

    @property
    def key(self) -> Key:
        return self.task.id, self.arm.name, self.repeat


class Experiment:
    """Raises PlayheadError. It has run and written nothing."""

    def __init__(self, path: Path, surroundings: ReplayContext) -> None:
        self.path, self.folder, self.surroundings = path, path.parent, surroundings
        self.file = file = read_experiment(path)
        used = [name for command in file.commands.values() for name in columns_in(command)]
        self.task_set = read_tasks(self.folder / file.tasks, used, file.encoding)
        self.tasks, self.tiers = self.task_set.tasks, self.task_set.tiers
        self.measure: _Measure | None = "check" if file.check else "expected" if self.task_set.has_expected else None
        self.trials = len(self.tasks) * len(file.variants) * file.repeat
        for problem in self._problems():
            raise PlayheadError(problem)
        for command in (file.check, file.reset):
            check_program(command, self.folder, surroundings.environment.get("PATH"))
        self.dashboard_url = surroundings.config().handoff.dashboard_url
        self.arms = [self._arm(name) for name in file.variants]
        self.config, self.policy = self.arms[0].config, self.arms[0].settings.policy
        # Ids and tiers are written down, and a customer's address makes a handy id.
        named = self.arms[0].scrubber().run_id
        self.tasks = [replace(task, id=named(task.id), tier=task.tier and named(task.tier)) for task in self.tasks]
        self.tiers = list(map(named, self.tiers))

    @property
    def name(self) -> str:
        return self.folder.resolve().name if self.path.stem == "experiment" else self.path.stem

    def _problems(self) -> Iterator[str]:
        if self.trials > _MOST_TRIALS:
            yield f"{self.path} asks for {self.trials:,} trials, and the limit is {_MOST_TRIALS:,}. Lower repeat."
        for task in self.tasks if self.measure == "expected" else ():
            if not task.text("expected"):
                yield (
                    f"{self.folder / self.file.tasks}, line {task.line} has nothing under expected, and other tasks "
                    "have. Fill it in, remove the line, or judge the answers with a check."
                )

    def _arm(self, name: str) -> PreparedVariant:
        try:
            return PreparedVariant(name, self.file, self.folder, self.surroundings)
        except PlayheadError as error:
            said = re.sub(r"--(model|set|system|replace|only|via)\b", r"\1", str(error))  # as a replay's flags
            raise PlayheadError(f"{self.path}, variant '{name}': {said}") from None

    def unallowed_tools(self, allowed: Collection[str]) -> str | None:
        """Why it must not start. No tape shows whether a mock can stand before a tool, so a mock is not enough."""
        acting = [name for name, one in self.config.tools.items() if one.side_effects and name not in allowed]
        if not acting:
            return None
        flags = " ".join(f"--allow-tool {name}" for name in acting)
        return (
            f"side_effects is set for {listed(acting)}, which the agent may really run in each of {self.trials:,} "
            f"trials. Point it at a sandbox, or mock it in every variant; then add {flags}."
        )

    def rounds(self) -> Iterator[list[PlannedTrial]]:
        """Each is one task on every variant, side by side in time, so that a slow hour or an early end hits all alike.

        The order comes from hashes, and so is the same on any Python.
        """
        seed = str(self.file.seed)
        for repeat in range(1, self.file.repeat + 1):
            draws = [(label(seed, str(repeat), task.id), task) for task in self.tasks]
            for drawn, task in sorted(draws, key=lambda draw: draw[0]):
                arms = sorted(self.arms, key=lambda arm: label(drawn, arm.name))
                yield [PlannedTrial(task, arm, repeat, int(drawn, 16) % 2**31) for arm in arms]

    def fixed_terms(self) -> dict[str, str]:
        """What must stay as it is until the last trial, by its name for a person."""
        file = self.file
        return {
            "the tasks": self.task_set.hash,
            "the routing policy": self.policy.version if self.policy else "",
            "the list of variants": label(*file.variants),
            **{f"the variant {arm.name}": arm.hash for arm in self.arms},
            "the seed": str(file.seed),
            "the reset": label(*file.reset),
            "what measures success": f"{self.measure} {file.match}",
        }

    def watched_terms(self) -> dict[str, str]:
        """What may change midway, as when a broken check is mended. The report then says so."""
        file, scrubber = self.file, self.arms[0].scrubber()
        terms = {
            "the check": label(*file.check),
            "the timeout": str(file.timeout_seconds),
            "the shared env": label(scrubber.text(repr(file.env))),
            "the limits or the prices": label(repr(self.config.limits), repr(self.config.prices)),
        }
        hosts = (urlsplit(one.url).hostname for arm in self.arms for one in arm.config.upstreams.values())
        terms["an upstream's host"] = label(*hosts)
        mocks = (name.rpartition(":")[0] for arm in self.arms for name in arm.plan.mocks.functions)
        words = [word for command in file.commands.values() for word in command]
        for word in (*words, *mocks):
            with contextlib.suppress(OSError, ValueError):
                if (path := self.folder / word).is_file() and path.stat().st_size <= _LARGEST_SCRIPT and path.suffix:
                    name = path.name if Path(word).is_absolute() else word
                    terms[f"the file {name}"] = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        return terms
