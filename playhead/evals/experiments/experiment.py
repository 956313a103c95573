"""An experiment that is ready to run: its file, tasks and variants checked against each other, and its trials."""

import contextlib
import hashlib
import itertools
import re
import shlex
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import format_list
from playhead.analysis.pricing import estimate_cost
from playhead.evals.evaluators.base import Evaluator
from playhead.evals.evaluators.registry import create_evaluator
from playhead.evals.experiments.file import ExperimentFile, Variant, placeholder_columns, read_experiment
from playhead.evals.experiments.report import Measure
from playhead.evals.experiments.tasks import Task, read_tasks
from playhead.evals.resume import fingerprint_limits_and_prices, fingerprint_variant, upstreams_to_fingerprint
from playhead.formats.files import read_lines
from playhead.formats.recording import Recording
from playhead.journal.entries import Sink
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy.settings import Settings
from playhead.proxy.transports.stack import TransportStack
from playhead.replay.bindings import UpstreamBindings
from playhead.replay.engine.engine import live_config
from playhead.replay.live import LiveUpstreams
from playhead.replay.matching.matcher import Matcher
from playhead.replay.mocks import mocks_from
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.player import Player
from playhead.replay.swap_targets import settings_with_default_keys
from playhead.replay.transport import ReplayTransport
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.steps import Usage
from playhead.session.process import check_command
from playhead.wire.providers.registry import DEFAULT_API

_MAX_TRIALS = 200_000
_MAX_WATCHED_FILE_BYTES = 2**22


class TrialKey(NamedTuple):
    """Identifies a trial within its experiment."""

    task: str
    variant: str
    repeat: int


class PlannedTrial(NamedTuple):
    """A trial that is to be run."""

    task: Task
    variant: "PreparedVariant"
    repeat: int
    seed: int

    @property
    def key(self) -> TrialKey:
        return TrialKey(self.task.id, self.variant.name, self.repeat)


