"""Picks one step out of a run, and presents it on its own."""

from msgspec.structs import replace

from playhead.analysis.outline import OutlineRow
from playhead.analysis.transcript import Transcript, build_full_turn, build_transcript, required_exchanges
from playhead.formats.recording import Recording
from playhead.schemas.errors import NotFoundError
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step


def find_step(run: Run, name: str) -> Step:
    """Return the step that has this number or id."""
    for step in run.steps:
        if name in (step.id, str(step.n)):
            return step
    raise NotFoundError(f"run {run.id} has no step '{name[:100]}'. Its steps are numbered 1 to {len(run.steps)}.")


def exchanges_of_step(step: Step) -> list[str]:
    """List the ids of the exchanges that `build_step_transcript` reads."""
    return required_exchanges([_as_row(step)])


def build_step_transcript(run: Run, recording: Recording, step: Step, is_full: bool) -> Transcript:
    """Build a transcript with what is new at one step. With `is_full`, it has all that was sent, and cuts nothing."""
    transcript = build_transcript(run, recording, [_as_row(step)], is_full)
    if step.tool or not is_full:
        return transcript
    [turn] = transcript.turns
    whole = build_full_turn(step, recording, is_cut=False)
    return replace(transcript, turns=[replace(turn, sent=whole.sent, tools=whole.tools)])


def _as_row(step: Step) -> OutlineRow:
    return OutlineRow(step, depth=0, heading=None)
