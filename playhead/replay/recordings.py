"""Prepares recordings for a replay: checks them, reads them as runs, and removes secrets from them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from playhead.analysis.boilerplate import find_user_task
from playhead.analysis.coding_agents import is_side_call_of_coding_agent
from playhead.analysis.runs import read_run, step_numbers
from playhead.config.validate import suggest_name
from playhead.formats.recording import Recording
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.replay.options import ReplayOptions
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import EventData, Started
from playhead.schemas.exchange import get_header
from playhead.schemas.messages import Tool
from playhead.schemas.runs import Run
from playhead.schemas.settings import Config, Preset, RedactSettings, Rules
from playhead.schemas.steps import Step
from playhead.wire.providers.registry import detect_api, is_conversational
from playhead.wire.requests import PromptReader

_FAR_FUTURE = datetime.max.replace(year=9000, tzinfo=UTC)


def check_playable(recording: Recording) -> None:
    """Raise PlayheadError if a replay of this recording would prove nothing."""
    if not len(recording):
        raise PlayheadError(
            f"run {recording.run} has no calls, so a replay would prove nothing. Record it again, and check that "
            "the agent takes its base URL from the environment."
        )
    if has_missed(recording):
        started = Started.find_latest(recording.events)
        original = f"run {started.replay_of}" if started and started.replay_of else "the original run"
        raise PlayheadError(
            f"run {recording.run} is a replay that missed, so it has Playhead's error in place of a response. "
            f"Replay {original} instead."
        )


def has_missed(recording: Recording) -> bool:
    """Return whether the recording is of a replay in which the tape could not answer a request."""
    return any(call.response and get_header(call.response.headers, own_headers.MISS) for call, _ in recording.calls())


def check_live_from(live_from: int | str | None, step_count: int) -> None:
    """Raise PlayheadError if `--live-from` lies beyond the step that would follow the recording's last."""
    if isinstance(live_from, int) and live_from > step_count + 1:
        raise PlayheadError(
            f"--live-from {live_from}: the recording's last step is {step_count}. `playhead show` numbers the steps."
        )


def check_selection(options: ReplayOptions, steps: Sequence[Step]) -> None:
    """Raise PlayheadError if a pattern of `--only` fits no model or module of the recording."""
    if not steps:
        return
    names: list[str] = []
    for step in steps:
        if is_conversational(step.api):
            names += filter(None, (step.requested_model, step.model, step.module))
    names = list(dict.fromkeys(names))
    for pattern in options.only:
        if not any(fnmatchcase(name, pattern) for name in names):
            suggestion = suggest_name(pattern, names, "models and modules")
            raise PlayheadError(f"--only {pattern}: the recording has no such model or module. {suggestion}")


def check_descriptions(options: ReplayOptions, recording: Recording) -> None:
    """Raise PlayheadError if `--describe` names a tool that no model was offered in the recording."""
    if not options.descriptions or not len(recording):
        return
    offered = [name for name, tool in find_offered_tools(recording).items() if tool.kind != "built_in"]
    for name in options.descriptions:
        if name not in offered:
            suggestion = suggest_name(name, offered, "tools")
            raise PlayheadError(f"--describe {name[:100]}: the recording offers the model no such tool. {suggestion}")


def find_offered_tools(recording: Recording) -> dict[str, Tool]:
    """Return each tool that a model was offered, as it was last defined, by its name."""
    reader = PromptReader()
    tools: dict[str, Tool] = {}
    for call, body in recording.calls():
        api = detect_api(call.request)
        if is_conversational(api):
            tools |= {tool.name: tool for tool in reader.read(api, call.request, body).tools}
    return tools


def with_recorded_rules(config: Config, recording: Recording) -> Config:
    """Add the rules for findings and tools that the run was recorded with. Today's settings override them."""
    recorded_rules = Rules()
    for call, _ in recording.calls():
        if call.rules:
            recorded_rules = call.rules.with_defaults(recorded_rules)
    rules = (config.rules or Rules()).with_defaults(recorded_rules)
    return replace(config, findings=rules.findings, tools=rules.tools)


def read_ended_run(recording: Recording, config: Config) -> Run:
    """Read the recording as a run that ended long ago, so that no tool call counts as still waiting."""
    return read_run(recording, config, _FAR_FUTURE)


