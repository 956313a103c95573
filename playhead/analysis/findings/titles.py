"""Chooses a run's title: the first thing of substance that its user said, or else the greeting."""

import hashlib
from datetime import datetime

from playhead.analysis.user_text import is_small_talk
from playhead.schemas import jsontext
from playhead.schemas.readings import Reading
from playhead.schemas.steps import Step
from playhead.wire.providers.registry import is_embedding

_Rank = tuple[bool, bool, bool, datetime]


class TitleTracker:
    """Follows the run's first conversation until the user says what it is about."""

    def __init__(self) -> None:
        self.opening: Step | None = None  # the first step that has a user's message, or else the first of all
        self._opening_rank: _Rank | None = None
        self._topic: str | None = None
        self._rest = ""  # a digest of the request, if the topic holds only part of it

    @property
    def text(self) -> str | None:
        """The user's words for the title, if the run has any."""
        if not self.opening:
            return None
        return self._topic or self.opening.task

    @property
    def digest(self) -> str:
        """Equal for runs that open with the same request. Empty if the user has said nothing but a greeting."""
        if not self._topic:
            return ""
        # Migration 8 computes the same from the title, for the runs that were stored before it.
        return hashlib.sha256(jsontext.replace_surrogates(self._topic + self._rest).encode()).hexdigest()[:16]

    def on_step_start(self, reading: Reading, conversation: str) -> None:
        """Take a step. `conversation` is the id of the first step of its conversation."""
        step = reading.step
        rank = _rank(reading)
        if not self.opening or not self._opening_rank or rank < self._opening_rank:
            self.opening = step
            self._opening_rank = rank
            self._topic = None
        # An agent that keeps no history opens a new conversation for each turn.
        is_same_agent = step.version == self.opening.version and not step.spawned_by
        if self._topic or not (conversation == self.opening.id or is_same_agent):
            return
        self._rest = reading.facts.opening
        if reading.facts.topic:
            self._topic = reading.facts.topic
        elif step.task and not is_small_talk(step.task):
            self._topic = step.task


def _rank(reading: Reading) -> _Rank:
    """Rank a step as the run's opening. The lowest wins."""
    step = reading.step
    return not step.task, reading.facts.is_side_call, is_embedding(step.api), step.started_at
