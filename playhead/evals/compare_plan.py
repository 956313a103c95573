"""What a comparison saves about how it was started, and where it sends its calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import shorten
from playhead.analysis.reading.responses import final_destination
from playhead.evals.compare_progress import ComparisonPlan, Invocation
from playhead.evals.compare_replays import BatchOptions
from playhead.evals.comparison import describe_candidate
from playhead.formats.recording import Recording
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.replay.options import ReplayOptions
from playhead.replay.swap_targets import resolve_target, settings_with_default_keys
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config
from playhead.schemas.urls import without_userinfo
from playhead.wire.providers.registry import detect_api, is_conversational


@dataclass(frozen=True, kw_only=True)
class CompareOptions(BatchOptions):
    """The options of `playhead compare` that a single replay does not have."""

    control: bool = False
    selection: Sequence[object] = ()
    """The filters that chose the runs. Empty if the user named the runs. With filters, the comparison can resume even
    after new runs were recorded.
    """
    progress_file: Path | None = None
    """The comparison to resume. By default, it is the one that has the same runs and options."""
    invocation: Invocation | None = None
    """The command line that resumes the comparison, if a terminal started it."""


class Destinations:
    """The upstreams and the models that a comparison calls."""

    def __init__(
        self, recordings: Sequence[Recording], replay_options: ReplayOptions, options: CompareOptions, config: Config
    ) -> None:
        evaluators = [config.evaluators[name] for name in options.evaluators]
        names = [replay_options.model, replay_options.simulator, *(evaluator.model for evaluator in evaluators)]
        targets = list(filter(None, (resolve_target(name, config) for name in names)))
        self.upstreams = {target.upstream for target in targets}
        if options.control or replay_options.only or not replay_options.swaps_model:
            self.upstreams.update(_recorded_upstreams(recordings))

        known = sorted(self.upstreams & config.upstreams.keys())
        urls = [without_userinfo(config.upstreams[name].url) for name in known]
        criteria = [[each.judge, each.python, each.command, each.pass_mark] for each in evaluators]
        self.fingerprint = short_hash(repr([urls, [target.model for target in targets], criteria]))


def _recorded_upstreams(recordings: Sequence[Recording]) -> Iterator[str]:
    for recording in recordings:
        for exchange, _ in recording.calls():
            if is_conversational(detect_api(exchange.request)):
                yield final_destination(exchange, None)[0]


def name_edits(options: ReplayOptions) -> list[str]:
    """Name what the options edit, without quoting any text."""
    names = []
    if options.system is not None or options.replacements:
        names.append("the prompt")
    names += [f"the description of {shorten(tool, 100)}" for tool in options.descriptions]
    names += [shorten(parameter, 100) for parameter in options.parameters]
    return names


def build_plan(
    replay_options: ReplayOptions,
    options: CompareOptions,
    config: Config,
    environment: Mapping[str, str],
    *,
    replays: int,
    destinations: Destinations,
) -> ComparisonPlan:
    """Describe a start for its progress file, without credentials and without the texts that [redact] names."""
    keys = settings_with_default_keys(config, environment).keys.values()
    scrubber = Scrubber([*secrets_in_environment(environment), *keys], Redactor.from_settings(config.redact))
    invocation = options.invocation
    if invocation:
        invocation = replace(invocation, arguments=scrubber.scrub_command(invocation.arguments))

    runs_own_code = bool(replay_options.command or options.check or replay_options.mocks.functions)
    reads_tapes = invocation is not None and invocation.reads_tapes
    has_secret = any(scrubber.scrub_text(text) != text for text in _find_texts(msgspec.to_builtins(replay_options)))
    return ComparisonPlan(
        candidate=describe_candidate(replay_options.model or "", name_edits(replay_options)),
        started_at=now(),
        replays=replays,
        control=options.control,
        evaluators=list(options.evaluators),
        budget=options.budget,
        jobs=options.jobs,
        destinations=destinations.fingerprint,
        replay_options=None if runs_own_code or reads_tapes or has_secret else replay_options,
        invocation=invocation,
    )


def _find_texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _find_texts(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_texts(item)
