"""Which recorded turns each stretch of an engine's replay stands for.

The engine notes that as it goes. Once the answers differ, it could not be told afterwards.
"""

import itertools
from typing import ClassVar

from playhead.replay.judging.conversations import Pair, conversations_of
from playhead.schemas.events import EventData
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run


class TurnRange(EventData, frozen=True):
    KIND: ClassVar[str] = "stretch"

    place: int  # among the replay's stretches
    turns: list[str]  # the original's steps
    after: int  # how many model calls the replay had made before it


def pairs_by_stretch(original: Run, replay: Run, recording: Recording) -> list[Pair]:
    """Empty unless the engine made the one from the other. Of a call's tries, only the last is a turn."""
    if replay.replay_of != original.id:
        return []
    stretches = sorted(filter(None, map(TurnRange.of, recording.events)), key=lambda one: one.place)
    ours, made = {step.id: step for step in original.steps if step.api}, [step for step in replay.steps if step.api]
    retried = {step.retry_of for step in made}
    bounds = itertools.pairwise([*(one.after for one in stretches), len(made)])
    pairs = [
        ([ours[id] for id in one.turns if id in ours], [step for step in made[start:end] if step.id not in retried])
        for one, (start, end) in zip(stretches, bounds, strict=True)
    ]
    reached = {step.id for turns, _ in pairs for step in turns}
    left = conversations_of(step for step in original.steps if step.id not in reached)
    return pairs and [*pairs, *((turns, []) for turns in left)]
