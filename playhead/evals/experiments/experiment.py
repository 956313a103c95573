"""An experiment that is ready to run: its file, tasks and variants, checked against each other.

An arm is a variant made ready to run: its variables, its settings, and what answers its calls.

An experiment's file.

The `{column}` in a command's words. A task's text only ever becomes part of an argument.
"""

import contextlib
import hashlib
import itertools
import re
import shlex
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct, field

from playhead.analysis.digests import label
from playhead.analysis.formatting import listed
from playhead.analysis.pricing import estimated_cost
from playhead.config.validate import check_shape, dotted
from playhead.evals.experiments.tasks import Task, read_tasks
from playhead.evals.resume import fingerprint_limits_and_prices, fingerprint_variant
from playhead.formats.files import read_lines, read_toml
from playhead.formats.recording import Recording
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy.settings import Settings
from playhead.proxy.transports.stack import TransportStack
from playhead.replay.bindings import UpstreamBindings
from playhead.replay.live import LiveUpstreams
from playhead.replay.matching.matcher import Matcher
from playhead.replay.mocks import mocks_from
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.player import Player
from playhead.replay.swap import with_usual_keys
from playhead.replay.transport import ReplayTransport
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import Usage
from playhead.schemas.settings import Seconds, Word
from playhead.session.process import check_command, is_a_variable

# ${HOME} and the {3} of a regular expression are none, and {{input}} stands for the text {input}.
_NAME = r"[^\W\d][\w .-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")
_TAKES_CODE = (  # a program, and the flag that its code follows
    (r"(?:ba|da|z|k|c|tc|a|fi)?sh", r"-[a-z]*c[a-z]*|--command"),
    (r"(?:python|pypy|py)[\d.]*", r"-[a-zA-Z]*c"),
    (r"node|bun|deno|perl|ruby|php|lua|rscript|osascript", r"-[a-z]*[eEpr]|--eval|--print|eval"),
)
_TAKES_A_VALUE = r"[-+][a-z]*[oO]|-[XW]"
_STARTS_A_SHELL = r"su|runuser|flock|script|npx"  # for the word after its -c, wherever that stands
_JOINS_ITS_WORDS = r"ssh|cmd|powershell|watch|.*\.bat|.*\.cmd"  # and hands them to a shell
_STARTS_ANOTHER = r"env|sudo|timeout|nice|nohup|setsid|sshpass|exec|run|docker|podman|uv|poetry"


def columns_in(command: Sequence[str]) -> Iterator[str]:
    return (found[2] for word in command for found in _PLACEHOLDER.finditer(word) if found[2])


def filled(command: Sequence[str], value_of: Callable[[str], str]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda found: found[1] or value_of(found[2]), word) for word in command]


def code_among(command: Sequence[str]) -> str | None:
    """The first word with a placeholder that would be read as code, or as the program."""
    names = [PureWindowsPath(word).name.lower().removesuffix(".exe") for word in command]
    code = list(command[:1])
    for place, name in enumerate(names):
        later = command[place + 1 :]
        is_a_program = not place or (
            re.fullmatch(_STARTS_ANOTHER, names[0]) and not command[place - 1].startswith("--")
        )
        is_pwsh_code = name == "pwsh" and any(word.lower() in ("-c", "-command") for word in later)
        if is_pwsh_code or (is_a_program and re.fullmatch(_JOINS_ITS_WORDS, name)):
            code += later
        if is_a_program and re.fullmatch(_STARTS_A_SHELL, name):
            code += (word for flag, word in itertools.pairwise(later) if re.fullmatch(r"-[a-z]*c|--command", flag))
            code += (word for word in later if word.startswith("--command="))
        for program, flag in _TAKES_CODE:
            code += _code_after(flag, later) if re.fullmatch(program, name) else []
    return next((word for word in code if any(columns_in([word]))), None)


def _code_after(flag: str, words: Sequence[str]) -> list[str]:
    """The first word that is no option is code if the flag came before it. Otherwise it is a script, with its own."""
    is_code = False
    for before, word in itertools.pairwise(["", *words]):
        if "=" in word and re.fullmatch(flag, word.partition("=")[0]):
            return [word]
        if re.fullmatch(flag, word):
            is_code = True
        elif not (word.startswith(("-", "+")) or re.fullmatch(_TAKES_A_VALUE, before)):
            return [word] if is_code else []
    return []


_MOST_VARIANTS = 50
_MOST_JOBS = 256

_Text = Annotated[str, Meta(min_length=1)]
Match = Literal["exact", "last_line", "contains"]