class Experiment:
    """Loads an experiment's file and tasks. Loading runs and writes nothing. Any mistake raises PlayheadError."""

    def __init__(self, path: Path, context: ReplayContext) -> None:
        self.path = path
        self.folder = path.parent
        self.context = context
        self.file = read_experiment(path)

        self.tasks_path = self.folder / self.file.tasks
        used_columns = list(itertools.chain.from_iterable(map(placeholder_columns, self._command_words())))
        self.task_set = read_tasks(self.tasks_path, used_columns, self.file.encoding)
        self.trial_count = len(self.task_set.tasks) * len(self.file.variants) * self.file.repeat
        self.measure = self._choose_measure()
        self._validate()
        self._evaluator_settings = [evaluator.settings for evaluator in self.create_evaluators(journal=None)]

        self.dashboard_url = context.config().handoff.dashboard_url
        self.variants = [self._prepare_variant(name) for name in self.file.variants]
        self.baseline = self.variants[0]
        self.config = self.baseline.config

        # Ids and tiers are stored, so they are redacted too. A user may well use a customer's address as an id.
        scrub = self.baseline.new_scrubber().scrub_name
        self.tiers = [scrub(tier) for tier in self.task_set.tiers]
        self.tasks = [
            replace(task, id=scrub(task.id), tier=scrub(task.tier) if task.tier else None)
            for task in self.task_set.tasks
        ]

    @property
    def name(self) -> str:
        if self.path.stem == "experiment":
            return self.folder.resolve().name
        return self.path.stem

    @property
    def policy_version(self) -> str | None:
        policy = self.baseline.settings.policy
        return policy.version if policy else None

    def _command_words(self) -> list[str]:
        return list(itertools.chain.from_iterable(self.file.commands.values()))

    def _choose_measure(self) -> Measure | None:
        if self.file.check:
            return "check"
        if self.task_set.has_expected:
            return "expected"
        if self.file.evaluators:
            return "evaluators"
        return None

    def _validate(self) -> None:
        if self.trial_count > _MAX_TRIALS:
            raise PlayheadError(
                f"{self.path} asks for {self.trial_count:,} trials, and the limit is {_MAX_TRIALS:,}. Lower repeat."
            )
        for task in self.task_set.tasks:
            if self.measure == "expected" and not task.text("expected"):
                raise PlayheadError(
                    f"{self.tasks_path}, line {task.line} has nothing under expected, but other tasks do. "
                    "Fill it in, remove the line, or judge the answers with a check."
                )
        for command in (self.file.check, self.file.reset):
            if command:
                _check_program(command[0], self.folder, self.context.environment.get("PATH"))

    def create_evaluators(self, journal: Sink | None) -> list[Evaluator]:
        """Build the evaluators that the file names. No variant's variables reach them."""
        if not self.file.evaluators:
            return []
        context = replace(self.context, environment={**self.context.environment, **self.file.variables()})
        config = live_config(context)
        names = dict.fromkeys(self.file.evaluators)
        return [create_evaluator(name, config, context.environment, journal) for name in names]

    def _prepare_variant(self, name: str) -> "PreparedVariant":
        try:
            return PreparedVariant(name, self.file, self.folder, self.context)
        except PlayheadError as error:
            # A replay's errors name its flags. The keys of a variant have the same names, without the dashes.
            message = re.sub(r"--(model|set|system|replace|only|via)\b", r"\1", str(error))
            raise PlayheadError(f"{self.path}, variant '{name}': {message}") from None

    def explain_unallowed_tools(self, allowed: Collection[str]) -> str | None:
        """Return why the experiment must not start, if a tool has side effects and is not among the `allowed`.

        A mock is not enough. Without a tape, nothing shows beforehand whether it can keep the real tool from running.
        """
        tools = [name for name, tool in self.config.tools.items() if tool.side_effects and name not in allowed]
        if not tools:
            return None
        flags = " ".join(f"--allow-tool {name}" for name in tools)
        return (
            f"side_effects is set for {format_list(tools)}, which the agent may really run in each of "
            f"{self.trial_count:,} trials. Point it at a sandbox, or mock it in every variant; then add {flags}."
        )

    def rounds(self) -> Iterator[list[PlannedTrial]]:
        """Yield the trials in rounds. A round is one task on every variant.

        Its trials run close together, so that a slow hour or an early end affects all variants alike. Every task runs
        once before any is repeated. The order comes from hashes of the seed, so no version of Python changes it.
        """
        for repeat in range(1, self.file.repeat + 1):
            draws = [(short_hash(str(self.file.seed), str(repeat), task.id), task) for task in self.tasks]
            for draw, task in sorted(draws, key=lambda drawn: drawn[0]):
                variants = sorted(self.variants, key=lambda variant: short_hash(draw, variant.name))
                seed = int(draw, 16) % 2**31
                yield [PlannedTrial(task, variant, repeat, seed) for variant in variants]

    def fixed_fingerprints(self) -> dict[str, str]:
        """Fingerprint what must not change before the last trial. After such a change, resuming is refused.

        The keys are shown in messages and also stored in progress files, so they must stay as they are. The same goes
        for `watched_fingerprints`. Anything that neither method covers, such as `repeat`, `jobs` and the budget, is
        free to change.
        """
        measures = [str(self.measure), self.file.match, *sorted(self.file.evaluators)]
        return {
            "the tasks": self.task_set.hash,
            "the routing policy": self.policy_version or "",
            "the list of variants": short_hash(*self.file.variants),
            **{f"the variant {variant.name}": variant.fingerprint() for variant in self.variants},
            "the seed": str(self.file.seed),
            "the reset": short_hash(*self.file.reset),
            "what measures success": " ".join(measures),
        }

    def watched_fingerprints(self) -> dict[str, str]:
        """Fingerprint what may change midway, as when a broken check is fixed. The report then has a warning."""
        hosts = []
        for variant in self.variants:
            hosts += [urlsplit(upstream.url).hostname for upstream in upstreams_to_fingerprint(variant.config).values()]
        fingerprints = {
            "the check": short_hash(*self.file.check),
            "the timeout": str(self.file.timeout_seconds),
            "the shared env": short_hash(self.baseline.new_scrubber().scrub_text(repr(self.file.env))),
            "the limits or the prices": fingerprint_limits_and_prices(self.config),
            "an upstream's host": short_hash(*hosts),
            **self._file_fingerprints(),
        }
        if self.file.evaluators:
            fingerprints["an evaluator"] = short_hash(jsontext.dumps(self._evaluator_settings).decode())
        return fingerprints

    def _file_fingerprints(self) -> dict[str, str]:
        """Fingerprint the files that the commands and mocks name, such as agent.py."""
        words = self._command_words()
        for variant in self.variants:
            words += [function.rpartition(":")[0] for function in variant.options.mocks.functions]
        for settings in self._evaluator_settings:
            if settings.python:
                words.append(settings.python.rpartition(":")[0])

        fingerprints = {}
        for word in words:
            path = self.folder / word
            with contextlib.suppress(OSError, ValueError):  # most words are not paths
                if path.suffix and path.is_file() and path.stat().st_size <= _MAX_WATCHED_FILE_BYTES:
                    name = path.name if Path(word).is_absolute() else word
                    fingerprints[f"the file {name}"] = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        return fingerprints


