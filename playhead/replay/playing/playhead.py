"""The playhead: the point in a replay where answers stop coming from the tape, and go live."""

from collections.abc import Sequence
from typing import Literal

from playhead.replay.matching.misses import Miss
from playhead.replay.matching.take import RecordedCall


class LiveCutoff:
    """Calls are matched by content, so it is a place on the tape and no moment: parallel calls pass it on their own."""

    def __init__(self, asked: int | Literal["miss"] | None, takes: Sequence[RecordedCall]) -> None:
        self._at_a_miss = asked == "miss"
        self._takes = takes
        self._n = asked if isinstance(asked, int) else None
        self._is_reached = self._n == 1

    @property
    def is_past_all(self) -> bool:
        """Whether nothing before it is left to be played."""
        return self._n is not None and not any(take.n < self._n for take in self._owed())

    def is_past(self, take: RecordedCall, is_wanted_live: bool = False) -> bool:
        """A call that never ended has nothing to play, which is where an interrupted run goes on."""
        if self._at_a_miss and self._n is None and (take.is_unfinished or is_wanted_live):
            self._n = take.n
        is_past = take.is_work and self._n is not None and take.n >= self._n
        self._is_reached |= is_past
        return is_past

    def passes(self, miss: Miss | None) -> bool:
        """Whether a call that the tape cannot answer goes live."""
        owed = [take.n for take in self._owed()]
        nearest = miss.step if miss and miss.kind == "differs" and miss.step in owed else None
        if self._at_a_miss and self._n is None:
            self._n = nearest or min(owed, default=max((take.n for take in self._takes), default=0) + 1)
        if self._n is not None:
            self._is_reached |= self._at_a_miss or (nearest or min(owed, default=self._n)) >= self._n
        return self._is_reached

    def _owed(self) -> list[RecordedCall]:
        return [take for take in self._takes if take.is_work and not take.used and not take.is_spared]