class Variant(Struct, frozen=True, kw_only=True):
    env: dict[str, str | int | float | bool] = field(default_factory=dict)
    model: Word | None = None
    mocks: _Text | None = None
    system: _Text | None = None
    replace: dict[str, str] = field(default_factory=dict)
    set: dict[str, Any] = field(default_factory=dict)
    only: tuple[Word, ...] = ()
    command: tuple[str, ...] = ()


class ExperimentFile(Struct, frozen=True, kw_only=True):
    command: tuple[str, ...]
    tasks: _Text
    encoding: Word | None = None
    check: tuple[str, ...] = ()
    match: Match = "exact"
    reset: tuple[str, ...] = ()
    env: dict[str, str | int | float | bool] = field(default_factory=dict)
    via: tuple[_Text, ...] = ()
    tags: dict[str, str] = field(default_factory=dict)
    repeat: Annotated[int, Meta(ge=1, le=1000)] = 1
    seed: int = 0
    jobs: Annotated[int, Meta(ge=1, le=_MOST_JOBS)] = 4
    timeout_seconds: Seconds = 600
    budget_usd: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    min_gain: Annotated[float, Meta(gt=0, lt=100)] = 5
    description: Annotated[str, Meta(max_length=1000)] = ""
    variants: dict[str, Variant] = field(default_factory=dict)

    @property
    def least_gain(self) -> float:
        """As a fraction. No experiment can show less than one point, so a smaller `min_gain` is a fraction already."""
        return self.min_gain if self.min_gain < 1 else self.min_gain / 100

    @property
    def commands(self) -> dict[str, tuple[str, ...]]:
        """All that take a task's columns, by their key."""
        own = {dotted("variants", name, "command"): one.command for name, one in self.variants.items()}
        return {"command": self.command, "check": self.check, "reset": self.reset} | own

    @property
    def shared_variables(self) -> dict[str, str]:
        return self.variables_of(Variant())

    def variables_of(self, variant: Variant) -> dict[str, str]:
        given = self.env | variant.env
        return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in given.items()}


def read_experiment(path: Path) -> ExperimentFile:
    table = read_toml(path)
    for key in ("command", "check", "reset"):
        if isinstance(table.get(key), str):
            raise PlayheadError(f'{path}: {key} is run with no shell, so it is a list, such as ["python", "x.py"].')
    check_shape(table, ExperimentFile, path)
    file = msgspec.convert(msgspec.to_builtins(table), ExperimentFile)
    for problem in _problems(file):
        raise PlayheadError(f"{path}: {problem}")
    return file


def _problems(file: ExperimentFile) -> Iterator[str]:
    if not file.command:
        yield 'command is empty. Name the agent, as in ["python", "agent.py", "{input}"].'
    if not file.variants:
        yield "there is no variant. Add [variants.NAME] for the baseline, and one more for each change."
    if len(file.variants) > _MOST_VARIANTS:
        yield f"an experiment may have {_MOST_VARIANTS} variants. Split it."
    for key, command in file.commands.items():
        if "\0" in "".join(command):
            yield f"{key} has a NUL, which no program can be given. Correct it."
        if word := code_among(command):
            yield (
                f"{key} puts a task's text where it would be run, in '{word[:80]}'. Give it as a word of its own, "
                """as in ["sh", "-c", 'agent "$1"', "sh", "{input}"], or read PLAYHEAD_TASK."""
            )
    for name, variant in file.variants.items():
        if not (0 < len(name) <= 100 and name.isprintable()):
            yield "a variant's name is 1 to 100 printable characters. Rename it."
        if not all(is_a_variable(key, value) for key, value in file.variables_of(variant).items()):
            yield f"{dotted('variants', name)} has a variable that no program can be given. Correct it."
        if "" in variant.replace:
            yield f"{dotted('variants', name, 'replace')} has an empty key. Give the text to be replaced."
        if variant.only and not (variant.model or variant.system or variant.replace or variant.set):
            yield f"{dotted('variants', name, 'only')} says which calls a change is for. Add model, or leave it out."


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

    def stage(self, scrubber: Scrubber, stack: TransportStack) -> ReplayTransport | None:
        """For one trial: a replay of nothing, live from its first call. None where calls go out as they are."""
        if not (self.plan.model or self.plan.edits or self.variant.mocks):
            return None
        player = Player(Matcher(Recording(""), ()), scrubber, keep_ids=False)
        live = LiveUpstreams(self._keyed, self.live, stack, self._targets)
        return ReplayTransport(self.plan, self.config, player, live, is_for_models_only=not self.plan.mocks.mock)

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
        return fingerprint_variant(self.plan, shown, self._targets)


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
            "the limits or the prices": fingerprint_limits_and_prices(self.config),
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