class PreparedVariant:
    """A variant that is ready to run: its environment, its settings, and the transport for its calls.

    Creating it raises PlayheadError if the variant cannot run.
    """

    def __init__(self, name: str, file: ExperimentFile, folder: Path, context: ReplayContext) -> None:
        self.name = name
        self.definition = file.variants[name]
        self.options = _build_replay_options(self.definition, file, folder)
        self.environment = {**context.environment, **file.variables(self.definition)}
        _check_program(self.options.command[0], folder, self.environment.get("PATH"))

        self.bindings = UpstreamBindings(self.options, replace(context, environment=self.environment), (), None, folder)
        self.config = self.bindings.build_config()
        self.settings = Settings.live(self.config, self.bindings.environment)
        self.upstream = self.bindings.open_upstream()
        self._settings_with_keys = settings_with_default_keys(self.config, self.bindings.environment)
        self._targets = self.bindings.swap_targets(self.config)
        self._redactor = Redactor.from_settings(self.config.redact)
        self.options.mocks.check()

    def new_scrubber(self) -> Scrubber:
        """Create a scrubber that knows the variant's secrets. Each trial needs its own, because it learns more."""
        return Scrubber([*self.bindings.secrets, *self._settings_with_keys.keys.values()], self._redactor)

    def new_replay_transport(self, scrubber: Scrubber, stack: TransportStack) -> ReplayTransport | None:
        """Create the transport that applies the variant's model, edits and mocks to one trial. Returns None if the
        variant has no model, edits or mocks.

        The transport replays an empty tape, and goes live at the first call.
        """
        if not (self.options.model or self.options.has_edits or self.definition.mocks):
            return None
        player = Player(Matcher(Recording(""), ()), scrubber, keep_ids=False)
        live = LiveUpstreams(self._settings_with_keys, self.upstream, stack, self._targets)
        return ReplayTransport(self.options, self.config, player, live, is_for_models_only=not self.options.mocks.mock)

    @property
    def model(self) -> str | None:
        """The model that all of the variant's calls go to, or None if the agent picks the model for some calls."""
        target = self._targets.get(None)
        if target is None or self.options.only:
            return None
        return target.model

    def estimate_cost(self, usage: Usage) -> float | None:
        """Return the cost of some tokens on the variant's model. None if the variant sets no model, or the model has no
        price.
        """
        target = self._targets.get(None)
        if target is None:
            return None
        url = self.config.upstreams[target.upstream].url
        return estimate_cost(self.config.prices, url, now(), DEFAULT_API, target.model, usage)

    def describe_changes(self) -> Sequence[str]:
        """List what the variant sets, with secrets removed."""
        variant = self.definition
        scrubber = self.new_scrubber()
        named = {"model": variant.model, "mocks": variant.mocks, "system": variant.system}

        changes = [f"{name}={self.environment[name]}" for name in variant.env]
        changes += [f"{key} {value}" for key, value in named.items() if value]
        changes += [f"“{old}” → “{new}”" for old, new in variant.replace.items()]
        changes += [f"{name} {value}" for name, value in variant.set.items()]
        if variant.only:
            changes.append(f"only {', '.join(variant.only)}")
        if variant.command:
            changes.append(shlex.join(scrubber.scrub_command(variant.command)))
        return scrubber.scrub_command(changes)

    def fingerprint(self) -> str:
        """Identify what the variant does. Its secrets are left out, so that a key can be renewed midway."""
        variables = {name: self.environment[name] for name in self.definition.env}
        public = {name: value for name, value in variables.items() if value not in self.bindings.secrets}
        return fingerprint_variant(self.options, public, self._targets)


def _build_replay_options(variant: Variant, file: ExperimentFile, folder: Path) -> ReplayOptions:
    if variant.model == RECORDED:
        raise PlayheadError("a trial has no recorded model. Leave model out, to keep the one that the agent asks for.")
    system = None
    if variant.system:
        system = "".join(read_lines(folder / variant.system)).rstrip()
    options = ReplayOptions(
        command=variant.command or file.command,
        live_from=1,
        model=variant.model,
        only=variant.only,
        system=system,
        replacements=tuple(variant.replace.items()),
        parameters=variant.set,
        mocks=mocks_from(variant.mocks, folder),
        via=file.via,
    )
    options.check()
    return options


def _check_program(program: str, folder: Path, search_path: str | None) -> None:
    """Raise PlayheadError unless the program exists, as seen from the experiment's folder."""
    if "/" in program:
        program = str(folder.absolute() / program)
    else:
        program = shutil.which(program, path=search_path) or program
    check_command([program], "")
