"""What every kind of replay asks of its recording first.

Takes secrets out of a recording that has been made already, and says what it took.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from playhead.analysis.runs import numbers_of, read_run
from playhead.config.validate import nearest
from playhead.formats.recording import Recording
from playhead.journal.environment import in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.replay.options import ReplayOptions
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.apis import converses
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import EventData, Started
from playhead.schemas.exchange import header
from playhead.schemas.runs import Run, Step
from playhead.schemas.settings import Config, Preset, RedactSettings, Rules
from playhead.wire.providers.registry import api_of
from playhead.wire.requests import PromptReader

_OF_THE_ENVIRONMENT = "a key of this environment"


class Cleaned(EventData, frozen=True):
    """On a tape, so that its forks are cleaned too. A pattern is only counted, since it may spell the secret."""

    KIND: ClassVar[str] = "cleaned"

    presets: tuple[Preset, ...]
    patterns: int = 0


class Removed(NamedTuple):
    what: str
    hint: str  # enough to know it by, and too little to use
    step: int | None  # the first that had it

    def __str__(self) -> str:
        return f"removed {self.what} ({self.hint}) from {f'step {self.step}' if self.step else 'an event'}"


def cleaned(
    recording: Recording, settings: RedactSettings, environment: Mapping[str, str]
) -> tuple[Recording, list[Removed]]:
    found: dict[tuple[str, bytes], int | None] = {}
    numbers, clean, n = numbers_of(recording), Recording(recording.run), None
    redactor = Redactor.of(settings, lambda what, text: found.setdefault((what, text), n))
    secrets = list(in_environment(environment))
    scrubber = Scrubber(secrets, redactor)

    def look_for_secrets(data: bytes) -> None:
        for secret in (jsontext.encodable(one).encode() for one in secrets):
            if secret in data and scrubber.body(secret) != secret:
                found.setdefault((_OF_THE_ENVIRONMENT, secret), n)

    for exchange in recording.exchanges():
        n = numbers[exchange.id]
        look_for_secrets(exchange.request.body + (exchange.response.body if exchange.response else b""))
        clean.add(scrubber.exchange(exchange))
    n = None
    for event in recording.events:
        look_for_secrets(jsontext.dumps(event.data))
        clean.events.append(scrubber.event(event))
    clean.run = scrubber.run_id(recording.run)
    return clean, [Removed(what, _hint(text), step) for (what, text), step in found.items()]


def as_recorded_now(recording: Recording, settings: RedactSettings) -> Recording:
    """As a replay's own record has things, so that the two can be held against each other."""
    return cleaned(recording, settings, {})[0] if Redactor.of(settings) else recording


def marked(recording: Recording, mark: Cleaned) -> Recording:
    last = max((call.started_at for call, _ in recording.calls()), default=None)
    recording.events = [event for event in recording.events if not Cleaned.of(event)]
    recording.events += [mark.as_event(recording.run, last)] if last else []
    return recording


def _hint(text: bytes) -> str:
    plain = text.decode("utf-8", "replace")
    shown = min(3, len(plain) // 8)
    return f"{plain[:shown]}…{plain[len(plain) - shown :]}"


_LONG_AFTER = datetime.max.replace(year=9000, tzinfo=UTC)


def check_playable(recording: Recording) -> None:
    if not len(recording):
        raise PlayheadError(
            f"run {recording.run} has no calls, so a replay would prove nothing. Record it again, and check that "
            "the agent takes its base URL from the environment."
        )
    if has_missed(recording):
        started = Started.among(recording.events)
        raise PlayheadError(
            f"run {recording.run} is a replay that missed, so it holds Playhead's refusal where a reply belongs. "
            f"Replay {f'run {started.replay_of}' if started and started.replay_of else 'the original run'} instead."
        )


def has_missed(recording: Recording) -> bool:
    return any(call.response and header(call.response.headers, own_headers.MISS) for call, _ in recording.calls())


def with_recorded_rules(config: Config, recording: Recording) -> Config:
    """A replay is judged as its recording was, unless today's settings say otherwise."""
    rules = Rules()
    for call, _ in recording.calls():
        rules = call.rules.over(rules) if call.rules else rules
    rules = (config.rules or Rules()).over(rules)
    return replace(config, findings=rules.findings, tools=rules.tools)


def ended_run(recording: Recording, config: Config) -> Run:
    """With no tool call that still waits."""
    return read_run(recording, config, _LONG_AFTER)


def paid_run(recording: Recording, config: Config) -> Run:
    """As if no tape had answered, so that each call has the cost that it once had."""
    paid = Recording(recording.run)
    paid.events = recording.events
    for call, body in recording.calls():
        paid.add(replace(call, replayed=call.mocked), body)
    return ended_run(paid, config)


def check_step(n: int | str | None, last: int) -> None:
    if isinstance(n, int) and n > last + 1:
        raise PlayheadError(f"--live-from {n}: the recording's last step is {last}. `playhead show` numbers them.")


def check_selection(plan: ReplayOptions, steps: Sequence[Step]) -> None:
    models = (step for step in steps if converses(step.api))
    names = dict.fromkeys(name for step in models for name in (step.requested_model, step.model, step.module) if name)
    for pattern in plan.only:
        if steps and not any(fnmatchcase(name, pattern) for name in names):
            near = nearest(pattern, names, "models and modules")
            raise PlayheadError(f"--only {pattern}: the recording has no such model or module. {near}")


def first_message(recording: Recording) -> str:
    """The user's, which is the run's task."""
    reader = PromptReader()
    for call, body in recording.calls():
        if (
            (api := api_of(call.request))
            and api != "openai-embeddings"
            and (task := reader.read(api, call.request, body).task)
        ):
            return task
    return ""
