"""What every kind of evaluator has in common."""

from abc import ABC, abstractmethod

from playhead.evals.scorers import Sample, ScoreResult
from playhead.replay.side_model import SideEstimate
from playhead.schemas.settings import EvaluatorSettings


class Evaluator(ABC):
    """A scorer that the settings define. It scores whatever it is given, so the caller chooses the runs.

    It can score many samples at once, but all on one event loop.
    """

    def __init__(self, name: str, settings: EvaluatorSettings) -> None:
        self.name = name
        self.settings = settings

    @abstractmethod
    async def score(self, sample: Sample) -> ScoreResult:
        """Score a sample from `Sample.of`. A broken evaluator raises nothing, and gives a result with no verdict."""

    def estimate(self, sample: Sample) -> SideEstimate | None:
        """Estimate the model call that `score` would make, or return None if it would make none."""
        return None

    @abstractmethod
    async def close(self) -> None:
        """End the evaluator's processes and connections."""
