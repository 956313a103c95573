"""Takes secrets out of a recording that has been made already, and says what it took."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from playhead.analysis.runs import numbers_of
from playhead.journal.environment import in_environment
from playhead.journal.redaction.redactor import Redactor
from playhead.journal.scrub import Scrubber
from playhead.schemas import jsontext
from playhead.schemas.config import Preset, RedactSettings
from playhead.schemas.events import EventData
from playhead.schemas.recording import Recording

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
