"""The outcome of anything that Playhead judges: a replay, a suite's case, a check or a trial."""

import enum


class Outcome(enum.Enum):
    """How a judgement came out.

    Outcomes are never stored or shown. Each report converts them to its own documented words, such
    as `same` and `different` for a replay.
    """

    PASSED = enum.auto()
    """The agent did what was expected."""

    FAILED = enum.auto()
    """The agent did something else."""

    INCONCLUSIVE = enum.auto()
    """The agent was not really tested, for example because the provider refused a call."""

    ERROR = enum.auto()
    """The test itself is broken or could not start."""
