"""Refuses the replays that a run cannot have because it came as OpenTelemetry spans."""

from playhead.formats.recording import Recording
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import UNCHECKED_TAG
from playhead.schemas.spans import NO_CONTENT, NO_CONTENT_HINT
from playhead.wire.providers.registry import detect_api, get_provider


def check_exact_bytes(recording: Recording) -> None:
    """Raise PlayheadError if an agent's requests cannot be answered from this recording."""
    if not all(get_provider(detect_api(call.request)).is_callable for call, _ in recording.calls()):
        raise PlayheadError(
            f"run {recording.run} came as OpenTelemetry spans, which lack the exact bytes that your agent would be "
            "answered with. Record it with `playhead run`, or replay it with --model and no command."
        )


def check_messages(recording: Recording) -> None:
    """Raise PlayheadError if a model cannot be asked again, because the recording does not say what it was asked."""
    if any(call.labels.tags.get(UNCHECKED_TAG) == NO_CONTENT for call, _ in recording.calls()):
        raise PlayheadError(f"run {recording.run} cannot be sent to a model. {NO_CONTENT_HINT}")