def read_run_as_paid(recording: Recording, config: Config) -> Run:
    """Read the recording as if no tape had answered its calls, so that each call has its original cost."""
    paid = Recording(recording.run)
    paid.events = recording.events
    for call, body in recording.calls():
        paid.add(replace(call, replayed=call.mocked), body)
    return read_ended_run(paid, config)


def find_task(recording: Recording) -> str:
    """Return the run's task: the user's first message, without its boilerplate. It is empty if there is none."""
    reader = PromptReader()
    first_text = ""
    for call, body in recording.calls():
        api = detect_api(call.request)
        if not is_conversational(api):
            continue
        prompt = reader.read(api, call.request, body)
        if is_side_call_of_coding_agent(call.request.headers, prompt):
            first_text = first_text or find_user_task(prompt)
        elif task := find_user_task(prompt):
            return task
        first_text = first_text or prompt.task or ""
    return first_text


class Cleaned(EventData, frozen=True):
    """An event that says how a tape was cleaned of secrets, so that its forks are cleaned in the same way."""

    KIND: ClassVar[str] = "cleaned"

    presets: tuple[Preset, ...]
    patterns: int = 0
    """How many patterns were applied. They are only counted, since a pattern may spell out the secret."""


class RemovedSecret(NamedTuple):
    """A secret that was removed from a recording."""

    what: str
    """The kind of secret, in words."""
    hint: str
    """Enough of the secret to recognize it, and too little to use it."""
    step: int | None
    """The first step that had it, or None for an event."""

    def __str__(self) -> str:
        location = f"step {self.step}" if self.step else "an event"
        return f"removed {self.what} ({self.hint}) from {location}"


def remove_secrets(
    recording: Recording, settings: RedactSettings, environment: Mapping[str, str]
) -> tuple[Recording, list[RemovedSecret]]:
    """Return a copy that is redacted by `settings` and has no keys of the environment, and the removed secrets."""
    cleaner = _Cleaner(settings, environment)
    return cleaner.clean(recording), list(cleaner.removed.values())


def apply_redaction(recording: Recording, settings: RedactSettings) -> Recording:
    """Redact a recording as today's settings redact a new one, so that the two can be compared."""
    if not Redactor.from_settings(settings):
        return recording
    return _Cleaner(settings, {}).clean(recording)


def mark_as_cleaned(recording: Recording, mark: Cleaned) -> Recording:
    """Put `mark` among the recording's events in place of any earlier one, and return the same recording."""
    recording.events = [event for event in recording.events if not Cleaned.from_event(event)]
    last_start = max((call.started_at for call, _ in recording.calls()), default=None)
    if last_start:
        recording.events.append(mark.as_event(recording.run, last_start))
    return recording


class _Cleaner:
    """Scrubs a recording, and notes where it first saw each secret."""

    def __init__(self, settings: RedactSettings, environment: Mapping[str, str]) -> None:
        self.removed: dict[tuple[str, bytes], RemovedSecret] = {}
        self._current_step: int | None = None
        keys = list(secrets_in_environment(environment))
        self._encoded_keys = [jsontext.replace_surrogates(key).encode() for key in keys]
        self._scrubber = Scrubber(keys, Redactor.from_settings(settings, self._note_removal))

    def clean(self, recording: Recording) -> Recording:
        clean = Recording(recording.run)
        numbers = step_numbers(recording)
        for exchange in recording.exchanges():
            self._current_step = numbers[exchange.id]
            response_body = exchange.response.body if exchange.response else b""
            self._note_keys_in(exchange.request.body + response_body)
            clean.add(self._scrubber.scrub_exchange(exchange))

        self._current_step = None
        for event in recording.events:
            self._note_keys_in(jsontext.dumps(event.data))
            clean.events.append(self._scrubber.scrub_event(event))
        clean.run = self._scrubber.scrub_run_id(recording.run)
        return clean

    def _note_keys_in(self, data: bytes) -> None:
        """Note each key of the environment in `data`. Unlike the redactor, the scrubber does not report removals."""
        for key in self._encoded_keys:
            if key in data and self._scrubber.replace_secrets(key) != key:
                self._note_removal("a key of this environment", key)

    def _note_removal(self, what: str, secret: bytes) -> None:
        self.removed.setdefault((what, secret), RemovedSecret(what, _hint_for(secret), self._current_step))


def _hint_for(secret: bytes) -> str:
    text = secret.decode("utf-8", "replace")
    shown = min(3, len(text) // 8)
    return f"{text[:shown]}…{text[len(text) - shown :]}"
